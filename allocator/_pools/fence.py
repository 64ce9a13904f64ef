"""The fence: proof that a device has finished the work queued before some moment.

CuPy never moves or releases a freed block unasked, so programs get away with dropping an array
that a second stream is still reading. Here memory leaves its stream only behind a fence.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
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


class _Barrier:
    """One device's part of a fence. It begins under the gate, with no capture open."""

    def __init__(self, device: "Device", lanes: Sequence[Lane]) -> None:
        streams = device.streams
        named = dict.fromkeys([device.current_lane(), *streams.own_thread_lanes(), *lanes])
        self.lanes = [lane for lane in named if lane.foreign]
        handles = [*streams.owned.copy(), *(handle_of(lane.key) for lane in self.lanes)]
        self._device = device
        self._events = streams.unfinished_work() + [Event(device.index, h) for h in handles]
        self.sealed = False

    def running(self) -> bool:
        with driver.On(self._device.index):
            return not all(event.done() for event in self._events)

    def is_over(self) -> bool:
        """Also if a capture keeps it from being sealed."""
        if self.running():
            return False
        if not self.sealed:
            self.seal()
        return not self.running()

    def seal(self) -> None:
        """Add the legacy stream, unless a capture has opened meanwhile.

        An event there makes every blocking stream wait for every other. That could deadlock a
        program whose streams wait for each other, so it comes last, once the rest have passed.
        """
        device = self._device
        with device.gate, driver.On(device.index):
            if not self.sealed and not device.capture_is_open():
                self._events = [*self._events, Event(device.index, driver.LEGACY_STREAM)]
                self.sealed = True


class Fence:
    """Made under the gate with no capture open; polled without it.

    CuPy lets one device read another's arrays, so it covers the peers too, except while they
    capture.
    """

    def __init__(self, device: "Device", lanes: Sequence[Lane], peers: list["Device"]) -> None:
        self._device = device
        self._stamp = _core.tick()
        self._own = _Barrier(device, lanes)
        self._peers: dict[Device, _Barrier | None] = dict.fromkeys(peers)
        self.lanes = self._own.lanes
        self.seal = self._own.seal
        self.passed = False

    def running(self) -> bool:
        """Whether the work that it has seen so far is unfinished. This records nothing new."""
        return any(part.running() for part in (self._own, *self._peers.values()) if part)

    def wait(self, timeout: float | None) -> bool:
        """Whether it passed. It gives up early if a capture keeps it from being sealed.

        With no timeout it waits as CuPy's cudaFree would: for this device, and briefly for peers.
        """
        deadline = time.monotonic() + (PATIENCE if timeout is None else timeout)
        if not (poll(self._own.is_over, timeout) and self._own.sealed):
            return False
        if not poll(self._peers_are_past, deadline - time.monotonic()) and timeout is not None:
            return False
        self._device.fenced = max(self._device.fenced, self._stamp)
        for lane in self.lanes:
            lane.fenced = max(lane.fenced, self._stamp)
        self.passed = True
        return True

    def _peers_are_past(self) -> bool:
        for peer in list(self._peers):
            peer.if_free(partial(self._advance, peer))
        return not self._peers

    def _advance(self, peer: "Device") -> None:
        if peer not in self._peers:
            return
        barrier = self._peers[peer] = self._peers[peer] or peer.begin(partial(_Barrier, peer, ()))
        if barrier is None or barrier.is_over():
            del self._peers[peer]


class Backoff:
    """Makes fences that the program did not ask for rare while the device stays busy."""

    def __init__(self) -> None:
        self._stalled: Fence | None = None
        self._timeouts = 0
        self._to_skip = 0

    def allows_one(self) -> bool:
        stalled = self._stalled
        if stalled and stalled.running():
            return False
        self._stalled = None  # Sealing it this late could tie newer work together.
        self._to_skip -= 1
        return self._to_skip < 0

    def note(self, fence: Fence) -> None:
        self._stalled = None if fence.passed else fence
        self._to_skip = 0 if fence.passed else 2 ** min(self._timeouts, 6) - 1
        self._timeouts = 0 if fence.passed else self._timeouts + 1
