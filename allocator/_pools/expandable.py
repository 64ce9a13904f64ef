"""The expandable backing: address ranges, into which pages are mapped where they are needed.

A free stretch between two live arrays is not lost here. Its pages go back to the driver, and new
ones are mapped beside other free memory until the request fits.
"""

import threading
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _core
from .._backing import driver, memory
from .._backing.driver import Page
from .._sizes import GiB, MiB, round_up
from . import hooks
from .reach import NO_STREAM, Reach
from .store import Extent, Plan

if TYPE_CHECKING:
    from .heap import Heap
    from .request import Request

# The driver charges by the handle, but only a whole handle can go back. So pages grow with the
# program, to a hundredth of its peak.
_PAGES_PER_PEAK = 100
_MAX_PAGE = 64 * MiB
# Idle memory up to this share of the peak is not worth moving.
_TOLERATED_IDLE = 0.03
# A repeating program that still misses gets this share more than it asked for. Growing by a page
# at a time would shift its next pass just enough to miss again.
_SETTLED_GROWTH = 1 / 16
_SMALL_RANGE = 4 * GiB
_MAX_RANGE = 256 * GiB

_HOLES = Reach(unmapped=True)
_address_of = attrgetter("address")
# Offset and size of each stretch to map
_Gaps = list[tuple[int, int]]


class _Placement(NamedTuple):
    needed: int
    segment: _core.Segment
    offset: int
    gaps: _Gaps
    room_after: int  # how far the last gap's hole goes on


