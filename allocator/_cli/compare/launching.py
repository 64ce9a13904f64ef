"""Starting each run in a fresh process, from the same conditions."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..arguments import UsageError
from .records import read_result
from .results import Result, Settings
from .stdin import RepeatedInput

ORDERS, REFUSAL = "orders.pickle", "refusal.txt"
_STDERR = 2
_PATIENCE = 5  # seconds


@contextmanager
def launcher(argv: list[str], as_module: bool) -> Iterator[Callable[[Settings], Result]]:
    def launch(settings: Settings) -> Result:
        folder = Path(top, settings.allocator)
        folder.mkdir()
        (folder / ORDERS).write_bytes(pickle.dumps((settings, argv, as_module)))
        status = _run(folder, stdin)
        ended = time.monotonic()
        if (folder / REFUSAL).exists():
            raise UsageError((folder / REFUSAL).read_text())
        return read_result(folder, settings.allocator, status, ended)

    # Exiting by an exception stops the run and removes the files.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="allocator-", ignore_cleanup_errors=True) as top:
            stdin = RepeatedInput(Path(top, "stdin"))
            yield launch
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run(folder: Path, stdin: RepeatedInput) -> int:
    process = subprocess.Popen(
        [sys.executable, "-m", __package__, folder],
        stdin=stdin.rewind(),
        stdout=_STDERR,
        env=os.environ | {"CUPY_CACHE_DIR": _kernel_cache(folder)},
    )
    try:
        stdin.feed(process)
        return process.wait()
    finally:
        process.terminate()
        try:
            process.wait(_PATIENCE)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _kernel_cache(folder: Path) -> str:
    """Give a run its own kernel cache, or the first would compile the kernels for the others."""
    usual = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser().absolute()
    (own := folder / "kernels").mkdir()
    for kernel in usual.glob("*"):
        (own / kernel.name).symlink_to(kernel)
    return str(own)
