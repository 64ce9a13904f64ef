"""Giving every run the same standard input."""

import os
import select
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

_STDIN = 0
_POLL_SECONDS = 0.01


class RepeatedInput:
    """A file is rewound, and a terminal is left to the program. A pipe may never end, so it is
    read only as fast as a run takes it, and kept in `copy` for the later runs."""

    def __init__(self, copy: Path) -> None:
        self._copy = copy
        self._start: int | None = None
        self._is_pipe = False
        with suppress(OSError):  # Standard input may be closed.
            mode = os.fstat(_STDIN).st_mode
            self._is_pipe = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
            self._start = os.lseek(_STDIN, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None

    def rewind(self) -> int | None:
        """Return the `stdin` argument for the next process."""
        if self._start is not None:
            os.lseek(_STDIN, self._start, os.SEEK_SET)
        return subprocess.PIPE if self._is_pipe else None

    def feed(self, process: subprocess.Popen[bytes]) -> None:
        """Copy piped input to the process, until the input or the process ends."""
        if not process.stdin:
            return
        with process.stdin as pipe, self._copy.open("a+b") as copy, suppress(BrokenPipeError):
            copy.seek(0)
            while process.poll() is None:
                if not select.select([], [pipe], [], _POLL_SECONDS)[1]:
                    continue
                # A pipe that is ready takes this much without blocking.
                if not (data := copy.read(select.PIPE_BUF)):
                    if not select.select([_STDIN], [], [], _POLL_SECONDS)[0]:
                        continue
                    if not (data := os.read(_STDIN, select.PIPE_BUF)):
                        return
                    copy.write(data)
                os.write(pipe.fileno(), data)
