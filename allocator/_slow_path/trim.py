"""Giving memory back unasked: cache over `max_cache`, that of closed pools, and what a pool took
while the device was too busy for a release. It runs after frees and misses, so nothing waits."""

from functools import partial

from .. import _core
from .._device import deferred
from .._device.device import Device, devices
from .._device.filters import ALL_CACHED, FENCEABLE, PASSED
from .._policy.release import frees_until_next_look
from .._pools import registry
from .._pools.budget import UNLIMITED, Budget
from .._pools.device_pool import DevicePool
from .._pools.pool import Allocator
from .._stores.extents import Extent, extents_in, total
from .reclaim import HowHard, can_release_unasked, reclaim


def trim(device: Device, *, just_found_busy: bool = False) -> None:
    """Give back what is due, now or else at a later free. Safe to call from a destructor."""
    for allocator in registry.allocators():
        if budget := allocator.budgets.get(device.index):
            pools = _overdue(allocator, budget, device.index)
            budget.core.look_again_in = bool(pools)
            if pools and not (just_found_busy and all(p.store.release_waits for p in pools)):
                device.if_free(partial(_look, device, budget, pools, just_found_busy))


def tidy(pool: DevicePool) -> bool:
    """Free the pool's empty address ranges, and return False if some must wait. A paused pool first
    forgets the extents of arrays that were freed during the pause."""
    for extent in extents_in(pool.core, ALL_CACHED) if pool.core.paused else []:
        if not pool.frozen and pool.store.release(extent, ALL_CACHED):
            pool.backup.pop(extent.address, None)
    return pool.store.tidy(thoroughly=True)


def dispose_of_spent(device: Device) -> None:
    """Forget closed pools that have no memory left. Needs the lock."""
    for allocator in [] if device.reentered else registry.allocators():
        pools = allocator.device_pools.get(device.index, {})
        for state, pool in list(pools.items()):
            if (
                _is_spent(pool)
                and tidy(pool)
                and not (pool.core.reserved or pool.core.paused_bytes)
            ):
                pool.routes.set_open(pool.core, False, True)
                del pools[state]
                allocator.watched(device.index).pop(pool, None)
                registry.forget_if_spent(allocator)


def _is_spent(pool: DevicePool) -> bool:
    return pool.closed and not pool.core.reserved


def _is_over(budget: Budget) -> bool:
    return budget.core.idle + budget.core.pending > budget.max_cache


def _surplus(pool: DevicePool) -> int:
    return max(0, pool.core.reserved - pool.watermark)


def _overdue(allocator: Allocator, overall: Budget, device: int) -> list[DevicePool]:
    if overall.closed or (overall.max_cache != UNLIMITED and _is_over(overall)):
        return allocator.pools_on(device)
    if not (watched := list(allocator.watched(device))):
        return []
    return [pool for pool in watched if _is_over(pool.budget) or _surplus(pool) or _is_spent(pool)]


def _look(device: Device, overall: Budget, pools: list[DevicePool], has_fenced: bool) -> None:
    may_look = not (device.reentered or device.capture_is_open()) if has_fenced else device.fence()
    done = may_look and all([_trim(pool, pools) for pool in pools])  # noqa: C419
    device.failed_looks = 0 if done else device.failed_looks + 1
    overall.core.look_again_in = 0 if done else frees_until_next_look(device.failed_looks)
    if any(map(_is_spent, pools)) and not device.found & _core.FOUND_CAPTURE:
        dispose_of_spent(device)


def _trim(pool: DevicePool, siblings: list[DevicePool]) -> bool:
    """Give back what is due. Return False if more could go back once the device is idle."""
    how_hard = HowHard.UNASKED if pool.closed else HowHard.TRIMMING
    if not can_release_unasked(pool, how_hard):
        return False
    for budget, members in (
        (pool.budget, [pool]),
        (pool.overall, [p for p in siblings if p.overall is pool.overall]),
    ):
        budget.core.max_idle = budget.max_cache
        if _is_over(budget):
            _trim_to_max_cache(pool, budget, members, how_hard)
    stale = PASSED._replace(freed_by=pool.core.changed_at)
    if reclaim(pool, _surplus(pool), HowHard.UNASKED, stale) > pool.core.peak_demand:
        pool.core.forget_sizes()  # A repeat would no longer find what it had, and would just grow.
    is_tidy = pool.store.tidy()
    if not (pool.device.found or pool.store.idle(FENCEABLE, 1) != pool.store.idle(PASSED, 1)):
        pool.raise_watermark()  # What is left is in use.
    over = any(each.core.idle > each.core.max_idle for each in (pool.budget, pool.overall))
    return not (over or _surplus(pool) or (_is_spent(pool) and not is_tidy))


def _trim_to_max_cache(
    pool: DevicePool, budget: Budget, members: list[DevicePool], how_hard: HowHard
) -> None:
    """Release cache beyond `max_cache`: extents larger than the cap first, then the oldest.

    Cache that a graph or an unseen stream keeps from going back does not count. An exported array's
    memory goes back only if the release waits for every stream.
    """

    def oldest_first(extents: list[Extent]) -> list[Extent]:
        return sorted(extents, key=lambda e: (e.size <= budget.max_cache, e.freed_at, -e.size))

    exported = pool.store.release_waits and how_hard == HowHard.TRIMMING
    now, later = PASSED._replace(exported=exported), FENCEABLE._replace(exported=exported)
    counted = sum(total(each.store.idle(later)) for each in members)
    uncounted = max(0, budget.core.idle - counted)  # A finalizer may have taken some.
    budget.core.max_idle = min(budget.max_cache + uncounted, UNLIMITED)
    reclaim(pool, counted - budget.max_cache, how_hard, now, oldest_first)


def _process_events(index: int) -> None:
    """Do the work that destructors have queued on one device, or with -1 on all."""
    deferred.process_frees()
    for device in list(devices.values()):
        if index in (-1, device.index):
            if device.discarded or device.dropped:
                device.if_free(device.process_events)
            trim(device)


_core.set_event_handler(_process_events)
