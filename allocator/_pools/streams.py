"""The streams of one device, told apart by more than their handles.

A handle is not an identity: the next stream may get it while the last one's work still runs.
CuPy's own streams are therefore destroyed here, after their last work has an event. Any other
stream may be gone at any time, so its handle is touched only while it is current.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable

from .. import _core
from .._backing import driver
from .._backing.events import Event
from .._backing.libraries import cupy, runtime

# Other libraries never say when a stream is gone, so the oldest are given up on.
_MAX_EXTERNAL_LANES = 4096

_this_thread = threading.local()


def key_of(handle: int) -> int:
    """The stream as the fast path names it."""
    if handle == driver.PER_THREAD_STREAM:
        return -_core.thread_serial()
    return 0 if handle == driver.LEGACY_STREAM else handle


def handle_of(key: int) -> int:
    return driver.PER_THREAD_STREAM if key < 0 else key or driver.LEGACY_STREAM


def current_key(device: int) -> int:
    return key_of(cupy.cuda.get_current_stream(device).ptr)


class _Thread:
    """Lives exactly as long as its thread."""


def thread_ref() -> "weakref.ref[_Thread]":
    return weakref.ref(vars(_this_thread).setdefault("thread", _Thread()))


class Lane:
    """A stream that has allocated."""

    def __init__(self, key: int, foreign: bool, stream_id: int = 0) -> None:
        self.key = key
        self.foreign = foreign  # a fence covers it only while it is current
        self.stream_id = stream_id
        self.fenced = 0
        self.retired = False
        self.on_retire: set[Callable[[Lane], None]] = set()


class Streams:
    def __init__(self, device: int) -> None:
        self._device = device
        self._lanes: dict[int, Lane] = {}
        self._external: dict[int, Lane] = {}
        self._threads: dict[int, weakref.ref[_Thread]] = {}
        self._prune_at = 16
        # These change without the gate, as streams are made, left and dropped.
        self._last_work: dict[Event, None] = {}
        self.owned: set[int] = set()
        self.dropped: deque[int] = deque()

    def lane(self, key: int, capturing: bool) -> Lane:
        """The lane of a stream that is current, or that the caller is holding."""
        external = key > 0 and key not in self.owned
        foreign = external or key < 0
        lane = self._lanes.get(key)
        if external and capturing:  # asking for its id would break the capture
            stream_id = lane.stream_id if lane else 0
        else:
            stream_id = driver.stream_id(key) if external else 0
        if lane and (lane.foreign, lane.stream_id) == (foreign, stream_id):
            return lane
        if lane:
            self._retire(lane)

        lane = Lane(key, foreign, stream_id)
        if key < 0:
            self._threads[key] = thread_ref()
        elif external:
            self._external[key] = lane
            if len(self._external) > _MAX_EXTERNAL_LANES:
                self._retire(next(iter(self._external.values())))
        self._lanes[key] = lane
        return lane

    def own_thread_lanes(self) -> list[Lane]:
        """The caller's per-thread stream, which it can always name."""
        lane = self._lanes.get(key_of(driver.PER_THREAD_STREAM))
        return [lane] if lane else []

    def note_last_work(self, handle: int) -> None:
        """Let later fences wait for a stream that cannot be touched again. It needs no gate."""
        self._last_work[Event(self._device, handle)] = None

    @property
    def worth_pruning(self) -> bool:
        return len(self._last_work) > self._prune_at

    def unfinished_work(self) -> list[Event]:
        """Events for what streams that were destroyed, or left, may still be running."""
        for event in list(self._last_work):
            if event.done():
                self._last_work.pop(event, None)
        self._prune_at = 2 * len(self._last_work) + 16
        return list(self._last_work)

    def retire_dead_threads(self) -> None:
        for key, thread in list(self._threads.items()):
            if thread() is None and key in self._lanes:
                self._retire(self._lanes[key])

    def destroy_dropped(self) -> None:
        """No capture may be open."""
        while self.dropped:
            handle = self.dropped[0]
            self.note_last_work(handle)
            if handle in self._lanes:
                self._retire(self._lanes[handle])
            self.owned.discard(handle)
            runtime.streamDestroy(self.dropped.popleft())

    def _retire(self, lane: Lane) -> None:
        lane.retired = True
        for hand_on in list(lane.on_retire):
            hand_on(lane)
        lane.on_retire.clear()
        for table in self._lanes, self._external, self._threads:
            table.pop(lane.key, None)
