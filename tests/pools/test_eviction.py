"""`on_oom(callback, pool=...)`: called only where freeing in that pool could help."""

import cupy
import pytest

import allocator
from tests.support import MiB, empty, in_thread, needs_two_devices, stamp_of, stamped


@pytest.fixture
def cache(install_on, expandable):
    install_on(128 * MiB, expandable=expandable)
    with allocator.mempool("cache"):
        arrays = [stamped(24 * MiB, value) for value in range(4)]
    yield arrays
    arrays.clear()


@pytest.mark.parametrize("asker", ["default", "cache"])
def test_it_evicts_just_enough(cache, asker):
    allocator.on_oom(cache.pop, pool="cache")
    with allocator.mempool(asker):
        array = stamped(72 * MiB, 9)
    assert [stamp_of(each) for each in (*cache, array)] == [0, 1, 9]


@pytest.mark.parametrize(("pool", "left"), [("cache", 4), (None, 0)])
def test_another_pools_own_limit_is_no_reason_to_evict(cache, pool, left):
    allocator.on_oom(lambda: cache and cache.pop(), pool=pool)
    with allocator.mempool("small", limit=24 * MiB):
        held = stamped(16 * MiB, 9)
        with pytest.raises(allocator.OutOfMemoryError) as caught:
            empty(16 * MiB)
    assert (len(cache), stamp_of(held)) == (left, 9)
    assert ("would not help" in caught.value.reasons["on_oom callbacks"]) == bool(pool)


def test_a_pools_own_limit_is_a_reason_to_evict_from_it(cache):
    pool = allocator.mempool("cache")
    pool.set_limit(96 * MiB)
    allocator.on_oom(cache.pop, pool=pool)
    with pool:
        assert stamp_of(stamped(24 * MiB, 9)) == 9
    assert len(cache) == 3


def test_one_that_frees_in_the_askers_pool_can_open_the_way_for_another(cache):
    with allocator.mempool("small", limit=48 * MiB):
        own = [empty(24 * MiB)]
        allocator.on_oom(cache.pop, pool="cache")
        allocator.on_oom(own.pop, pool="small")
        assert stamp_of(stamped(48 * MiB, 9)) == 9
    assert (len(own), len(cache)) == (0, 3)


def test_it_is_not_called_once_its_pool_is_empty(cache):
    calls, held = [], empty(24 * MiB)
    allocator.on_oom(lambda: calls.append(cache.clear()), pool="cache")
    with pytest.raises(allocator.OutOfMemoryError):
        empty(120 * MiB)
    assert len(calls) == 1
    del held


@needs_two_devices
def test_it_is_not_called_for_another_device(cache):
    allocator.on_oom(cache.pop, pool="cache")
    with cupy.cuda.Device(1):
        cupy.get_default_memory_pool().set_limit(64 * MiB)
        held = empty(48 * MiB)
        with pytest.raises(allocator.OutOfMemoryError):
            empty(48 * MiB)
    assert len(cache) == 4
    del held


@pytest.mark.parametrize(("name", "error"), [("missing", ValueError), (3, TypeError)])
def test_a_bad_pool_is_refused(pool, name, error):
    with pytest.raises(error, match="pool"):
        allocator.on_oom(print, pool=name)


@pytest.mark.gpu
def test_kernels_compute_on_evicted_memory(cache):
    allocator.on_oom(cache.pop, pool="cache")
    assert int(cupy.ones(72 * MiB, "uint8").sum()) == 72 * MiB
    assert [stamp_of(array) for array in cache[:1]] == [0]


@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize("to_host", [False, True])
def test_eviction_goes_on_though_other_threads_take_the_room_first(any_pool, times, to_host):
    size, taken, on_host = 16 * MiB, [], []
    any_pool.set_limit(10 * size)
    chunks = [empty(size) for _ in range(10)]

    def spill():
        on_host.append(cupy.cuda.alloc_pinned_memory(size * to_host))
        chunks.pop()
        if len(taken) < times:
            taken.append(None)
            taken[-1] = in_thread(empty, size)

    allocator.on_oom(spill)
    assert (empty(size).nbytes, len(chunks)) == (size, 9 - times)
