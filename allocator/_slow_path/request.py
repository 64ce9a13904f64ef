"""An allocation that the fast path could not serve."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

from .. import _core
from .._cuda.streams import NO_STREAM, Place
from .._device import captures
from .._device.device import get_device
from .._device.filters import ANY_TIME, NOTHING, PASSED, BlockFilter
from .._history import nvtx
from .._policy.release import allowance, moves_pages_in_a_repeat
from .._pools.device_pool import DevicePool
from .._pools.graph_memory import memory_of
from .._pools.pool import Allocator, PoolState
from .._sizes import round_up
from .._stores.extents import EVERYTHING, Fit
from .._stores.protocol import Need, Plan, is_out_of_memory
from .reclaim import can_release_unasked

# Given a device and a size, returns a context to enter around each driver allocation. The new
# address is appended to the list that the context yields.
GrowthHook = Callable[[int, int], AbstractContextManager[list[int]]]


def no_hook(device: int, size: int) -> AbstractContextManager[list[int]]:
    return nullcontext([])


class Request:
    """The state of one miss. Its methods need the device's lock."""

    purpose = ""  # What a `BulkRequest` is for, in the error's words. Others have none.
    capture: captures.Capture | None = None
    missed = False  # The cache could not serve it, so it has tried to grow.
    # It would otherwise fail, so no search is too long and no cache worth keeping.
    is_urgent = False
    is_change = False  # It brings a new stream, peak or size; see "Changes" in architecture.md.
    is_costly = False  # It is a repeat that cannot afford to grow; see `can_afford`.
    waited = False

    def __init__(
        self, allocator: Allocator, state: PoolState, size: int, place: Place, hook: GrowthHook
    ) -> None:
        self.allocator, self.state, self.place, self.hook = allocator, state, place, hook
        self.size, self.rounded = size, round_up(size, _core.HEAP_UNIT)
        self.large = self.rounded > _core.HEAP_SMALL_MAX
        self.device = get_device(place.device)

    def begin(self) -> None:
        self.device.process_events()
        self.capture = captures.at(self.place)
        self._find_arena()
        if 0 < self.size <= _core.HEAP_SIZE_MAX:
            self.is_change = any(self.pool.core.changes(self.size)) or (
                self.large and self._arena.is_new
            )

    def _find_arena(self) -> None:
        self.state.require_running()
        self.pool = pool = self.allocator.device_pool(self.state, self.device)
        if self.capture:
            self._arena = memory_of(self.capture).arena(pool, self.place, self.capture)
        else:
            self._arena = pool.routes.arena(pool.core, self.place)
        pool.routes.set_open(pool.core, not (pool.closed or self.allocator.guarded_serve))

    @property
    def arena(self) -> _core.Arena:
        # While this thread waited without the lock, another may have retired the arena, or paused
        # or closed the pool.
        if self._arena.retired or self.state.is_halted or self.pool.closed:
            self._find_arena()
        return self._arena

    @property
    def spare_until(self) -> int:
        """The epoch after which freed memory is kept rather than moved or released. A program that
        repeats itself will want all that it has freed since its last change."""
        spares = not (self.is_change or self.is_urgent or self.is_costly)
        return self.pool.core.changed_at if spares else ANY_TIME

    def can_afford(self, growth: int) -> bool:
        """Whether a repeating program may grow by so much, rather than move or release cache."""
        core = self.pool.core
        figures = core.reserved + self.rounded, core.peak_demand, core.misses, core.served
        if not self.pool.store.release_waits and moves_pages_in_a_repeat(*figures):
            return False
        if self.large:  # The floor leaves small requests out.
            return core.reserved + growth <= core.floor
        return growth <= self.arena.credit(self.rounded)

    @property
    def allowance(self) -> int:
        pool, core = self.pool, self.pool.core
        if self.is_urgent and not pool.options.fail_on_cache_limit_hit:
            return 0
        peak = max(core.peak_demand, core.allocated + self.rounded)
        grows_freely = not pool.options.release_before_grow
        return EVERYTHING if grows_freely else allowance(core.reserved, pool.watermark, peak)

    def siblings(self) -> list[DevicePool]:
        pools = self.allocator.pools_on(self.place.device)
        return [p for p in pools if p is not self.pool and p.overall is self.pool.overall]

    def fence(self) -> bool:
        return self.device.fence(self.place.stream)

    def usable(self, last_resort: bool = False) -> BlockFilter:
        """Return the filter for cache that this request may use in place.

        A graph can be launched on any stream, so a capture cannot rely on stream order. It does so
        only if its launches will follow that stream, or as a last resort.
        """
        also, lends = None, bool(self.capture) or self.pool.options.share_streams
        if self.capture and self.capture.external:
            also = self.pool.routes.arena(self.pool.core, self.place, True)
        elif self.capture:
            also = memory_of(self.capture).spare(self.pool)
        stream = PASSED.stream if self.place.capture and not last_resort else self.place
        usable = BlockFilter(_core.REACH_PASSED, stream, also=also, lends=lends)
        capture = self.capture
        if capture and capture.place == self.place and capture.follows and not last_resort:
            return usable._replace(stream=capture.follows, freed_by=capture.uses.began_at)
        return usable

    def _movable(self, usable: BlockFilter) -> BlockFilter:
        """Narrow the filter to what may be moved into the request's arena. A graph's arena has no
        stream, so memory that moves there must have no work left on it."""
        return usable._replace(stream=PASSED.stream) if self.place.capture else usable

    def take(
        self, usable: BlockFilter = NOTHING, *, limit_waste: bool = False, large: bool | None = None
    ) -> _core.Block | None:
        """Take a block from its own arena, or else from any cache that the filter admits."""
        effort = EVERYTHING if self.is_urgent else _core.USUAL_EFFORT
        large = self.large if large is None else large
        return self.arena.take(self.size, large, limit_waste, effort, usable, self.missed)

    def take_at(self, fit: Fit, usable: BlockFilter) -> _core.Block | None:
        """Take the fit, or return None if another thread's hit has got there first."""
        return self.arena.take_at(fit.segment, fit.offset, self.size, usable, self.missed)

    def adopt(self, usable: BlockFilter, donors: list[DevicePool], most: int) -> _core.Block | None:
        """Take over the idle segment of another pool that fits best, up to `most` bytes."""
        usable = self._movable(usable)
        offers = [
            segment
            for donor in donors
            if not donor.frozen and donor.overall is self.pool.overall
            if donor.options.managed == self.pool.options.managed
            for segment, *_ in donor.store.idle(usable)
            if isinstance(segment, _core.Segment) and segment.large == self.large
            if self.rounded <= segment.size <= min(most, self.pool.budget.room)
        ]
        for segment in sorted(offers, key=lambda segment: (segment.size, segment.serial)):
            if segment.move_to(self.arena, usable):
                self.pool.raise_watermark()
                return self.take()
        return None

    def plan(self, usable: BlockFilter | None = None) -> Plan:
        """Plan how to grow. A graph keeps its memory for life, so a capture's new segment goes to
        the unowned cache, and the graph takes only what it asked for."""
        pool, usable = self.pool, usable or self.usable()
        lend = self.capture and pool.store.is_native and pool.store.release_waits
        movable = self._movable(self.usable())._replace(also=None, freed_by=self.spare_until)
        need = Need(
            self.rounded,
            self.large,
            pool.core.unowned(False) if lend else self.arena,
            pool.capacity,
            pool.has_limit,
            usable,
            NOTHING if pool.options.fail_on_cache_limit_hit else movable,
            self.allowance,
            not self.is_urgent and pool.options.release_before_grow and can_release_unasked(pool),
            bool(self.place.capture),
            self.is_urgent,
        )
        return pool.store.grow(need)

    def grow(
        self, plan: Plan | None = None, *, surplus: int = 0, last_resort: bool = False
    ) -> _core.Block | None:
        """Get new memory within the limits, and take a block. Return None if there is no room."""
        self.missed = True
        while True:
            usable = self.usable(last_resort)
            plan = plan or self.plan(usable)
            for size in dict.fromkeys((plan.preferred, plan.least)):
                has_room, fit = self._add(plan, size)
                if has_room:
                    break
            else:
                return None
            self.pool.raise_watermark(surplus)
            if block := (fit and self.take_at(fit, usable)) or self.take():
                return block
            plan = None

    def _add(self, plan: Plan, size: int) -> tuple[bool, Fit | None]:
        """Carry out the plan. Return whether there was room, and the plan's result."""
        if size > max(self.pool.room(), 0):
            return False, None
        with (self.hook if size else no_hook)(self.place.device, size) as addresses:
            try:
                fit = plan.carry_out(size)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                return False, None
            addresses.append(fit.new_address if fit else 0)
        nvtx.mark("grow", size if fit or self.purpose else 0, self.place.device)
        return True, fit

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count a wait in the stats. It needs no lock."""
        core, started = self.pool.core, time.monotonic_ns()
        core.count(_core.COUNT_WAITS, not self.waited)
        self.waited = True
        try:
            yield
        finally:
            core.count(_core.COUNT_WAIT_NANOSECONDS, time.monotonic_ns() - started)


class BulkRequest(Request):
    """Memory that a pool must have whole and at once: its reserve, or its pages after a pause. It
    grows and recovers as any request does, but no cache can serve it and it takes no block."""

    is_urgent = True

    def __init__(
        self,
        allocator: Allocator,
        state: PoolState,
        pool: DevicePool,
        purpose: str,
        plan: Callable[[], Plan],
        is_met: Callable[[], object],
    ) -> None:
        with pool.device.locked():
            pool.device.process_events()
            place = Place(pool.device.index, NO_STREAM)
            super().__init__(allocator, state, plan().least, place, no_hook)
        self.pool, self.purpose, self._plan, self._is_met = pool, purpose, plan, is_met

    @property
    def arena(self) -> _core.Arena:
        return self.pool.core.unowned(False)

    def plan(self, usable: BlockFilter | None = None) -> Plan:
        return self._plan()

    def take(self, usable: BlockFilter = NOTHING, **_: object) -> _core.Block | None:
        """Return a stand-in for a block once the need is met. Recovery only tests it for truth."""
        return cast("_core.Block", self) if self._is_met() else None

    def adopt(self, usable: BlockFilter, donors: list[DevicePool], most: int) -> None:
        return None
