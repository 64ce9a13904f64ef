"""The largest request that recovery could serve, worked out without releasing anything."""

import gc
import itertools
from bisect import bisect_right
from collections.abc import Set

from .. import _core
from .._cuda import driver, managed
from .._device import captures
from .._device.device import get_device
from .._device.filters import ALL_CACHED
from .._history import recording
from .._pools import registry
from .._pools.device_pool import DevicePool
from .._pools.pool import Allocator, PoolState
from .._sizes import MiB
from .._stores.extents import extents_in, find_fit, outside, total
from .reclaim import reap_everywhere

# The driver does not give out quite all that it reports as free.
_MARGIN = 16 * MiB
_MOST_TRIED = 64  # In steps of 8 MiB, this many sizes span two of the largest pages.
_CACHE = _core.ARENA_STREAM, _core.ARENA_UNOWNED


def largest_request(allocator: Allocator, state: PoolState, index: int) -> int:
    state.require_running()
    device = get_device(index)
    with driver.relaxed(index):
        gc.collect()
        caches = [] if captures.open_now() else registry.client_caches
        droppable = {address for cache in caches for address in cache.addresses()}
    reap_everywhere()
    with device.locked():
        device.process_events()
        own, old_pools = allocator.device_pool(state, device), allocator.old_pools
        allocator.count_old_pools(index)
        pools = [pool for pool in registry.pools_on(index) if not pool.is_overflow]
        runs = {pool: _free_runs(pool, droppable) for pool in pools if not pool.core.paused}
        gains = {pool: _releasable(pool, found, pool is own) for pool, found in runs.items()}
        old_cache = old_pools.cached_bytes(index) if old_pools else 0
        if own.options.fail_on_cache_limit_hit:
            gains, old_cache = {}, 0
        on_device = sum(gain for pool, gain in gains.items() if not pool.options.managed)
        free = driver.free_bytes() + on_device + old_cache - _MARGIN
        free += managed.host_bytes() - own.core.in_use if own.options.managed else 0
        ours = old_cache + sum(gain for pool, gain in gains.items() if pool.overall is own.overall)
        allowed = min(own.budget.room + gains.get(own, 0), own.overall.room + ours)
        grown = min(free - free % _core.HEAP_PAGE, allowed - allowed % own.store.granule)
        if not (own.store.release_waits or own.core.pending or droppable) and gains:
            grown = _with_partly_used_pages(own, max(0, grown))
    return max(0, grown, *map(len, runs[own] if own.options.share_streams else ()))


def _with_partly_used_pages(pool: DevicePool, whole_pages: int) -> int:
    """Return the largest request that `whole_pages` bytes can serve, given that it may also use the
    free ends of pages that live arrays keep."""
    anywhere, idle = ALL_CACHED._replace(unmapped=True), extents_in(pool.core, ALL_CACHED)

    def fits(size: int) -> bool:
        if not (fit := find_fit(pool.core, size, True, anywhere)):
            return False
        under = range(start := fit.segment.address + fit.offset, start + size)
        in_place = total(idle) - total(outside(under, idle))
        return sum(size for _, size in fit.gaps) + in_place <= whole_pages

    sizes = range(
        whole_pages + _core.HEAP_PAGE, whole_pages + pool.core.cached, 4 * _core.HEAP_PAGE
    )
    return max(
        filter(fits, sizes[:_MOST_TRIED] if pool.options.share_streams else ()), default=whole_pages
    )


def _free_runs(pool: DevicePool, droppable: Set[int]) -> list[range]:
    """The stretches that would be cache once the device had finished its work, in order."""
    found = recording.dump([pool.core])
    starts = {serial: address for _, serial, address, *_ in found.segments}

    def segment_if_free(block: recording.Block) -> int | None:
        is_dropped = block.state == _core.BLOCK_ALLOCATED and (
            starts[block.segment] + block.offset in droppable
        )
        is_unused = block.state not in (_core.BLOCK_ALLOCATED, _core.BLOCK_HELD)
        return block.segment if block.kind in _CACHE and (is_unused or is_dropped) else None

    runs = []
    for segment, group in itertools.groupby(found.blocks, segment_if_free):
        if segment is not None:
            blocks = list(group)
            start = starts[segment] + blocks[0].offset
            runs.append(range(start, start + sum(block.size for block in blocks)))
    return sorted(runs, key=lambda run: run.start)


def _releasable(pool: DevicePool, runs: list[range], is_own: bool) -> int:
    """Return the bytes of the extents that lie wholly within the runs. A reserve is never released,
    so it counts only for its own expandable pool, which can move its pages."""
    starts = [run.start for run in runs]
    free = [
        extent
        for extent in extents_in(pool.core)
        if (index := bisect_right(starts, extent.address))
        and extent.address + extent.size <= runs[index - 1].stop
    ]
    if not pool.core.reserve or (is_own and not pool.store.release_waits):
        return total(free)
    in_reserve = set(extents_in(pool.core, ALL_CACHED)) - set(pool.store.idle(ALL_CACHED))
    moved = {extent.handle for extent in in_reserve}
    return total(each for each in outside(pool.reserve_addresses, free) if each.handle not in moved)
