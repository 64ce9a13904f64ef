"""The default backing: whole segments, each from one call of the raw allocator."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from .. import _core
from .._backing import memory
from .._sizes import MiB, round_up
from . import hooks
from .reach import Reach
from .store import Extent, Plan

if TYPE_CHECKING:
    from .heap import Heap
    from .request import Request

_PAGE = 2 * MiB
_MEDIUM_REQUEST = 10 * MiB
_MEDIUM_SEGMENT = 20 * MiB
_SIZES_PER_DOUBLING = 16
# Rounding up buys reuse with memory, and may spend this share of the headroom on one segment.
_ROUNDING_BUDGET = 0.02
_REFUSALS_PER_SIZE = 8
# A program that repeats itself keeps all it has after this many setbacks. A release is one, and
# having to get a released size again counts as several.
_SETBACKS = 24
_SETBACKS_PER_REGRET = 6


class Segments:
    def __init__(self, heap: "Heap") -> None:
        self._heap = heap
        self._released_sizes: set[int] = set()
        self._setbacks = 0
        self._refusals: Counter[int] = Counter()

    def plan(self, request: "Request", reach: Reach) -> Plan:
        return _NewSegment(request, self._segment_size(request.rounded), request.rounded)

    def _segment_size(self, size: int) -> int:
        if size <= _core.HEAP_SMALL_MAX:
            return _PAGE
        if size < _MEDIUM_REQUEST:
            return _MEDIUM_SEGMENT
        # Steps pay only where sizes creep upward, which shows when a segment is first outgrown.
        creeping = self._released_sizes or not self._heap.options.release_before_grow
        stepped = round_up(size, max(_PAGE, (1 << size.bit_length() - 1) // _SIZES_PER_DOUBLING))
        affordable = stepped - size <= self._heap.headroom() * _ROUNDING_BUDGET
        return stepped if creeping and affordable else round_up(size, _PAGE)

    def excess(self, plan: Plan) -> int:
        """Whatever would pass the watermark, unless an earlier release is what led to the miss."""
        if plan.preferred in self._released_sizes:
            return 0
        if self._setbacks >= _SETBACKS and not self._heap.novelty.exploring:
            return 0
        return self._heap.account.reserved + plan.preferred - self._heap.watermark

    def note_released(self, extent: Extent) -> None:
        self._released_sizes.add(extent.size)
        self._setbacks += not self._heap.novelty.exploring

    def note_grown(self, size: int) -> None:
        if self._heap.novelty.exploring:
            self._setbacks = 0
        elif size in self._released_sizes:
            self._setbacks += _SETBACKS_PER_REGRET
        self._heap.pool.count(self._heap.device.index, "device_allocs")

    def keeps_whole(self, segment: _core.Segment) -> bool:
        """Whether to go on refusing to split a segment of this size. Refusals run out."""
        self._refusals[segment.size] += 1
        return self._refusals[segment.size] <= _REFUSALS_PER_SIZE

    def forget_regrets(self) -> None:
        self._released_sizes.clear()
        self._setbacks = 0
        self._refusals.clear()

    def idle(self, reach: Reach) -> list[Extent]:
        idle = self._heap.account.idle_segments(reach)
        idle.sort(key=lambda segment: (segment.size, segment.serial))
        return [
            Extent(segment.address, segment.size, partial(self._release, segment))
            for segment in idle
            if not segment.expandable
        ]

    def _release(self, segment: _core.Segment, reach: Reach) -> bool:
        pool, pointer = self._heap.pool, segment.memory
        if not segment.remove(reach):
            return False
        pool.count(self._heap.device.index, "device_frees")
        memory.free_whole(pool.allocator.raw, pointer)
        return True


@dataclass(frozen=True)
class _NewSegment:
    request: "Request"
    preferred: int
    least: int

    def needs(self, extent: Extent) -> bool:
        return False

    def carry_out(self, size: int) -> bool:
        request, heap = self.request, self.request.heap
        pointer = None
        try:
            with hooks.device_allocation(heap.device.index, size) as report:
                try:
                    pointer = memory.allocate_whole(heap.pool.allocator.raw, size)
                except Exception as error:
                    if memory.is_out_of_memory(error):
                        return False
                    raise
                report.address = pointer.ptr
            if size > heap.room():  # A hook or a finalizer has allocated meanwhile.
                heap.device.discarded.append(pointer)
                return False
            segment = _core.Segment(pointer.ptr, size, request.large, pointer)
            # A graph keeps its memory for life, so it borrows just what it needs. A custom
            # backing's memory cannot be lent yet: the current stream may still be using it.
            lend = request.capture is not None and heap.pool.allocator.raw is None
            segment.add_to(heap.orphans if lend else request.arena, lend)
        except BaseException:
            # Dropping it here would free it, perhaps in the middle of a capture.
            heap.device.discarded.append(pointer)
            pointer = None
            raise
        heap.segments.note_grown(size)
        return True