class Expandable:
    def __init__(self, heap: "Heap") -> None:
        device = heap.device.index
        if not driver.supports_virtual_memory(device):
            raise RuntimeError(
                f"expandable=True needs CUDA virtual memory, which device {device} does not support"
            )
        self._heap = heap
        self._granule = driver.page_granularity(device)
        self._holes = _core.Arena(heap.account, _core.ARENA_UNMAPPED, NO_STREAM)
        self._ranges: dict[_core.Segment, list[Page]] = {}
        # Pages that the heap and the driver may disagree about, should a step fail halfway.
        self._unsettled: list[tuple[_core.Segment, Page]] = []
        # Held while ranges or pages are read or changed, against this thread's own finalizers.
        self._busy: Any = threading.RLock()

    def ready(self) -> bool:
        """False for a hook or a finalizer that has interrupted this store's own work."""
        if self._busy._is_owned():
            return False
        with self._busy:
            if self._unsettled and not self._heap.device.capture_is_open():
                self._settle()
        return not self._unsettled

    # Growing

    def plan(self, request: "Request", reach: Reach) -> Plan:
        """Of all the places where the request could go, the one that needs the least new memory."""
        reach = reach._replace(unmapped=True)
        with self._busy:
            while not (options := list(self._placements(request, reach))):
                self._add_range(request)
        page, extra = self._page_size(request.large), self._extra_for(request)

        def rank(option: _Placement) -> tuple[int, ...]:
            # Filling holes one by one would take a repeating program many passes to settle.
            cramped = option.needed > 0 and option.room_after < extra
            return cramped, option.needed, option.segment.serial, option.offset

        least, segment, offset, gaps, room_after = min(options, key=rank)
        ahead = -gaps[-1][1] % page + round_up(extra, page) if gaps else 0
        preferred = least + min(ahead, room_after)
        return _Mapping(self, request, reach, segment, offset, gaps, preferred, least)

    def _extra_for(self, request: "Request") -> int:
        heap = self._heap
        extra = int(heap.account.reserved * _SETTLED_GROWTH)
        room_to_spare = heap.headroom() > 2 * (request.rounded + extra)
        settled = not (heap.novelty.exploring or request.capture)
        return extra if request.large and settled and room_to_spare else 0

    def _placements(self, request: "Request", reach: Reach) -> Iterator[_Placement]:
        size = request.rounded
        for segment in self._ranges:
            for run in segment.runs(size, reach) if segment.large == request.large else ():
                first, end = run[0][0], run[-1][0] + run[-1][1]
                holes = [(start, start + length) for start, length, mapped in run if not mapped]
                starts = {first, *(start for start, _, mapped in run if mapped)}
                if end < segment.size:
                    starts.add(end - size)
                for start in starts:
                    if start + size <= end:
                        gaps, room_after = self._gaps(holes, start, start + size)
                        needed = sum(length for _, length in gaps)
                        yield _Placement(needed, segment, start, gaps, room_after)

    def _gaps(self, holes: list[tuple[int, int]], start: int, end: int) -> tuple[_Gaps, int]:
        """What to map so that a range is whole, and how far the last gap's hole goes on."""
        gaps, room_after = [], 0
        for hole_start, hole_end in holes:
            if hole_start < end and hole_end > start:
                low = max(hole_start, start - start % self._granule)
                high = min(hole_end, round_up(end, self._granule))
                gaps.append((low, high - low))
                room_after = hole_end - high
        return gaps, room_after

    def _page_size(self, large: bool) -> int:
        size = min(self._heap.account.peak_demand // _PAGES_PER_PEAK, _MAX_PAGE) if large else 0
        return max(size - size % self._granule, self._granule)

    def _add_range(self, request: "Request") -> None:
        usual = min(4 * self._heap.overall.capacity, _MAX_RANGE if request.large else _SMALL_RANGE)
        size = round_up(max(usual, request.rounded), self._granule)
        address = driver.reserve_addresses(size, self._granule)
        try:
            segment = _core.Segment(address, size, request.large, None)
        except MemoryError:
            driver.free_addresses(address, size)
            raise
        self._ranges[segment] = []  # first, so that the heap never has a range that this lacks
        segment.add_to(self._holes, True)

    def _map(self, segment: _core.Segment, gaps: _Gaps, request: "Request") -> bool:
        """False if something has allocated or released since the gaps were chosen."""
        device, step = self._heap.device.index, self._page_size(segment.large)
        pages = [
            Page(segment.address + start, min(step, offset + size - start))
            for offset, size in gaps
            for start in range(offset, offset + size, step)
        ]
        if not self.ready():
            return False
        with self._busy:
            fits = sum(size for _, size in gaps) <= self._heap.room()
            if not (fits and all(_is_hole(segment, *gap) for gap in gaps)):
                return False
            self._unsettled += [(segment, page) for page in pages]
            for page in pages:
                page.create(device)
            for page in pages:
                page.map()
            for offset, size in gaps:
                driver.grant_access(device, segment.address + offset, size)
                segment.assign(offset, size, request.arena, _HOLES)
            for page in pages:
                self._hold(segment, page)
            self._unsettled.clear()
        return True

    # Shrinking

    def excess(self, plan: Plan) -> int:
        heap = self._heap
        if not plan.least or not heap.novelty.exploring:
            return 0
        tolerated = max(heap.watermark, int(heap.account.peak_demand * (1 + _TOLERATED_IDLE)))
        return heap.account.reserved + plan.preferred - tolerated

    def note_released(self, extent: Extent) -> None:
        """Pages have no sizes to regret: moving them ends when the pool stops exploring."""

    def idle(self, reach: Reach) -> list[Extent]:
        """The pages of the longest free stretch first, from its end."""
        if not self.ready():
            return []
        with self._busy:
            found = list(self._idle_pages(reach._replace(unmapped=False)))
        found.sort(key=lambda entry: entry[0])
        return [
            Extent(page.address, page.size, partial(self._release, segment, page))
            for _, segment, page in found
        ]

    def _idle_pages(self, reach: Reach) -> Iterator[tuple[tuple[int, ...], _core.Segment, Page]]:
        for segment, pages in self._ranges.items():
            for run in segment.runs(self._granule, reach):
                start, end = segment.address + run[0][0], segment.address + sum(run[-1][:2])
                index = bisect_left(pages, start, key=_address_of)
                while index < len(pages) and pages[index].address + pages[index].size <= end:
                    page = pages[index]
                    yield (start - end, segment.serial, -page.address), segment, page
                    index += 1

    def _release(self, segment: _core.Segment, page: Page, reach: Reach) -> bool:
        if not self.ready():
            return False
        with self._busy:
            if not self._holds(segment, page):
                return False
            self._unsettled.append((segment, page))
            offset = page.address - segment.address
            released = segment.assign(offset, page.size, self._holes, reach)
            if released:
                self._discard(segment, page)
            self._unsettled.clear()
        return released

    def free_empty_ranges(self) -> None:
        if not self.ready():
            return
        with self._busy:
            for segment in [segment for segment, pages in self._ranges.items() if not pages]:
                segment.remove(_HOLES)
                del self._ranges[segment]
                driver.free_addresses(segment.address, segment.size)

    # The list of pages

    def _holds(self, segment: _core.Segment, page: Page) -> bool:
        pages = self._ranges.get(segment, [])
        index = bisect_left(pages, page.address, key=_address_of)
        return index < len(pages) and pages[index] is page

    def _hold(self, segment: _core.Segment, page: Page) -> None:
        insort(self._ranges[segment], page, key=_address_of)
        self._heap.pool.count(self._heap.device.index, "device_allocs")

    def _discard(self, segment: _core.Segment, page: Page) -> None:
        page.discard()
        if self._holds(segment, page):
            pages = self._ranges[segment]
            del pages[bisect_left(pages, page.address, key=_address_of)]
            self._heap.pool.count(self._heap.device.index, "device_frees")

    def _settle(self) -> None:
        """Make the driver agree with the heap. No capture may be open."""
        while self._unsettled:
            segment, page = self._unsettled[-1]
            if _is_hole(segment, page.address - segment.address, page.size):
                self._discard(segment, page)
            elif not self._holds(segment, page):
                self._hold(segment, page)
            self._unsettled.pop()


def _is_hole(segment: _core.Segment, offset: int, size: int) -> bool:
    holes = (run[0] for run in segment.runs(size, _HOLES))
    return any(start <= offset and offset + size <= start + length for start, length, _ in holes)


@dataclass(frozen=True)
class _Mapping:
    store: Expandable
    request: "Request"
    reach: Reach
    segment: _core.Segment
    offset: int
    gaps: _Gaps
    preferred: int
    least: int

    def needs(self, extent: Extent) -> bool:
        start = self.segment.address + self.offset
        return start - extent.size < extent.address < start + self.request.rounded

    def carry_out(self, size: int) -> bool:
        if size > memory.free_bytes():
            return False  # rather than create most of the pages, only to release them again
        if self.gaps:
            *gaps, (offset, length) = self.gaps
            gaps.append((offset, length + size - self.least))
            with hooks.device_allocation(self.request.device.index, size) as report:
                try:
                    if not self.store._map(self.segment, gaps, self.request):
                        return True  # The caller looks again.
                except Exception as error:
                    self.store.ready()
                    if memory.is_out_of_memory(error):
                        return False
                    raise
                report.address = self.segment.address + gaps[0][0]
            if self.request.capture:
                self._leave_the_rest(sum(gaps[-1]))
        reach = self.reach._replace(unmapped=False)
        self.segment.assign(self.offset, self.request.rounded, self.request.arena, reach)
        return True

    def _leave_the_rest(self, end: int) -> None:
        """A graph keeps its memory for life, so it gets no more than it asked for."""
        request = self.request
        start = self.offset + request.rounded
        if start < end:
            self.segment.assign(start, end - start, request.heap.orphans, Reach(own=request.arena))
