"""Statistics. Reading them never synchronises, never starts CUDA, and is safe during a capture."""

import dataclasses
from collections.abc import Mapping

from .. import _core
from .._pools.device import devices
from .._pools.heap import Heap
from .._pools.pool import Allocator, PoolState


@dataclasses.dataclass(frozen=True)
class MemoryStats:
    """One pool's figures on one device, or those of all pools together.

    Always, `reserved_bytes == allocated_bytes + cached_bytes + pending_bytes + graph_bytes`.
    """

    __module__ = "allocator"

    reserved_bytes: int = 0
    allocated_bytes: int = 0
    cached_bytes: int = 0
    pending_bytes: int = 0
    graph_bytes: int = 0
    requested_bytes: int = 0
    fragmented_bytes: int = 0
    largest_free_bytes: int = 0
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    allocations: int = 0
    segments: int = 0
    hits: int = 0
    misses: int = 0
    device_allocs: int = 0
    device_frees: int = 0
    retries: int = 0
    ooms: int = 0
    skipped_empty_cache: int = 0

    def as_dict(self) -> dict[str, int]:
        return dataclasses.asdict(self)


_FIELDS = [field.name for field in dataclasses.fields(MemoryStats)]


def up_to_date_heaps(allocator: Allocator, device: int) -> list[Heap]:
    """The allocator's heaps there, once the memory of graphs that are gone counts as cache."""
    if device not in devices:
        return []
    devices[device].reap_graphs()
    return allocator.heaps(devices[device])


def overall_figures(allocator: Allocator, device: int) -> dict[str, int]:
    accounts = tuple(heap.account for heap in up_to_date_heaps(allocator, device))
    return _core.measure(allocator.ledger(device).account, accounts)


def pool_figures(pool: PoolState, device: int) -> dict[str, int]:
    for heap in up_to_date_heaps(pool.allocator, device):
        if heap.pool is pool:
            return _core.measure(heap.account, (heap.account,))
    return {}


def overall_stats(allocator: Allocator, device: int) -> MemoryStats:
    return _stats(overall_figures(allocator, device), allocator.ledger(device).counts)


def pool_stats(pool: PoolState, device: int) -> MemoryStats:
    return _stats(pool_figures(pool, device), pool.ledger(device).counts)


def _stats(figures: Mapping[str, int], counts: Mapping[str, int]) -> MemoryStats:
    return MemoryStats(**{name: figures.get(name, counts.get(name, 0)) for name in _FIELDS})
