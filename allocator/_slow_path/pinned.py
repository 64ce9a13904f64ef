"""A miss in the pool of pinned host memory.

The host writes that memory outside any stream's order, so it has one arena, and a freed block joins
it only once the streams of its life have passed.
"""

import gc
from functools import partial

from .. import _core
from .._cuda import driver
from .._cuda.streams import HOST, NO_STREAM, Place
from .._device import captures, deferred, waiting
from .._device.device import is_dormant
from .._device.filters import ALL_CACHED, NOTHING
from .._history import nvtx
from .._pools import registry
from .._pools.device_pool import PinnedPool
from .._sizes import format_bytes, round_up
from .._stores.extents import EVERYTHING, Fit
from .._stores.protocol import Need, Plan, is_out_of_memory
from .reclaim import HowHard, can_release_unasked, reclaim

# How many times to wait. Other threads may take what a wait frees, or cut it short with a capture.
_WAITS = 64


class PinnedExhausted(MemoryError):
    pass


def serve(pool: PinnedPool, size: int, is_staged: bool, is_apart: bool) -> _core.Block:
    """Serve a request or raise. It waits only if it would otherwise fail, and never for a staged
    upload, which has a fallback.

    With `is_apart`, it gets a new segment if there is room, rather than part of a larger one.
    """
    deferred.process_frees()
    if size <= (pool.limit or _core.HEAP_SIZE_MAX):
        with pool.lock, driver.relaxed():
            for device in pool.devices:
                device.if_free(device.process_events)
                if device.if_free(device.fence) is None:
                    device.found |= _core.FOUND_BUSY
            if is_apart and (block := _add_apart(pool, size)):
                return block
            # A staged block is soon back, so it may pin a segment of any size.
            if block := _take(pool, size, not is_staged) or _grow(pool, size, HowHard.UNASKED):
                return block
        if not is_staged and (
            block := waiting.ahead_of_captures(pool.devices, partial(_recover, pool, size))
        ):
            return block
    pool.core.count(_core.COUNT_OOMS)
    nvtx.mark("out of memory", size, None)
    over = round_up(size, _core.HEAP_UNIT) > pool.room() and pool.limit
    cause = f"pinned_limit is {format_bytes(pool.limit)}" if over else "the host has no more to pin"
    held, in_use = pool.core.reserved, pool.core.in_use
    raise PinnedExhausted(
        f"{format_bytes(size)} of pinned memory could not be allocated: {cause}, and the pool "
        f"holds {format_bytes(held)}, of which {format_bytes(in_use)} is in use"
    )


def empty(pool: PinnedPool) -> None:
    """Give back all that is idle, waiting as long as that takes, unless a capture is open."""
    if is_dormant():
        return
    deferred.process_frees()
    if _finish_work(pool):
        with pool.lock, driver.relaxed():
            pool.discarded.clear()
            reclaim(pool, EVERYTHING, HowHard.ASKED, ALL_CACHED)
            pool.core.start_over()
    if pool.closed and not pool.core.reserved and pool in registry.pinned_pools:
        registry.pinned_pools.remove(pool)


def _arena(pool: PinnedPool) -> _core.Arena:
    pool.routes.set_open(pool.core, True)
    return pool.routes.arena(pool.core, Place(HOST, NO_STREAM))


def _take(
    pool: PinnedPool, size: int, limit_waste: bool, missed: bool = False
) -> _core.Block | None:
    return _arena(pool).take(size, size > _core.HEAP_SMALL_MAX, limit_waste, 0, NOTHING, missed)


def _add(plan: Plan, size: int) -> Fit | None:
    try:
        if fit := plan.carry_out(size):
            nvtx.mark("grow", size, None)
        return fit
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def _add_apart(pool: PinnedPool, size: int) -> _core.Block | None:
    least, arena = round_up(size, _core.HEAP_UNIT), _arena(pool)
    plan = pool.store.grow(Need(least, True, arena, EVERYTHING, True, can_release=False))
    fit = _add(plan, plan.preferred)
    return arena.take_at(fit.segment, fit.offset, size, ALL_CACHED, True) if fit else None


def _grow(pool: PinnedPool, size: int, how_hard: HowHard) -> _core.Block | None:
    least, arena = round_up(size, _core.HEAP_UNIT), _arena(pool)
    large, can_release = least > _core.HEAP_SMALL_MAX, can_release_unasked(pool)
    if not can_release and (block := _take(pool, size, False)):
        return block
    if pool not in registry.pinned_pools:  # The program may use it after it has been closed.
        registry.pinned_pools.append(pool)
    plan = pool.store.grow(Need(least, large, arena, EVERYTHING, True, can_release=can_release))
    reclaim(
        pool,
        least * large,
        HowHard.UNASKED,
        ALL_CACHED,
        lambda idle: [e for e in idle if e.size < least],
    )
    while True:
        held = pool.core.reserved
        added = any(_add(plan, each) for each in dict.fromkeys((plan.preferred, plan.least)))
        # With no room, any free block will do. Another thread's hit may take the new one.
        if block := _take(pool, size, False, added) or arena.take(
            size, not large, False, 0, NOTHING, added
        ):
            return block
        if not added:
            reclaim(pool, least, how_hard, ALL_CACHED)
            if pool.core.reserved >= held:  # A finalizer may have released it too.
                return None


def _recover(pool: PinnedPool, size: int) -> _core.Block | None:
    core, collected = pool.core, False
    for _ in range(_WAITS):
        if not all(waiting.outlast_captures(each, waiting.DURING_CAPTURE) for each in pool.devices):
            break
        if finished := _finish_work(pool):
            core.count(_core.COUNT_RETRIES)
        with pool.lock, driver.relaxed():
            how_hard = HowHard.ASKED if finished else HowHard.UNASKED
            if block := _take(pool, size, False) or _grow(pool, size, how_hard):
                return block
        if core.pending and core.allocated + size <= (pool.limit or core.reserved):
            continue
        if collected or not core.in_use:
            break
        gc.collect()
        collected = True
    return None


def _finish_work(pool: PinnedPool) -> bool:
    """Wait for the devices. Return False if a capture forbids that, or there is nothing to free."""
    if not (pool.devices and (pool.core.reserved or pool.client_has_cache or pool.discarded)):
        return False
    for device in pool.devices:
        with device.locked():
            device.process_events()
            if device.reentered or device.capture_is_open():
                return False
    lost = pool.core.lost_blocks
    if not all([waiting.synchronize(device) for device in pool.devices]):  # noqa: C419
        return False
    if 0 < lost == pool.core.lost_blocks and not captures.any_graph_lives():
        pool.core.salvage(_arena(pool))
    pool.client_has_cache = False
    with driver.relaxed():
        pool.drop_finished()
    for device in pool.devices:  # What the client has just dropped waits for a fence.
        with device.locked():
            device.fence()
    return True
