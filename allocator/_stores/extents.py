"""Views of the heap that whole segments and expandable memory have in common."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import _core
from .._device.filters import BlockFilter

EVERYTHING = _core.HEAP_NEVER


class Extent(NamedTuple):
    """Idle memory that the driver can take back by itself."""

    handle: Any  # a Segment or a Page
    address: int
    size: int
    born: int
    freed_at: int


class Fit(NamedTuple):
    """The addresses chosen for a request, and the gaps there that have no memory yet."""

    segment: _core.Segment
    offset: int
    gaps: list[tuple[int, int]]  # the offset and size of each stretch that must be mapped
    room_after: int  # the unmapped bytes that follow the last gap

    @property
    def new_address(self) -> int:
        return self.segment.address + self.gaps[0][0] if self.gaps else 0


def outside(addresses: range, extents: Iterable[Extent]) -> list[Extent]:
    start, end = addresses.start, addresses.stop
    return [extent for extent in extents if not start - extent.size < extent.address < end]


def total(extents: Iterable[Extent]) -> int:
    return sum(extent.size for extent in extents)


def extents_in(core: _core.PoolCore, *admitted: BlockFilter) -> list[Extent]:
    """List admitted extents, even in a reserve or a paused pool. With no filter, list them all."""
    return list(map(Extent._make, _core.all_extents(core, *admitted)))


def find_fit(
    core: _core.PoolCore, size: int, large: bool, admitted: BlockFilter, effort: int = EVERYTHING
) -> Fit | None:
    found = _core.find_room(core, size, large, effort, admitted)
    return found and Fit(*found)
