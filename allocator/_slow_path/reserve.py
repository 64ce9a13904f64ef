"""`reserve`: memory that a pool takes at once and keeps, as one stretch that no stream owns yet.

The heap never counts it as idle, so no rule for releasing or lending has to know of it.
"""

from functools import partial

from .. import _core
from .._device.device import get_device
from .._device.filters import BlockFilter
from .._pools.device_pool import DevicePool
from .._pools.pool import Allocator, PoolState
from .._sizes import MiB, round_up
from .._stores.extents import Fit, find_fit
from .._stores.protocol import Need, Plan
from .no_room import meet
from .request import BulkRequest, Request

# A stream gets room for this many small arrays at a time, so that most are hits.
_SMALL_BATCH = 32


def take(allocator: Allocator, state: PoolState, index: int) -> None:
    """Take the pool's reserve once. The default pool's goes first, so that it is sure of room."""
    device = get_device(index)
    for each in dict.fromkeys((allocator.default, state)):
        if not each.options.reserve or allocator.budget(index, each).core.reserve:
            continue
        if not device.lock.depth:  # A hook or a finalizer may have interrupted this very step.
            with device.locked():
                pool = allocator.device_pool(each, device)
            plan, is_met = partial(_plan, pool), partial(_is_settled, each, pool)
            meet(BulkRequest(allocator, each, pool, "the pool's whole reserve", plan, is_met))


def give_up(pool: DevicePool) -> None:
    """Turn the pool's reserve into ordinary cache. It needs no lock."""
    if pool.core.reserve:
        pool.core.set_reserve(0, 0)


def serve(request: Request) -> _core.Block | None:
    """Serve the request from any cache that fits, however poorly, to avoid calling the driver."""
    usable, core = request.usable(), request.pool.core
    # Other streams' caches come last, since they will want them again.
    for admitted in usable._replace(lends=False), usable:
        for large in dict.fromkeys((request.large, True)):
            while fit := find_fit(core, request.rounded, large, admitted):
                moved = not request.large and _set_aside_for_small(request, fit, admitted)
                if block := request.take() if moved else request.take_at(fit, admitted):
                    return block
    return request.take(large=True)


def _set_aside_for_small(request: Request, fit: Fit, admitted: BlockFilter) -> bool:
    """Give the arena room at the reserve's far end, so that a long-lived small array does not cut
    the reserve in two. Return whether that worked."""
    pool, size = request.pool, min(request.rounded * (1 if request.capture else _SMALL_BATCH), MiB)
    segment, mark = pool.small_arrays_from or (None, 0)
    if segment is not fit.segment or fit.offset >= mark:
        return False
    for start in mark, mark - size:  # The last batch may be free again.
        if start >= 0 and fit.segment.assign(start, size, request.arena, admitted):
            pool.small_arrays_from = fit.segment, start
            return True
    return False


def _is_settled(state: PoolState, pool: DevicePool) -> bool:
    return bool(pool.core.reserve) or pool.closed or state.is_halted


def _plan(pool: DevicePool) -> Plan:
    unit = pool.store.granule
    wanted = pool.budget.in_bytes(pool.options.reserve)
    size = round_up(max(wanted, 1), unit)
    if unit <= wanted <= pool.capacity < size:  # Rounding must not take it past an equal limit.
        size -= unit
    return Plan(size, size, partial(_add, pool))


def _add(pool: DevicePool, size: int) -> None:
    arena = _core.Arena(pool.core, _core.ARENA_UNOWNED)
    plan = pool.store.grow(Need(size, True, arena, pool.capacity, pool.has_limit, is_reserve=True))
    if not (fit := plan.carry_out(size)):
        return
    pool.small_arrays_from = fit.segment, fit.offset + size
    pool.reserve_addresses = range(start := fit.segment.address + fit.offset, start + size)
    pool.core.set_reserve(start, size)
    _core.log_note({"name": "reserve", "addr": start, "size": size})
    if pool.closed:  # Another thread has closed it meanwhile.
        give_up(pool)
    if not pool.store.is_native:  # The backing's own work on the memory may still be queued.
        pool.device.fence()
