"""One pool's memory on one device, and which arena each stream and capture draws on."""

from typing import TYPE_CHECKING

from .. import _core
from .._sizes import MiB
from .device import Device
from .expandable import Expandable
from .novelty import Novelty
from .reach import ALL_CACHED, ANY_TIME, NO_STREAM, Reach
from .segments import Segments
from .store import Extent, Store
from .streams import Lane

if TYPE_CHECKING:
    from .pool import PoolState

# Splitting an idle segment pins it, but this little is never worth a device call.
_TOLERATED_WASTE = 64 * MiB
# No stream has this id, so the fast path leaves the arena alone until its stream has been asked.
_UNVERIFIED = ANY_TIME


class Heap:
    """All of it needs the device's gate."""

    def __init__(self, pool: "PoolState", device: Device) -> None:
        self.pool = pool
        self.device = device
        self.options = pool.options
        self.ledger = pool.ledger(device.index)
        self.overall = pool.allocator.ledger(device.index)
        self.account = _core.Account(device.index, pool.id, self.overall.account, self)
        self.novelty = Novelty(self.account)
        self.watermark = 0
        self.has_released = False  # before growing, since the last explicit release
        self._lanes: dict[Lane, _core.Arena] = {}
        self._leftovers: dict[Lane, _core.Arena] = {}
        # Memory whose stream is gone. A fence frees up an orphan; a stray needs a synchronise.
        self.orphans = _core.Arena(self.account, _core.ARENA_ORPHAN, NO_STREAM)
        self.strays = _core.Arena(self.account, _core.ARENA_ORPHAN, NO_STREAM, foreign=True)
        self.segments = Segments(self)
        self.expandable = Expandable(self) if self.options.expandable else None

    @property
    def closed(self) -> bool:
        return self.pool.closed or self.pool.allocator.closed

    @property
    def store(self) -> Store:
        """Where new memory comes from."""
        return self.expandable if self.expandable and self.expandable.ready() else self.segments

    # Arenas

    def arena(self, lane: Lane) -> _core.Arena:
        if lane not in self._lanes:
            stream_id = lane.stream_id or (_UNVERIFIED if lane.foreign and lane.key > 0 else 0)
            lane.on_retire.add(self._retire)
            self._lanes[lane] = _core.Arena(
                self.account, _core.ARENA_STREAM, lane.key, 0, lane.foreign, stream_id
            )
            self.novelty.note_news()
        arena = self.pool.routes[self.device.index, lane.key, 0] = self._lanes[lane]
        return arena

    def leftovers(self, lane: Lane) -> _core.Arena:
        """What this stream's graphs left behind. Its next capture may have that without a fence."""
        if lane.retired:
            return self.heir_of(lane)
        if lane not in self._leftovers:
            lane.on_retire.add(self._retire)
            self._leftovers[lane] = _core.Arena(
                self.account, _core.ARENA_ORPHAN, lane.key, 0, lane.foreign
            )
        return self._leftovers[lane]

    def leftovers_if_any(self, lane: Lane) -> _core.Arena | None:
        return self._leftovers.get(lane)

    def heir_of(self, lane: Lane) -> _core.Arena:
        return self.strays if lane.foreign else self.orphans

    def retire_lanes(self) -> None:
        for lane in {*self._lanes, *self._leftovers}:
            self._retire(lane)

    def _retire(self, lane: Lane) -> None:
        for arenas in self._lanes, self._leftovers:
            if lane in arenas:
                arenas[lane].retire_into(self.heir_of(lane))
                arenas.pop(lane, None)
        self.pool.routes.pop((self.device.index, lane.key, 0), None)
        lane.on_retire.discard(self._retire)

    # Room

    def room(self) -> int:
        """How much more the limits allow."""
        return min(self.ledger.room(self.account), self.overall.room(self.overall.account))

    def headroom(self) -> int:
        """How far the pool has stayed from the most that it could ever hold."""
        return min(self.ledger.capacity, self.overall.capacity) - self.watermark

    def note_growth(self) -> None:
        self.watermark = max(self.watermark, self.account.reserved)
        self.set_max_waste()

    def start_over(self) -> None:
        """After an explicit release, what the program needed before says nothing."""
        self.watermark = self.account.reserved
        self.has_released = False
        self.novelty.start_over()
        self.segments.forget_regrets()
        self.set_max_waste()

    def set_max_waste(self) -> None:
        """A small array in a large segment pins it all, which matters when room is short."""
        if self.options.release_before_grow and not self.options.fail_on_cache_limit_hit:
            self.account.max_waste = max(_TOLERATED_WASTE, self.headroom() // 2)

    def idle(self, reach: Reach = ALL_CACHED) -> list[Extent]:
        """What could go back to the device, in the order in which it should."""
        if not self.account.cached:
            return []
        return self.segments.idle(reach) + (self.expandable.idle(reach) if self.expandable else [])

    def dispose(self) -> bool:
        """Leave the device, if nothing is left. No capture may be open."""
        if self.expandable:
            self.expandable.free_empty_ranges()
        if not self.account.disown():
            return False
        self.retire_lanes()
        if self in self.device.heap_set:
            del self.device.heap_set[self], self.pool.heaps[self.device.index]
        return True
