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
    usable: BlockFilter = NOTHING  # the cache that it may build on, where that lies
    movable: BlockFilter = NOTHING  # or at new addresses
    allowance: int = EVERYTHING  # how far the pool may grow before it had better reuse idle memory
    can_release: bool = False  # what the new memory makes useless, right now
    in_capture: bool = False
    is_urgent: bool = False  # It would otherwise fail.
    is_reserve: bool = False


class Plan(NamedTuple):
    """One way to get the memory for a request."""

    preferred: int  # the bytes to add if there is room to spare
    least: int
    # Adds either, and returns where the request goes, or None if the caller should look again.
    carry_out: Callable[[int], Fit | None]
    # The idle memory that it counts on: where it lies, and pages that it moves
    in_place: range = range(0)
    moved: Set[_core.Page] = frozenset()

    def spares(self, extents: Iterable[Extent]) -> list[Extent]:
        return [each for each in outside(self.in_place, extents) if each.handle not in self.moved]


class Store(Protocol):
    """All of it needs its pool's lock."""

    core: _core.PoolCore
    granule: int
    # Whether it is plain memory straight from the driver. Any other may outgrow the device, and may
    # still be in use on the current stream when it is handed over.
    is_native: bool
    release_waits: bool  # for every stream

    def grow(self, need: Need) -> Plan:
        """Nothing is taken until the plan is carried out, which may raise for want of room."""

    def idle(self, admitted: BlockFilter, goal: int = EVERYTHING) -> list[Extent]:
        """What could go back, smallest first: all of it, or enough to choose `goal` bytes from."""
        effort = EVERYTHING if goal >= EVERYTHING else 4 * _core.USUAL_EFFORT
        rows = _core.idle_extents(self.core, admitted, min(goal, EVERYTHING), effort)
        return sorted(map(Extent._make, rows), key=lambda extent: extent.size)

    def release(self, extent: Extent, admitted: BlockFilter) -> bool:
        """Give the extent back if the filter still admits it. No capture may be open."""

    def tidy(self, thoroughly: bool = False) -> bool:
        """Let go of addresses that have no use left. False if some must wait for a fence."""
        return True


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or driver.status_of(error) == driver.OUT_OF_MEMORY
