"""Expandable memory: address ranges, into which pages are mapped where they are needed.

A free stretch between two live arrays is not lost here. Its pages are mapped a second time, beside
other free memory, until the request fits. Stream order protects them at the new addresses, so
nothing waits; the old addresses stay mapped, and out of use, until they have passed.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from .. import _core
from .._cuda import virtual
from .._cuda.virtual import Handle, Mapping
from .._device.device import Device
from .._device.filters import BlockFilter
from .._sizes import GiB, round_up
from . import backings
from . import page_sizes as sizes
from .extents import EVERYTHING, Extent, Fit, extents_in, find_fit, outside
from .protocol import Need, Plan, Store, is_out_of_memory
from .segments import Segments

_SMALL_RANGE = 4 * GiB
_MAX_RANGE = 256 * GiB

_HOLES = BlockFilter(unmapped=True)


class _NewPage(NamedTuple):
    offset: int
    size: int
    moved: Extent | None  # the idle page whose memory it takes over, if any


class _Changing(NamedTuple):
    """A page that is entering or leaving the heap. If it ends up outside, it is unmapped once its
    last use has passed."""

    page: _core.Page
    arena: _core.Arena | None = None  # the arena of the stream that may be using it, if any
    born: int = 0
    freed_at: int = 0


class Pages(Store):
    """The store of expandable memory. A hook or a finalizer that interrupts work on the pages is
    given whole segments instead."""

    is_native = True
    release_waits = False

    def __init__(self, core: _core.PoolCore, device: Device, room: Callable[[], int]) -> None:
        if not virtual.is_supported(device.index):
            raise RuntimeError(
                f"expandable=True needs CUDA virtual memory, which device {device.index} does not "
                "support"
            )
        self.core, self._device, self._room = core, device, room
        self.granule = round_up(_core.HEAP_PAGE, virtual.granularity(device.index))
        mapped = partial(backings.mapped, device, self.granule)
        self._segments = Segments(core, mapped, room, device.discarded)
        self._holes = _core.Arena(core, _core.ARENA_UNMAPPED)
        self._transit = _core.Arena(core, _core.ARENA_TRANSIT)
        self._ranges: list[_core.Segment] = []
        self._lacks_addresses = False  # The last plan failed because no address range was free.
        # `_settle` asks the heap what became of these, so any step may fail or be interrupted.
        self._changing: deque[_Changing] = deque()

    def grow(self, need: Need) -> Plan:
        if self._device.reentered:
            return self._segments.grow(need)
        self.tidy(thoroughly=need.is_urgent and self._lacks_addresses)
        self._lacks_addresses = False
        try:
            fit = self._place(need)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._lacks_addresses = True
            return Plan(EVERYTHING + 1, EVERYTHING + 1, lambda _: None)
        roomy = sizes.is_roomy(self.core.reserved, need.capacity)
        fit = self._on_own_pages(need, fit, roomy)
        in_place = range(start := fit.segment.address + fit.offset, start + need.size)
        layout = self._lay_out(need, fit, in_place)
        if need.has_limit and not roomy and layout and in_place.stop % self.granule:
            layout[-1:] = self._with_end_apart(layout[-1])
        fresh = sum(page.size for page in layout if not page.moved)
        moved = {page.moved.handle for page in layout if page.moved}
        return Plan(fresh, fresh, partial(self._carry_out, need, fit, layout), in_place, moved)

    def _place(self, need: Need) -> Fit:
        """Find the addresses that need the fewest new pages, reserving a new range if none fit."""
        admitted = need.usable._replace(unmapped=True)
        effort = EVERYTHING if need.is_urgent else _core.USUAL_EFFORT
        while not (fit := find_fit(self.core, need.size, need.large, admitted, effort)):
            length = self._range_length(need)
            allocation = backings.addresses(length, self.granule)
            segment = _core.Segment(allocation.address, length, need.large, allocation)
            # Record the range first, so that an interruption cannot leave it only in the heap.
            self._ranges.append(segment)
            segment.add_to(self._holes, True)
        return self._in_granules(fit)

    def _in_granules(self, fit: Fit) -> Fit:
        """Widen the gaps to the device's granularity, which may exceed the heap's page size."""
        gaps, room_after = [], fit.room_after
        for offset, size in fit.gaps:
            start, end = offset - offset % self.granule, round_up(offset + size, self.granule)
            gaps.append((start, end - start))
            room_after = fit.room_after - (end - offset - size)
        return fit._replace(gaps=gaps, room_after=max(room_after, 0))

    def _range_length(self, need: Need) -> int:
        """Return the length of a new address range. Some systems have few addresses, so a range
        leaves as many for others as it takes."""
        length = min(4 * need.capacity, _MAX_RANGE if need.large else _SMALL_RANGE)
        while length > need.size and not virtual.has_addresses(round_up(2 * length, self.granule)):
            length //= 2
        return round_up(max(length, need.size), self.granule)

    def _on_own_pages(self, need: Need, fit: Fit, roomy: bool) -> Fit:
        """Move the fit up to a page boundary if that is worth the waste. An array that starts in
        the end of its neighbour's page would pin all of that page."""
        if len(fit.gaps) != 1 or not need.large or need.is_urgent:
            return fit
        (start, length), needed = fit.gaps[0], round_up(need.size, self.granule)
        skipped, spare = start - fit.offset, length + fit.room_after - needed
        if skipped >= self.granule or spare < 0 or fit.offset + need.size > start + length:
            return fit
        if not sizes.is_worth_skipping(skipped, need.size, need.has_limit, roomy):
            return fit
        return Fit(fit.segment, start, [(start, needed)], spare)

    def _with_end_apart(self, page: _NewPage) -> list[_NewPage]:
        """Split off a new page's last granule, so that the next array, which starts there, pins no
        more than that."""
        if page.moved or not (body := page.size - self.granule):
            return [page]
        return [_NewPage(page.offset, body, None), _NewPage(page.offset + body, self.granule, None)]

    def _lay_out(self, need: Need, fit: Fit, in_place: range) -> list[_NewPage]:
        missing = sum(size for _, size in fit.gaps)
        wanted = missing - max(need.allowance, 0)
        page_size = sizes.page_size(0 if need.is_reserve else need.size, self.granule)
        if wanted <= 0:
            free = []
        elif need.is_urgent and self.core.reserve:
            free = extents_in(self.core, need.movable)
        else:
            free = self.idle(need.movable, EVERYTHING if need.is_urgent else 2 * need.size)
        donors = [
            extent
            for extent in outside(in_place, free)
            if isinstance(extent.handle, _core.Page)
            and (
                sizes.is_worth_moving(extent.size, missing, page_size)
                or not (need.can_release and need.arena.has_passed(extent.born, extent.freed_at))
            )
        ]
        donors.sort(key=lambda extent: (-extent.size, extent.freed_at, -extent.address))
        overhang = fit.room_after if need.large else 0
        places = sizes.lay_out(
            fit.gaps, overhang, [page.size for page in donors], wanted, page_size
        )
        return [_NewPage(at, size, None if i is None else donors[i]) for at, size, i in places]

    def _carry_out(self, need: Need, fit: Fit, layout: list[_NewPage], fresh: int) -> Fit | None:
        if fresh and fresh > self._room():  # A hook has taken the room since the plan was made.
            return None
        if layout and need.in_capture:
            # New pages go to a separate arena until the graph has taken its part. Otherwise they
            # could merge with cache that no fence has cleared.
            apart = _core.Arena(self.core, _core.ARENA_UNOWNED)
            try:
                self._fill(fit.segment, layout, apart, need)
                fit.segment.assign(
                    fit.offset, need.size, need.arena, need.usable._replace(own=apart)
                )
            finally:
                apart.retire_into(self.core.unowned(False))
        elif layout:
            self._fill(fit.segment, layout, need.arena, need)
        return fit

    def _fill(
        self, segment: _core.Segment, layout: Sequence[_NewPage], arena: _core.Arena, need: Need
    ) -> None:
        """Map the pages and add them to the arena. A gap stays unfilled if a hit has taken the page
        that was to be moved there, or if access is refused."""
        pages = []
        for offset, size, moved in layout:
            mapping = Mapping(
                moved.handle.memory.handle if moved else Handle(size), segment.address + offset
            )
            pages.append(page := _core.Page(segment, offset, size, mapping))
            self._changing.appendleft(_Changing(page))
        try:
            if self._map(pages):
                for page, (_, _, moved) in zip(pages, layout, strict=True):
                    if moved:
                        # The old page stays put if it has been used since the plan was made.
                        self._changing.appendleft(
                            _Changing(moved.handle, need.arena, moved.born, moved.freed_at)
                        )
                        page.add_to(
                            arena, moved.handle, need.movable._replace(freed_by=moved.freed_at)
                        )
                    else:
                        page.add_to(arena)
        finally:
            self._settle(2 * len(pages))

    def _map(self, pages: list[_core.Page]) -> bool:
        device = self._device.index
        # Create every handle before mapping any, since this is what runs out of memory.
        for page in pages:
            page.memory.handle.create(device)
        stretches: list[range] = []
        for page in pages:
            if not page.segment.assign(page.offset, page.size, self._transit, _HOLES):
                raise RuntimeError("the addresses for a page are in use")
            page.memory.map()
            start, end = page.memory.address, page.memory.address + page.size
            joins = stretches and stretches[-1].stop == start
            stretches.append(range(stretches.pop().start if joins else start, end))
        return all(virtual.grant_access(device, each.start, len(each)) for each in stretches)

    def release(self, extent: Extent, admitted: BlockFilter) -> bool:
        if isinstance(page := extent.handle, _core.Segment):
            return self._segments.release(extent, admitted)
        if self._device.reentered:
            return False
        self._changing.appendleft(_Changing(page))
        if released := page.remove(admitted):
            self._discard(page)
        self._changing.popleft()
        return bool(released)

    def tidy(self, thoroughly: bool = False) -> bool:
        if self._device.reentered:
            return False
        self._settle(len(self._changing) if thoroughly else 2 * _core.USUAL_EFFORT)
        for segment in list(self._ranges) if thoroughly else []:
            allocation = segment.memory
            if segment.remove(_HOLES) or not segment.in_heap:
                self._ranges.remove(segment)
                if allocation:
                    allocation.free()
        return not self._changing

    def _settle(self, effort: int) -> None:
        """Unmap pages that have left the heap. One that must wait goes to the back of the queue."""
        may_unmap = cache(lambda: not self._device.capture_is_open())
        for _ in range(min(effort, len(self._changing))):
            page, arena, born, freed_at = self._changing[0]
            if page.in_heap:
                self._changing.popleft()
            elif not page.memory.is_mapped or (
                (not arena or arena.has_passed(born, freed_at)) and may_unmap()
            ):
                self._discard(page)
                self._changing.popleft()
            else:
                self._changing.rotate(-1)

    def _discard(self, page: _core.Page) -> None:
        """Unmap the page and mark its addresses as a hole. It is idempotent, even after the
        addresses have gone to another page."""
        mapping = page.memory
        if not mapping.is_forgotten:
            mapping.discard()
            page.segment.assign(page.offset, page.size, self._holes, BlockFilter(own=self._transit))
            mapping.is_forgotten = True
