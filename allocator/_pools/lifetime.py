"""Opening and closing allocators and pools. Arrays may outlive either."""

from . import binding, release, watch
from .device import devices, is_dormant
from .heap import Heap
from .pool import Allocator, PoolState, lock

# Those that are open or still have memory. While there is one, CuPy's streams are watched.
_alive: set[Allocator] = set()


def reopen(allocator: Allocator) -> None:
    """For a new allocator, or one that was uninstalled and is being used again."""
    if allocator in _alive and not allocator.closed:
        return
    binding.bind()
    with lock():
        # In this order, since another allocator's finalizer may run at any point.
        allocator.closed = False
        _alive.add(allocator)
        try:
            watch.start()
        except BaseException:
            abandon(allocator)
            raise
    for ledger in list(allocator.ledgers.values()):
        if ledger.account.reserved:
            ledger.account.max_cache = ledger.max_cache


def closed_allocators() -> list[Allocator]:
    return [allocator for allocator in _alive.copy() if allocator.closed]


def close_pool(pool: PoolState) -> None:
    with lock():
        pool.closed = True
        if pool.allocator.named.get(pool.name) is pool:
            del pool.allocator.named[pool.name]
    for heap in list(pool.heaps.values()):
        heap.account.max_cache = 0
        _shut(heap)


def close(allocator: Allocator) -> None:
    """Give back what is idle now, and the rest as its arrays are freed."""
    for pool in list(allocator.named.values()):
        close_pool(pool)
    allocator.oom_callbacks.clear()
    _mark_closed(allocator)
    for heap in list(allocator.default.heaps.values()):
        _shut(heap)
    forget_if_empty(allocator)


def abandon(allocator: Allocator) -> None:
    """`close` for a destructor, which must not wait. Nothing can allocate from it any more."""
    _mark_closed(allocator)
    for heap in list(allocator.default.heaps.values()):
        release.keep_under_ceilings(heap.device)
    forget_if_empty(allocator)


def forget_if_empty(allocator: Allocator) -> None:
    with lock():
        spent = allocator.closed and not any(map(allocator.heaps, list(devices.values())))
        if spent and allocator in _alive:
            _alive.discard(allocator)
            if not _alive:
                watch.stop()


def _mark_closed(allocator: Allocator) -> None:
    allocator.closed = True
    for ledger in list(allocator.ledgers.values()):
        ledger.account.max_cache = 0


def _shut(heap: Heap) -> None:
    """Make every later request miss, and give back what is idle."""
    if not is_dormant():
        with heap.device.gate:
            heap.retire_lanes()
        release.release_idle(heap.device, [heap])
