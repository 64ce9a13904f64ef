"""Peaks since a reset, and peaks inside a `with` block.

The heap keeps one running peak, over a window. Whenever a `with` block begins or ends, that peak
is merged into every open block's and the window restarts, so tracking all threads costs the fast
path nothing.
"""

import sys
from types import TracebackType

from .. import _core
from .._history import recording
from .._history.frames import Ignore
from .._history.holders import Holders
from .._pools import registry
from .selection import Scope

_open: list["_AllThreads"] = []


def restart_window(core: _core.PoolCore, reset_peaks: bool = False) -> tuple[int, int]:
    """Returns the bytes allocated now, and the number of requests served so far."""
    with registry.lock:
        peak, allocated, served = core.restart_window(reset_peaks)
        for count in _open:
            if count.core is core:
                count.peak = max(count.peak, peak)
    return allocated, served


class _AllThreads:
    def __init__(self, core: _core.PoolCore) -> None:
        self.core = core
        self._start = restart_window(core)
        self.peak = self._start[0]
        _open.append(self)

    def read(self) -> tuple[int, int, int]:
        allocated, served = restart_window(self.core)
        return self.peak - self._start[0], allocated - self._start[0], served - self._start[1]

    def close(self) -> None:
        _open.remove(self)


class Usage:
    """What was allocated on one device inside a `with` block."""

    __module__ = "allocator"

    def __init__(self, scope: Scope, this_thread: bool) -> None:
        self._scope = scope
        self._this_thread = this_thread
        self._count: _AllThreads | recording.ThreadTally | None = None
        self._final = 0, 0, 0
        self._selection: recording.Selection | None = None

    def __enter__(self) -> "Usage":
        with registry.lock:
            if self._count:
                raise RuntimeError(
                    "this block is being tracked already; call track() again to nest"
                )
            thread = _core.thread_serial() if self._this_thread else None
            selection = recording.Selection(_core.begin_period(), sys.maxsize, thread)
            self._selection = selection if recording.is_on() else None
            self._count = (recording.ThreadTally if thread else _AllThreads)(self._scope.core)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with registry.lock:
            self._final = self._figures()
            count, self._count = self._count, None
            if count:
                count.close()
            if self._selection:
                self._selection = self._selection._replace(end=_core.begin_period())

    def _figures(self) -> tuple[int, int, int]:
        with registry.lock:
            return self._count.read() if self._count else self._final

    @property
    def peak_bytes(self) -> int:
        """The most that was allocated at once, over what was allocated on entry."""
        return self._figures()[0]

    @property
    def net_bytes(self) -> int:
        """Allocated at the end, less allocated on entry."""
        return self._figures()[1]

    @property
    def allocations(self) -> int:
        """How many allocations were made."""
        return self._figures()[2]

    def holders(self, at: str = "now", *, top: int | None = 10, ignore: Ignore = ()) -> Holders:
        """The lines behind what the block allocated: what is alive "now", or was at its "peak"."""
        if self._selection is None:
            raise RuntimeError(
                "holders() needs history: call allocator.record_history() before entering the block"
            )
        return self._scope.holders(at, top, ignore, self._selection, self.peak_bytes)

    def __repr__(self) -> str:
        peak, net, allocations = self._figures()
        return f"Usage(peak_bytes={peak}, net_bytes={net}, allocations={allocations})"
