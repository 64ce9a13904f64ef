"""Opening and closing allocators and pools. Arrays may outlive either."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from .. import _core
from .._cuda import managed
from .._cuda.streams import Place
from .._device import unmet
from .._device.device import devices, devices_in_use, is_dormant
from .._history import nvtx
from .._options import Options
from .._pools import registry
from .._pools.pool import DEFAULT_POOL, Allocator, PoolState
from .._sizes import format_bytes
from .._stores.backings import RawAllocator
from . import emptying, miss, reserve, trim
from .request import GrowthHook, no_hook


def open_allocator(raw: RawAllocator | None, options: Options) -> Allocator:
    _require_possible(options, raw)
    nvtx.load()
    allocator = Allocator(raw, options)
    allocator.default.routes.serve = partial(_serve, allocator, allocator.default)
    for device in list(devices.values()):
        device.forget_stalls()
    for device in [] if registry.allocators() else devices_in_use()[:1]:
        with device.locked():
            unmet.start_counting()
    _reopen(allocator)
    return allocator


def open_pool(allocator: Allocator, name: str, given: Mapping[str, Any]) -> PoolState:
    """Return the pool of that name, creating it if need be."""
    with registry.lock:
        pool = allocator.default if name == DEFAULT_POOL else allocator.named.get(name)
        if pool:
            pool.options.require_same(given, f"the pool {name!r} already exists")
            return pool
        pool = PoolState(name, allocator.options.for_named_pool(given))
        _require_possible(pool.options, allocator.raw)
        pool.routes.serve = partial(_serve, allocator, pool)
        allocator.pool_names[pool.id], allocator.named[name] = name, pool
        return pool


def open_reserved_pool(
    allocator: Allocator, name: str, given: Mapping[str, Any], device: int
) -> PoolState:
    """Open the pool and take its reserve. If that fails, a newly created pool is closed again."""
    with registry.lock:
        is_new = name != DEFAULT_POOL and name not in allocator.named
        pool = open_pool(allocator, name, given)
    try:
        reserve.take(allocator, pool, device)
    except BaseException:
        if is_new:
            close_pool(allocator, pool)
        raise
    return pool


def _require_possible(options: Options, raw: RawAllocator | None) -> None:
    options.require_consistent()
    if options.managed and raw:
        raise ValueError("managed=True has its own memory, so it cannot use a custom allocator")
    if options.overflow > (host := managed.host_bytes() if options.overflow else 0):
        asked, present = map(format_bytes, (options.overflow, host))
        raise ValueError(f"overflow={asked} is more than the host's {present} of memory")
    if options.managed or options.overflow:
        managed.require_oversubscription("managed=True" if options.managed else "overflow")
    if options.expandable and raw:
        raise ValueError("expandable=True maps its own memory, so it cannot use a custom allocator")


def _serve(
    allocator: Allocator,
    pool: PoolState,
    size: int,
    place: tuple[int, int, int],
    hook: GrowthHook = no_hook,
) -> _core.Block | None:
    if allocator.closed:  # It was uninstalled, and is being used again.
        _reopen(allocator)
    try:
        if pool.options.reserve or allocator.options.reserve:
            reserve.take(allocator, pool, place[0])
        return (allocator.guarded_serve or miss.serve)(allocator, pool, size, Place(*place), hook)
    finally:
        if allocator.closed:  # It was closed meanwhile, and may have left the registry.
            registry.remember(allocator)
            abandon(allocator)


def _reopen(allocator: Allocator) -> None:
    allocator.closed = False
    try:
        registry.remember(allocator)
    except BaseException:
        abandon(allocator)
        raise
    for budget in *list(allocator.budgets.values()), *list(allocator.overflow_budgets.values()):
        budget.set_closed(False)


def close_pool(allocator: Allocator, pool: PoolState) -> None:
    with registry.lock:
        pool.closed = True
        if allocator.named.get(pool.name) is pool:
            del allocator.named[pool.name]
    for budget in list(pool.budgets.values()):
        budget.set_closed(True)
    _give_up_reserve(allocator, pool)
    _shut(allocator, pool)
    if pool.overflow:
        close_pool(allocator, pool.overflow)


def close(allocator: Allocator) -> None:
    """Give back what is idle now, and the rest as its arrays are freed."""
    for pool in list(allocator.named.values()):
        close_pool(allocator, pool)
    allocator.oom_callbacks.clear()
    _mark_closed(allocator)
    for pool in filter(None, (allocator.default, allocator.default.overflow)):
        _shut(allocator, pool)
    for index in list(allocator.device_pools):
        emptying.empty(devices[index], allocator.pools_on(index))
    registry.forget_if_spent(allocator)


def abandon(allocator: Allocator) -> None:
    """Close an allocator that is no longer in use. Destructors call it, so it never waits."""
    _mark_closed(allocator)
    for index in list(allocator.device_pools):
        _core.notify(index)
    registry.forget_if_spent(allocator)


def _mark_closed(allocator: Allocator) -> None:
    allocator.closed = True
    for budget in *list(allocator.budgets.values()), *list(allocator.overflow_budgets.values()):
        budget.set_closed(True)
    for state in allocator.default, *list(allocator.named.values()):
        _give_up_reserve(allocator, state)


def _give_up_reserve(allocator: Allocator, state: PoolState) -> None:
    for pool in allocator.parts_of(state):
        reserve.give_up(pool)


def _shut(allocator: Allocator, state: PoolState) -> None:
    """Make every later request miss, and give back what can go without a wait."""
    for pool in [] if is_dormant() else allocator.parts_of(state):
        with pool.device.lock:
            allocator.watched(pool.device.index)[pool] = None
            pool.routes.set_open(pool.core, False)
        pool.device.reap_graphs()
        trim.trim(pool.device)
