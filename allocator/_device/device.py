"""One device: its lock, its fences, and what waits for a moment with no capture open."""

import os
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from .. import _core
from .._cuda import driver
from .._cuda.streams import NO_STREAM, PER_THREAD, Place, abort_capture, current_streams, key_of
from . import captures

# Seconds to wait for the lock: enough for its holder to finish a miss, but not a driver's wait.
_DESTRUCTOR_PATIENCE = 0.005
_READER_PATIENCE = 0.05

_Result = TypeVar("_Result")


class Backoff:
    """Makes waits for the caller's own stream rare while they keep timing out."""

    # The device, epoch and stream of the last wait that timed out
    stalled: tuple[int, int, int] | None = None
    timeouts = to_skip = 0


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        # Covers the check that no capture is open, and the driver call that depends on it.
        # Beginning a capture takes it too. Only a hook or a finalizer takes it recursively; see
        # `reentered`.
        self.lock = _core.Lock()
        # Taken before `lock`, so that no capture begins during a synchronise.
        self.no_new_captures = _core.Lock()
        # The thread of each request that is out of memory. New captures give way to them.
        self.recovering: dict[object, int] = {}
        self.outlasting: set[int] = set()  # captures that were still open when a wait timed out
        # Captures that a client is about to begin, or has begun without saying where. Each has a
        # ban on fences, which lasts as long as its entry.
        self.announced: dict[object, object] = {}
        # Each says whether a capture is open on a stream that only a client can ask.
        self.capture_probes: set[Callable[[], bool]] = set()
        # Both are destroyed only when no capture is open. `dropped` has streams, each with the
        # function that destroys it. `discarded` has objects whose destructors call CUDA.
        self.dropped: deque[tuple[int, Callable[[int], object]]] = deque()
        self.discarded: list[object] = []
        self.found = _core.FOUND_BUSY  # the FOUND_* flags of the last fence; 0 if all was idle
        self.fenced_at = 0
        self.forget_stalls()

    def forget_stalls(self) -> None:
        self.backoff = Backoff()
        self.failed_looks = 0  # how many times in a row `trim` could not finish
        # Streams that no fence sees may be busy until these `time.monotonic()` values.
        self.stalled_until = self.exported_until = 0.0

    def locked(self) -> _core.Guard:
        """Return a guard that takes the lock, makes the device current and relaxes capture mode."""
        driver.start()
        return _core.Guard(self.index, self.lock)

    def if_free(
        self, step: Callable[[], _Result], patience: float = _DESTRUCTOR_PATIENCE
    ) -> _Result | None:
        """Run `step` as under `locked()`, or return None if the lock is busy. For destructors."""

        def with_device() -> _Result:
            with driver.relaxed(self.index):
                return step()

        return None if _dormant else self.lock.run_if_free(with_device, patience)

    def reap_graphs(self) -> None:
        """Take back the memory of graphs that are gone, without waiting or calling the driver."""
        if not _dormant:
            self.lock.run_if_free(self.reap, _READER_PATIENCE)

    # The methods below need the lock.

    @property
    def reentered(self) -> bool:
        """Whether the caller is a hook or a finalizer that has interrupted work under the lock.
        That work may be half done, so the caller must release nothing and leave pages alone."""
        return self.lock.depth > 1

    def fence(self, own: int = NO_STREAM) -> bool:
        """Learn how far every stream has got. Return False if a capture forbids asking them all."""
        barred, self.fenced_at = self.reentered or self._known_capture_is_open(), _core.tick()
        self.found = _core.fence(
            _core.ASK_NONE if barred else _core.ASK_ALL, Place(self.index, own)
        )
        self.found |= _core.FOUND_CAPTURE * barred
        return not self.found & _core.FOUND_CAPTURE

    def reap(self) -> None:
        captures.reap(self.index, self.discarded)

    def scan(self, capture: captures.Capture, *, thorough: bool = True) -> None:
        """Scan a capture that is open on this thread, through a handle that is surely valid."""
        is_valid = _core.is_tracked(capture.stream) or capture.stream == key_of(PER_THREAD)
        if key := capture.stream if is_valid else current_streams().get(self.index):
            capture.scan(key, thorough=thorough)

    def close_ended_captures(self) -> None:
        for capture in captures.open_now():
            if capture.device == self.index and not capture.still_open():
                capture.close()
                capture.has_ended |= _core.is_tracked(capture.stream)

    def capture_is_open(self) -> bool:
        return self._known_capture_is_open() or _core.any_stream_captures(self.index)

    def _known_capture_is_open(self) -> bool:
        if self.capture_probes and any(probe() for probe in self.capture_probes.copy()):
            return True
        if self.announced or not _core.open_captures():
            return bool(self.announced)
        self.close_ended_captures()
        return any(capture.device == self.index for capture in captures.open_now())

    def process_events(self) -> None:
        """Act on all that has ended since last time: captures, graphs and streams."""
        if self.reentered:
            return
        for capture in captures.open_now() if self.dropped else []:
            if not capture.external and capture.stream in dict(self.dropped.copy()):
                abort_capture(capture.stream)  # Nobody else can end it now.
        self.close_ended_captures()
        self.reap()
        if self.discarded and not self.capture_is_open():
            while self.discarded:
                self.discarded.clear()
                self.reap()
        while self.dropped and not captures.open_now() and _core.end_stream(self.dropped[0][0]):
            key, destroy = self.dropped.popleft()
            destroy(key)


devices: dict[int, Device] = {}
_dormant = False


def get_device(index: int) -> Device:
    return devices.get(index) or devices.setdefault(index, Device(index))


def devices_in_use() -> list[Device]:
    """Return the devices that have a context, since touching any other would create one."""
    count = 0 if _dormant else driver.device_count()
    return [get_device(index) for index in range(count) if driver.has_context(index)]


def is_dormant() -> bool:
    """Whether this process was forked after CUDA started, and so must never call it."""
    return _dormant


def _after_fork() -> None:
    global _dormant
    if devices:
        _dormant = True
        _core.go_dormant()
    for device in devices.values():
        device.lock = _core.Lock()


os.register_at_fork(after_in_child=_after_fork)
