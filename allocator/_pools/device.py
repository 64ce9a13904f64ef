"""What all pools on one device share: its gate, its streams, and how far its work has got."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _core
from .._backing import driver
from .._backing.libraries import runtime
from . import captures
from .fence import PATIENCE, Backoff, Fence
from .parking import Pending
from .reach import NO_STREAM, Reach
from .streams import Lane, Streams, current_key, handle_of

if TYPE_CHECKING:
    from .heap import Heap

# A destructor must not wait long for the gate: its holder may be waiting for this thread's work.
_DESTRUCTOR_PATIENCE = 0.05

_Result = TypeVar("_Result")

devices: dict[int, "Device"] = {}
_dormant = False


def get_device(index: int) -> "Device":
    return devices.get(index) or devices.setdefault(index, Device(index))


def is_dormant() -> bool:
    """Whether this process was forked after CUDA started, and so must never call it."""
    return _dormant


def devices_in_use() -> list["Device"]:
    """Those with a context, since touching any other would create one."""
    count = 0 if _dormant else driver.device_count()
    return [
        get_device(index)
        for index in range(count)
        if (index in devices and devices[index].heap_set) or driver.has_context(index)
    ]


def may_be_in_host_function() -> bool:
    """Whether this could be the driver's own thread, dropping what a host function kept alive."""
    unknown = type(threading.current_thread()).__name__ == "_DummyThread"
    return unknown and not _core.thread_is_active()


def abort_capture(stream: int) -> None:
    with suppress(runtime.CUDARuntimeError):  # It is broken already, or another thread's.
        runtime.graphDestroy(runtime.streamEndCapture(stream))


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        # Covers "no capture is open" together with the driver call that depends on it.
        # Beginning a capture takes it too. Nobody waits long for the device while holding it.
        self.gate: Any = threading.RLock()
        self.streams = Streams(index)
        self.pending = Pending()
        self.heap_set: dict[Heap, None] = {}  # in order of creation
        # What was freed up to `fenced` is out of use on CuPy's streams; up to `synced`, on all.
        self.fenced = self.synced = _core.HEAP_DAWN
        # Objects whose destructors call CUDA, waiting for a moment when no capture is open.
        self.discarded: list[object] = []
        # Held while handles are in use, since a finalizer that allocates must not destroy a stream
        # under the code it interrupted. Unlike a flag, a lock is let go whatever is raised.
        self._using_handles: Any = threading.RLock()
        self._backoff = Backoff()
        # Taken before the gate. It keeps captures from beginning during a synchronise.
        self._synchronizing: Any = threading.RLock()

    @property
    def heaps(self) -> list["Heap"]:
        """A copy, since another thread or a finalizer may add or remove one."""
        return list(self.heap_set)

    def if_free(self, step: Callable[[], object]) -> bool:
        """Take a step under the gate, unless that is busy. True if it was taken and said so.

        For destructors, which may even have interrupted this thread's own use of the gate.
        """
        if _dormant or self.gate._is_owned() or may_be_in_host_function():
            return False
        try:
            return bool(self.gate.acquire(timeout=_DESTRUCTOR_PATIENCE) and step())
        finally:
            # Any call before this one, even to ask whether it is held, could be interrupted.
            try:  # noqa: SIM105
                self.gate.release()
            except RuntimeError:
                pass

    def reach(self, lane: Lane | None = None) -> Reach:
        """The cache that is known to be out of use."""
        if lane is None or not lane.foreign:
            return Reach(self.fenced, self.synced, NO_STREAM)
        return Reach(self.fenced, self.synced, lane.key, lane.fenced)

    # The next three need the gate and `driver.On`.

    def current_lane(self) -> Lane:
        key = current_key(self.index)
        return self.streams.lane(key, capturing=bool(key and driver.capture_on(handle_of(key))))

    def capture_is_open(self) -> bool:
        with self._using_handles:
            captures.close_ended(self.index, self.streams.owned)
            if any(capture.device == self.index for capture in captures.open_now()):
                return True
            askable = {current_key(self.index), *self.streams.owned.copy()} - {0}
            return driver.blocking_stream_captures() or any(
                driver.capture_on(handle_of(key)) for key in askable
            )

    def tidy(self) -> None:
        """Act on all that has ended since last time: captures, graphs, threads, streams, events."""
        if self._using_handles._is_owned():
            return
        with self._using_handles:
            self._abort_dropped_captures()
            captures.close_ended(self.index, self.streams.owned)
            self.discarded += captures.reap(self.index)
            self.streams.retire_dead_threads()
            if (self.discarded or self.streams.dropped) and not self.capture_is_open():
                while self.discarded:
                    self.discarded.clear()
                    self.discarded += captures.reap(self.index)
                self.streams.destroy_dropped()
            if self.streams.worth_pruning:
                self.streams.unfinished_work()
            self.pending.poll(self.fenced, self.synced)

    def _abort_dropped_captures(self) -> None:
        """End a capture whose stream the program has dropped, since nobody else now can."""
        for capture in captures.open_now():
            if capture.begun_here and capture.stream in self.streams.dropped.copy():
                abort_capture(capture.stream)

    # The rest take the gate themselves.

    def reap_graphs(self) -> None:
        """Take back the memory of graphs that are gone, without calling the driver."""
        self.if_free(lambda: self.discarded.extend(captures.reap(self.index)))
        self.look_again_on_next_free(True)

    def look_again_on_next_free(self, overdue: bool) -> None:
        """Whether a cache that is over its ceiling makes any free take the slow path."""
        for heap in self.heaps:
            heap.account.overdue = overdue

    def begin(self, step: Callable[[], _Result]) -> _Result | None:
        """Take a step that uses the streams' handles, unless a capture is open."""
        with self.gate, driver.On(self.index), self._using_handles:
            return None if self.capture_is_open() else step()

    def begin_capture(self, step: Callable[[], _Result]) -> _Result:
        """Take a step under the gate, once no synchronise is under way for it to break."""
        with self._synchronizing, self.gate:
            return step()

    def start_fence(self, *lanes: Lane) -> Fence | None:
        """None if a capture is open."""
        peers = [device for device in devices_in_use() if device is not self]
        return self.begin(lambda: Fence(self, lanes, peers))

    def try_fence(self, *lanes: Lane) -> Fence | None:
        """A brief one, which the program did not ask for. Returns it, passed or not, if begun."""
        fence = self.start_fence(*lanes) if self._backoff.allows_one() else None
        if fence:
            fence.wait(PATIENCE)
            self._backoff.note(fence)
        return fence

    def is_idle_now(self) -> bool:
        """Ask this right before any release that is the allocator's own idea, however long the
        memory has been out of use: cudaFree may wait for all work, which may be waiting for us."""
        fence = self.try_fence()
        return bool(fence and fence.passed)

    def finish_work(self, synchronize: bool) -> None:
        """Wait for as long as it takes, unless a capture is open.

        Only `synchronize` covers other libraries' streams and other threads' default streams.
        """
        fence = self.start_fence()
        if not (fence and fence.wait(None)):
            return
        self._backoff.note(fence)
        if synchronize:
            # Without the gate, since the work may be waiting for another thread's miss.
            with self._synchronizing, driver.On(self.index):
                if stamp := self.begin(_core.tick):
                    runtime.deviceSynchronize()
                    self.synced, self.fenced = stamp, max(stamp, self.fenced)
        with self.gate, driver.On(self.index):
            self.tidy()


def _after_fork() -> None:
    global _dormant
    if devices:
        _dormant = True
        _core.go_dormant()
    for device in devices.values():
        device.gate = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
