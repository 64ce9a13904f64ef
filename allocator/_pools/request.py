"""An allocation that the fast path could not serve."""

from typing import Any

from .. import _core
from .._backing import driver
from .._sizes import round_up
from . import captures
from .captures import Capture
from .device import get_device
from .graph_memory import GraphMemory
from .heap import Heap
from .pool import PoolState
from .reach import ANY_TIME, Reach
from .store import Plan

# A stream borrows small memory in pieces of this size, to miss less often.
_SMALL_LOAN = 64 * 1024


class Request:
    def __init__(self, pool: PoolState, size: int) -> None:
        self.pool = pool
        self.size = size
        self.rounded = round_up(size, _core.HEAP_UNIT)
        self.large = self.rounded > _core.HEAP_SMALL_MAX
        self.missed = False  # it has had to go to the device
        index, self._stream, capture_key = _core.current_place()
        self.capturing = bool(capture_key)
        self.device = get_device(index)
        self.capture: Capture | None = None
        with self.device.gate, driver.On(index):
            self.device.tidy()
            self.capture = captures.on_stream(index, self._stream) if self.capturing else None
            self._find_arena()

    def _find_arena(self) -> None:
        with self.device.gate, driver.On(self.device.index):
            self.pool.require_open()
            self.heap: Heap = self.pool.heap(self.device)
            self.lane = self.device.streams.lane(self._stream, self.capturing)
            if self.capture is None:
                self._arena = self.heap.arena(self.lane)
                return
            if self.capture.memory is None:
                GraphMemory().admit(self.capture)
            self._arena = self.capture.memory.arena(self.heap, self.lane, self.capture)

    @property
    def arena(self) -> _core.Arena:
        if self._arena.retired:  # by another thread, while this one waited without the gate
            self._find_arena()
        return self._arena

    def reach(self, pressed: bool = False) -> Reach:
        """What may be given to this request now. `pressed` means that it would otherwise fail."""
        reach = self.device.reach(self.lane)._replace(own=self.arena, pinned=pressed)
        if self.capture is None:
            shares = self.heap.options.share_streams
            return reach._replace(also=self.heap.leftovers_if_any(self.lane), live_streams=shares)
        if self.capture.begun_here:
            return reach._replace(also=self.capture.memory.spare(self.heap))
        # No fence came before another library's capture. CuPy's pool would hand it its own
        # stream's cache regardless, which is better than failing.
        reach = reach._replace(also=self.heap.leftovers_if_any(self.lane))
        return reach._replace(stream=self.lane.key, stream_fenced=ANY_TIME) if pressed else reach

    def take(self, *, thrifty: bool = False, large: bool | None = None) -> Any:
        large = self.large if large is None else large
        return self.arena.take(self.size, large, thrifty, self.missed)

    def could_borrow(self, reach: Reach, large: bool | None = None) -> bool:
        large = self.large if large is None else large
        return self.heap.account.best_run(self.rounded, large, reach) is not None

    def _with_fenced_lanes(self, reach: Reach) -> list[Reach]:
        """A capture may also draw on the foreign streams that its opening fence covered."""
        lanes = self.capture.fence.lanes if self.capture and self.capture.fence else []
        return [reach, *(reach._replace(stream=n.key, stream_fenced=n.fenced) for n in lanes)]

    def borrow(self, reach: Reach, large: bool | None = None) -> Any:
        """Take free memory of this pool from other arenas."""
        large = self.large if large is None else large
        for source in self._with_fenced_lanes(reach):
            while run := self.heap.account.best_run(self.rounded, large, source):
                segment, offset, size = run
                loan = self.rounded if large else min(size, max(self.rounded, _SMALL_LOAN))
                segment.assign(offset, loan, self.arena, source)
                if (pointer := self.take(large=large)) is not None:
                    return pointer
        return None

    def adopt(self, reach: Reach, donors: list[Heap]) -> Any:
        """Take over the best-fitting idle segment of another pool, as a capture may."""
        with self.device.gate:
            room = self.heap.ledger.room(self.heap.account)
            offers = [
                (segment, source)
                for source in self._with_fenced_lanes(reach)
                for donor in donors
                for segment in donor.account.idle_segments(source)
                if self.rounded <= segment.size <= room and segment.large == self.large
            ]
            offers.sort(key=lambda offer: (offer[0].size, offer[0].serial))
            if not any(segment.move_to(self.arena, source) for segment, source in offers):
                return None
            self.heap.note_growth()
            return self.take()

    def plan(self, reach: Reach) -> Plan:
        """Needs the gate and `driver.On`."""
        return self.heap.store.plan(self, reach)

    def grow(self, pressed: bool = False) -> Any:
        """Get new memory, within the limits. None if there is no room."""
        self.missed = True
        while True:
            with self.device.gate, driver.On(self.device.index):
                plan = self.plan(self.reach(pressed))
                sizes = dict.fromkeys((plan.preferred, plan.least))
                if not any(size <= self.heap.room() and plan.carry_out(size) for size in sizes):
                    return None
                self.heap.note_growth()
                # Another thread's hit may have got there first.
                pointer = self.borrow(self.reach()) if self.capture else self.take()
                if pointer is not None:
                    return pointer
