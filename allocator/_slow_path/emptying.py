"""Giving back all that is idle, when the program asks."""

from .. import _core
from .._cuda import driver
from .._cuda.streams import Place, current_streams
from .._device import deferred, waiting
from .._device.device import Device, devices_in_use, is_dormant
from .._device.filters import ALL_CACHED, PASSED
from .._pools import contexts, registry
from .._pools.device_pool import DevicePool
from .._pools.pool import Allocator, OldPools
from .._stores.extents import EVERYTHING
from . import trim
from .reclaim import HowHard, finish_work_on, reap_everywhere, reclaim


def empty_cache(allocator: Allocator) -> None:
    if is_dormant():
        return
    in_use = devices_in_use()
    if contexts.of_caller():
        pool = contexts.pool_of_caller(allocator)
        for index in {driver.current_device(), *(device.index for device in in_use)}:
            allocator.budget(index, pool).core.count(_core.COUNT_SKIPPED_EMPTY_CACHE)
        return
    reap_everywhere()
    for device in in_use:
        own = allocator.pools_on(device.index)
        pools = [pool for pool in own if not (pool.closed or contexts.is_open(pool.routes))]
        pools += [pool for pool in registry.pools_on(device.index) if pool.closed]
        if not empty(device, pools, old_pools=allocator.old_pools):
            default = allocator.budget(device.index, allocator.default)
            default.core.count(_core.COUNT_SKIPPED_EMPTY_CACHE)


def empty(
    device: Device,
    pools: list[DevicePool],
    *,
    stream: int | None = None,
    old_pools: OldPools | None = None,
) -> bool:
    """Give back all the pools' idle memory, waiting for the device as long as that takes. Return
    False if a capture forbade it."""
    if is_dormant():
        return True
    if deferred.quarantine:
        deferred.quarantine.empty(device)
    wanted = ALL_CACHED
    if stream is not None:
        wanted = wanted._replace(reach=_core.REACH_STREAM, stream=Place(device.index, stream))
    with device.locked():
        device.process_events()
        if device.capture_is_open():
            return False
        must_wait = any(
            pool.core.pending
            or pool.core.paused_bytes
            or not pool.store.tidy()
            or pool.store.idle(wanted, 1)
            for pool in pools
        ) or bool(old_pools and old_pools.cached_bytes(device.index))
    if must_wait:
        finish_work_on(device, pools, waiting.BRIEFLY)

    with device.locked():
        if device.capture_is_open():
            return False
        for pool in pools:
            chosen = pool.store.idle(wanted)
            reclaim(pool, EVERYTHING, HowHard.ASKED, PASSED, lambda _: chosen)  # noqa: B023
            trim.tidy(pool)
            pool.start_over()
        if old_pools and must_wait:
            old_pools.empty(device.index)
            for allocator in registry.allocators():
                allocator.count_old_pools(device.index)
        trim.dispose_of_spent(device)
    return True


def empty_replaced_pools(allocator: Allocator, device: Device) -> None:
    """Empty CuPy's old pools if the device is idle, after waiting for the caller's own stream."""
    old, key = allocator.old_pools, current_streams().get(device.index, 0)
    for patience in allocator.options.max_wait, 0:
        with device.locked():
            if not (old and old.cached_bytes(device.index) and old.may_empty_unasked()):
                return
            if device.fence(key) and not device.found:
                old.empty(device.index)
                allocator.count_old_pools(device.index)
            if not (patience and waiting.may_wait_for_own(device)):
                return
        waiting.wait_for_own(device, key, patience)
