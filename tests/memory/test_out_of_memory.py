import gc
import pickle

import cupy
import pytest

import allocator
from tests.support import (
    GiB,
    MiB,
    empty,
    in_thread,
    new_stream,
    stamp_of,
    stamped,
    stats,
    synchronize,
)


def failure(size, kind=None):
    with pytest.raises(kind or allocator.OutOfMemoryError) as caught:
        empty(size)
    return caught.value.with_traceback(None)


def fragments(count, size=32 * MiB):
    """Live arrays with a free piece before each, all in one segment."""
    empty(2 * count * size)
    return [stamped(size, 1) for _ in range(2 * count)][1::2]


def test_the_other_size_class_is_a_source():
    allocator.install(limit=20 * MiB, release_before_grow=False)
    empty(20 * MiB)
    kept = stamped(2 * MiB, 1)
    assert (stamp_of(stamped(100, 2)), stamp_of(kept), stats().segments) == (2, 1, 1)


def test_another_allocators_cache_is_a_source(sim):
    sim.resize(sim.used_bytes + GiB)
    other = allocator.CachingPool()
    other.malloc(768 * MiB)
    allocator.install()
    assert (stamp_of(stamped(768 * MiB, 1)), other.total_bytes()) == (1, 0)


def test_a_simulated_device_that_has_grown_is_noticed(sim):
    sim.resize(sim.used_bytes + GiB)
    allocator.install().malloc(1)
    sim.resize("8GiB")
    assert stamp_of(stamped(5 * GiB, 1)) == 1


def test_the_collector_is_a_source(install_on, expandable):
    install_on(GiB, expandable=expandable)
    gc.disable()
    try:
        cycle = [empty(768 * MiB)]
        cycle.append(cycle)
        del cycle
        assert stamp_of(stamped(900 * MiB, 1)) == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [600 * MiB, 2 * GiB])
def test_a_failure_leaves_the_allocator_as_it_was(install_on, expandable, size):
    install_on(GiB, expandable=expandable, release_before_grow=False)
    kept = stamped(512 * MiB, 1)
    empty(64 * MiB)
    before = allocator.layout_key()
    failure(size)
    assert (allocator.layout_key(), stats().ooms, stamp_of(kept)) == (before, 1, 1)
    assert stamp_of(stamped(400 * MiB, 2)) == 2


def test_the_error_gives_every_reason():
    allocator.install(limit=GiB, release_before_grow=False, share_streams=False)
    kept = fragments(4)
    with allocator.mempool("weights\x1b[31m"):
        kept.append(empty(512 * MiB))
    with allocator.capture() as graph:
        empty(192 * MiB)
    error = failure(100 * MiB)
    del graph

    assert list(error.reasons) == [
        "limit",
        "fragmentation",
        "pool 'weights\\x1b[31m'",
        "graphs",
        "other streams",
        "pending frees",
        "idle segments",
        "capture",
        "garbage collector",
        "on_oom callbacks",
        "device",
    ]
    text = str(error)
    assert text.startswith("Out of memory allocating 104,857,600 bytes")
    assert "\x1b" not in text
    for words in (
        "960.00 MiB reserved of the overall 1.00 GiB",
        "128.00 MiB is free in 4 pieces beside live arrays; the largest free piece is 32.00 MiB",
        "  - not the cause: other streams, pending frees, idle segments, capture, garbage "
        "collector, on_oom callbacks, device\nWhat would help",
        "192.00 MiB is held for graphs",
        "Raise the limit by at least 36.00 MiB",
        "expandable=True",
        "get_plan_cache()",
    ):
        assert words in text
    assert ": off" not in text
    assert error.reasons["other streams"].startswith("off (share_streams=False)")
    error = pickle.loads(pickle.dumps(error))
    assert (error.requested_bytes, error.limit, error.pool) == (100 * MiB, GiB, "default")
    assert (error.fragmented_bytes, error.largest_free_bytes) == (128 * MiB, 32 * MiB)
    assert (error.graph_bytes, error.pool_bytes["default"]) == (192 * MiB, 448 * MiB)


