"""The fence: proof that a device has finished the work queued before some moment.

CuPy never moves or releases a freed block unasked, so programs get away with dropping an array
that a second stream is still reading. Here memory leaves its stream only behind a fence.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import _core
from .._backing import driver
from .._backing.events import Event
from .streams import Lane, handle_of

if TYPE_CHECKING:
    from .device import Device

# How long the allocator waits for work that the program did not ask it to wait for.
PATIENCE = 0.25


def poll(condition: Callable[[], object], timeout: float | None) -> bool:
    """Wait without the GIL, and never in the driver: the work may be waiting for this thread."""
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            return False
        time.sleep(min(waited / 8, 0.002))
    return True


class Fence:
    """Made under the gate with no capture open; polled without it."""

    def __init__(self, device: "Device", lanes: list[Lane]) -> None:
        self._device = device
        self.lanes = [lane for lane in dict.fromkeys(lanes) if lane.foreign]
        self._stamp = _core.tick()
        handles = [*device.streams.owned.copy(), *(handle_of(lane.key) for lane in self.lanes)]
        self._events = device.streams.unfinished_work()
        self._events += [Event(device.index, handle) for handle in handles]
        self._sealed = False

    def seal(self) -> None:
        """Add the legacy stream, unless a capture has opened meanwhile.

        An event there makes every blocking stream wait for every other. That could deadlock a
        program whose streams wait for each other, so it comes last, once the rest have passed.
        """
        device = self._device
        with device.gate, driver.On(device.index):
            if not self._sealed and not device.capture_is_open():
                self._events = [*self._events, Event(device.index, driver.LEGACY_STREAM)]
                self._sealed = True

    def passed(self) -> bool:
        if not self._events_done():
            return False
        if not self._sealed:
            self.seal()
        if not (self._sealed and self._events_done()):
            return False
        self._device.fenced = max(self._device.fenced, self._stamp)
        for lane in self.lanes:
            lane.fenced = max(lane.fenced, self._stamp)
        return True

    def wait(self, timeout: float | None) -> bool:
        """Whether it passed. It gives up early if a capture keeps it from being sealed."""
        poll(lambda: self.passed() or (not self._sealed and self._events_done()), timeout)
        return self.passed()

    def _events_done(self) -> bool:
        with driver.Relaxed():
            return all(event.done() for event in self._events)
