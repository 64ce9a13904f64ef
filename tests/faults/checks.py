"""What must hold whatever has gone wrong."""

import itertools

import allocator
from tests.internals import device_pools, locks, pinned_pools
from tests.support import stamp_of, synchronize


def assert_sound():
    for pool in *device_pools(), *pinned_pools:
        pool.core.check()
    assert not any(lock.depth for lock in locks()), "a lock is still held"
    stats = allocator.memory_stats()
    parts = stats.allocated_bytes, stats.cached_bytes, stats.pending_bytes, stats.graph_bytes
    assert stats.reserved_bytes == sum(parts), stats


def assert_intact(live):
    """`live` maps each stamp to its array."""
    synchronize()
    found = {value: stamp_of(array) for value, array in live.items()}
    assert list(found) == list(found.values()), f"stamps were overwritten: {found}"
    spans = sorted((array.data.ptr, array.data.ptr + array.nbytes) for array in live.values())
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans)), "overlap"