@pytest.mark.sim
def test_another_librarys_cache_is_named_and_a_callback_can_empty_it(install_on):
    install_on(16 * GiB)
    theirs = cupy.cuda.MemoryPool()
    empty(10 * GiB)
    allocator.empty_cache()
    theirs.malloc(10 * GiB)
    error = failure(10 * GiB)
    assert "processes hold 10." in error.reasons["device"]
    assert "on_oom" in error.advice[0]
    allocator.on_oom(theirs.free_all_blocks)
    assert stamp_of(stamped(10 * GiB, 1)) == 1


@pytest.mark.sim
def test_a_library_can_take_memory_for_itself_under_max_cache(install_on):
    install_on(GiB, max_cache="25%")
    assert stamp_of(stamped(GiB - 2 * MiB, 1)) == 1
    assert cupy.cuda.Memory(700 * MiB).ptr


def test_a_callback_spills_for_as_long_as_it_helps_with_no_lock_held(expandable):
    allocator.install(limit=GiB, expandable=expandable)
    spillable, calls = [stamped(256 * MiB, value) for value in range(3)], []

    def spill():
        calls.append(in_thread(lambda: allocator.empty_cache() or len(spillable)))
        del spillable[:1]

    handle = allocator.on_oom(spill)
    kept = stamped(768 * MiB, 9)
    assert (calls, stamp_of(spillable[0]), stamp_of(kept)) == ([3, 2], 2, 9)
    failure(512 * MiB)
    assert calls == [3, 2, 1, 0]
    handle.remove()
    handle.remove()
    failure(512 * MiB)
    assert len(calls) == 4


def test_a_callback_that_raises_is_reported_and_the_next_still_runs():
    allocator.install(limit=64 * MiB)
    spillable = [empty(64 * MiB)]
    allocator.on_oom(lambda: 1 / 0)
    error = failure(64 * MiB)
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert "ZeroDivisionError" in error.reasons["on_oom callbacks"]
    allocator.on_oom(spillable.clear)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        empty(64 * MiB)


def test_a_callback_that_allocates_cannot_loop():
    allocator.install(limit=64 * MiB)
    kept, nested = [empty(32 * MiB)], []

    def churn():
        kept[:] = [None]
        kept[:] = [empty(32 * MiB)]
        nested.append(failure(64 * MiB).reasons["on_oom callbacks"])

    allocator.on_oom(churn)
    failure(64 * MiB)
    assert nested == ["skipped, since this request comes from one"]


def test_a_callback_must_be_callable(pool):
    with pytest.raises(TypeError, match="callback must be callable"):
        allocator.on_oom(None)


def test_the_cache_limit_guard_raises_and_releases_nothing(install_on, expandable):
    install_on(GiB, fail_on_cache_limit_hit=True, expandable=expandable)
    arrays = [empty(512 * MiB), empty(128 * MiB)]
    del arrays[0]
    error = failure(768 * MiB, allocator.CacheLimitError)
    assert not isinstance(error, cupy.cuda.memory.OutOfMemoryError)
    assert pickle.loads(pickle.dumps(error)).cached_bytes == stats().cached_bytes >= 512 * MiB
    assert stats().device_frees == 0
    failure(GiB)  # It would not fit anyway.
    allocator.empty_cache()
    assert stamp_of(stamped(768 * MiB, 1)) == 1


def test_the_guards_can_be_one_pools(pool):
    with allocator.mempool("a", limit=64 * MiB, fail_on_cache_limit_hit=True):
        empty(40 * MiB)
        assert failure(50 * MiB, allocator.CacheLimitError).pool == "a"
    with allocator.mempool("b", max_fragments=3):
        kept = fragments(4)
        failure(64 * MiB, allocator.FragmentationError)
    kept += fragments(4)
    assert empty(64 * MiB).data.ptr


def test_the_fragment_guard_fires_only_when_the_pool_must_grow():
    allocator.install(max_fragments=3)
    kept = fragments(4)
    empty(32 * MiB)
    with new_stream():
        synchronize()
        error = failure(33 * MiB, allocator.FragmentationError)
    error = pickle.loads(pickle.dumps(error))
    assert (error.fragments, error.max_fragments, error.fragmented_bytes) == (4, 3, 128 * MiB)
    assert not isinstance(error, cupy.cuda.memory.OutOfMemoryError)
    del kept[1]
    assert empty(200 * MiB).data.ptr
