"""Whole segments, each one allocation of a backing."""

from collections.abc import Callable
from functools import partial

from .. import _core
from .._device.filters import ALL_CACHED, BlockFilter
from . import segment_sizes as sizes
from .backings import Allocation
from .extents import Extent, Fit
from .protocol import Need, Plan, Store


class Segments(Store):
    granule = _core.HEAP_UNIT
    release_waits = True

    def __init__(
        self,
        core: _core.PoolCore,
        allocate: Callable[[int], Allocation],
        room: Callable[[], int],
        discarded: list[object],
        is_native: bool = True,
    ) -> None:
        self.core, self.is_native = core, is_native
        self._allocate, self._room, self._discarded = allocate, room, discarded

    def grow(self, need: Need) -> Plan:
        size = need.size if need.is_reserve else self._size_for(need)
        return Plan(size, need.size, partial(self._add, need))

    def _has_outgrown(self, need: Need) -> bool:
        is_new_size, _ = self.core.changes(need.size)
        idle = self.idle(ALL_CACHED, need.size) if is_new_size and self.core.idle else []
        return any(sizes.has_outgrown(need.size, extent.size) for extent in idle)

    def _size_for(self, need: Need) -> int:
        core, has_outgrown = self.core, self._has_outgrown(need)
        unpadded = sizes.unpadded_size(need.size, need.has_limit)
        credit = max(0, need.arena.credit(need.size) - unpadded)
        demand = max(core.peak_demand, core.allocated + need.size)
        stake = sizes.padding_stake(need.size, has_outgrown, core.floor, core.reserved, demand)
        credit = min(credit, stake)
        if has_outgrown and not (need.can_release or need.is_urgent or need.in_capture):
            return sizes.room_to_grow(need.size, credit)
        spare = sizes.padding_budget(need.capacity) - core.padding
        spare = min(spare, credit) if need.large else spare
        return sizes.segment_size(need.size, has_outgrown, unpadded, spare)

    def _add(self, need: Need, size: int) -> Fit | None:
        """Add a segment, or return None if a hook or a finalizer has taken the room meanwhile."""
        allocation = self._allocate(size) if size <= self._room() else None
        try:
            if allocation is None or size > self._room():
                return None
            segment = _core.Segment(allocation.address, size, need.large, allocation)
            padding = max(0, size - sizes.unpadded_size(need.size, need.has_limit))
            segment.add_to(need.arena, self.is_native, padding)
            allocation = None
            return Fit(segment, 0, [(0, size)], 0)
        finally:
            if allocation:  # Dropping it here would free it, perhaps in the middle of a capture.
                self._discarded.append(allocation)
                del allocation

    def release(self, extent: Extent, admitted: BlockFilter) -> bool:
        allocation = extent.handle.memory
        if allocation is None or not extent.handle.remove(admitted):
            return False
        allocation.free()
        return True


class PinnedSegments(Segments):
    def _size_for(self, need: Need) -> int:
        """Round up to a power of two, as CuPy does, while the device is too busy for an outgrown
        segment to go back."""
        return sizes.pinned_size(need.size, not need.can_release, self._has_outgrown(need))
