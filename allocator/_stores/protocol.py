"""What a pool needs from a source of memory."""

from collections.abc import Callable, Iterable, Set
from typing import NamedTuple, Protocol

from .. import _core
from .._cuda import driver
from .._device.filters import NOTHING, BlockFilter
from .extents import EVERYTHING, Extent, Fit, outside


class Need(NamedTuple):
    size: int
    large: bool
    arena: _core.Arena
    capacity: int
    has_limit: bool
    usable: BlockFilter = NOTHING  # the cache that the request may use in place
    movable: BlockFilter = NOTHING  # the cache whose pages may be moved to new addresses
    allowance: int = EVERYTHING  # how far the pool may grow before it had better reuse idle memory
    can_release: bool = False  # Cache that the new memory makes useless could go back now.
    in_capture: bool = False
    is_urgent: bool = False  # The request would otherwise fail.
    is_reserve: bool = False


class Plan(NamedTuple):
    """One way to get the memory for a request."""

    preferred: int  # the bytes to add if there is room to spare
    least: int
    # Adds `preferred` or `least` bytes. Returns where the request goes, or None to search again.
    carry_out: Callable[[int], Fit | None]
    # The idle memory that the plan relies on: addresses used in place, and pages to be moved
    in_place: range = range(0)
    moved: Set[_core.Page] = frozenset()

    def spares(self, extents: Iterable[Extent]) -> list[Extent]:
        """Return the extents that the plan does not rely on, which may be released."""
        return [each for each in outside(self.in_place, extents) if each.handle not in self.moved]


class Store(Protocol):
    """A source of memory for one pool. Every method needs that pool's lock."""

    core: _core.PoolCore
    granule: int
    # Whether it is plain memory straight from the driver. Any other may outgrow the device, and may
    # still be in use on the current stream when it is handed over.
    is_native: bool
    release_waits: bool  # A release waits for every stream, as cudaFree does.

    def grow(self, need: Need) -> Plan:
        """Plan how to meet the need. Only carrying the plan out takes memory, and may run out."""

    def idle(self, admitted: BlockFilter, goal: int = EVERYTHING) -> list[Extent]:
        """List idle extents, smallest first: all of them, or enough to choose `goal` bytes from."""
        effort = EVERYTHING if goal >= EVERYTHING else 4 * _core.USUAL_EFFORT
        rows = _core.idle_extents(self.core, admitted, min(goal, EVERYTHING), effort)
        return sorted(map(Extent._make, rows), key=lambda extent: extent.size)

    def release(self, extent: Extent, admitted: BlockFilter) -> bool:
        """Give the extent back if the filter still admits it. No capture may be open."""

    def tidy(self, thoroughly: bool = False) -> bool:
        """Free addresses that are no longer used. Return False if some must wait for a fence."""
        return True


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or driver.status_of(error) == driver.OUT_OF_MEMORY
