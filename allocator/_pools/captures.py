"""Every capture that the allocator has seen, from its beginning until its graph is gone.

Captures are found from destructors too, so nothing here takes a lock that can be held for long.
"""

import threading
from collections.abc import Callable
from typing import Any

from .. import _core
from .._backing import driver, fft
from . import streams

_lock = threading.RLock()
_living: dict[int, "Capture"] = {}
_open: dict[int, "Capture"] = {}
met_foreign = False


class Capture:
    def __init__(self, key: int, device: int, stream: int, begun_here: bool) -> None:
        self.key = key
        self.device = device
        self.stream = stream
        self.begun_here = begun_here  # through a CuPy stream, so its end will be seen too
        self.failed = False
        self.kept: dict[int, object] = {}
        self.memory: Any = None  # the GraphMemory, once there is one
        self.fence: Any = None  # the Fence that was started before it, if any
        self.on_close: list[Callable[[], None]] = []
        self.on_gone: list[Callable[[], None]] = []
        self._watchers: set[int] = set()
        self._thread = streams.thread_ref()
        self._pins: list[int] = []
        self._current_stream = 0  # of the thread where it is open, if that can be asked
        with driver.Relaxed():
            self._life = driver.watch_graph(streams.handle_of(stream))

    @property
    def gone(self) -> bool:
        return self.failed or self._life.over

    @property
    def on_this_thread(self) -> bool:
        return _core.thread_serial() in self._watchers

    def keep(self, *objects: object) -> None:
        self.kept.update((id(item), item) for item in objects)

    def open_here(self) -> None:
        """From now on, what this thread frees is held for the graph."""
        if self.on_this_thread:
            return
        self.keep(*fft.cached_plans())
        with _lock:
            if self.key not in _open:
                self._pins.append(_core.pin_live_blocks())  # for inputs that other threads drop
                self._note(_core.ACTION_CAPTURE_BEGIN)
            _open[self.key] = self
            _core.watch_frees(self.key)
            self._thread = streams.thread_ref()
            self._watchers.add(_core.thread_serial())

    def close(self) -> None:
        if self.on_this_thread and not self.gone:
            self.keep(*fft.cached_plans())
        with _lock:
            if self.key not in _open:
                return
            self._pins.append(_core.pin_live_blocks())
            _core.unwatch_frees(self.key)
            self._watchers.clear()
            self._note(_core.ACTION_CAPTURE_END)
            _open.pop(self.key, None)

    def _still_open(self, owned: set[int]) -> bool:
        if self.gone:
            return False
        ongoing = (self.key, _core.CAPTURE_BROKEN)
        if self.stream in owned:
            return driver.capture_on(self.stream) in ongoing
        if self.on_this_thread:
            current = streams.current_key(self.device)
            if current and driver.capture_on(streams.handle_of(current)) in ongoing:
                return True
            if current == self.stream or not self.begun_here:
                return False
        if self.begun_here:
            return True
        with _lock:  # which that thread takes as it leaves the stream, before it can destroy it
            if self.key not in _open or self._thread() is None:
                return False
            return self._current_stream <= 0 or driver.capture_on(self._current_stream) in ongoing

    def _note(self, action: int) -> None:
        _core.note(action, self.device, 0, 0, 0, self.stream)


def seen(key: int, device: int, stream: int, *, begun_here: bool = False) -> Capture:
    """The capture that a stream reports, registered if it is new."""
    global met_foreign
    capture = _living.get(key)
    if capture is None:
        capture = _living.setdefault(key, Capture(key, device, stream, begun_here))
    capture.begun_here |= begun_here
    met_foreign |= not capture.begun_here
    # Another library's capture is open wherever it is met, since its end will pass unseen.
    if begun_here or not capture.begun_here:
        with _lock:
            capture._current_stream = stream if stream == streams.current_key(device) else 0
        capture.open_here()
    return capture


def on_stream(device: int, stream: int) -> Capture | None:
    """The capture that a stream is part of. A broken one leaves no graph, so it does not count."""
    key = driver.capture_on(streams.handle_of(stream)) if stream else 0
    return None if key in (0, _core.CAPTURE_BROKEN) else seen(key, device, stream)


def open_now() -> list[Capture]:
    """Those not yet seen to end."""
    return list(_open.values()) if _open else []


def close_ended(device: int, owned: set[int]) -> None:
    for capture in open_now():
        if capture.device == device and not capture._still_open(owned):
            capture.close()


def close_left_behind(owned_on: Callable[[int], set[int]]) -> None:
    """For a thread that has changed streams. It asks only about the current one, so has no gate."""
    for capture in open_now():
        unseen_end = not capture.begun_here and capture.stream not in owned_on(capture.device)
        if unseen_end and capture.on_this_thread and not capture._still_open(set()):
            capture.close()


def any_graph_lives() -> bool:
    return any(not capture.gone for capture in list(_living.values()))


def any_closed_graph_lives() -> bool:
    return len(_living) > len(_open)


def reap(device: int) -> list[object]:
    """Act on captures that have closed or gone, and return what they kept. Needs the gate."""
    kept: list[object] = []
    for capture in list(_living.values()):
        if capture.device != device:
            continue
        gone = capture.gone
        if gone:
            capture.close()
        if capture.on_close and (gone or (capture.begun_here and capture.key not in _open)):
            _run_once(capture.on_close)
        if gone:
            for pin in capture._pins:
                _core.unpin_blocks(pin)
            _run_once(capture.on_gone)
            kept += capture.kept.values()
            capture.kept.clear()
            _living.pop(capture.key, None)
    return kept


def _run_once(steps: list[Callable[[], None]]) -> None:
    """A step that is interrupted runs again next time, so each must bear repeating."""
    while steps:
        step = steps[-1]
        step()
        if step in steps:
            steps.remove(step)
