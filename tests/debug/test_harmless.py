"""A program that is right without debug mode is right with it, and fits."""

import cupy
import pytest

import allocator
from tests.debug.tools import write
from tests.support import (
    MiB,
    copy,
    empty,
    external_stream,
    new_stream,
    stalled,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)


@pytest.mark.parametrize("own_is_busy", [False, True])
@pytest.mark.parametrize("how", ["crossed", "recorded", "exported"])
def test_work_queued_on_another_stream_before_the_free(debugged, how, own_is_busy):
    side, array, result = new_stream(), stamped(1000, 5), empty(1000)
    synchronize()
    if how == "recorded":
        allocator.record_stream(array, side)
    elif how == "exported":
        assert array.__cuda_array_interface__
    with stalled(side):
        handle = side.ptr if how == "crossed" else vars(side)["ptr"]
        cupy.cuda.runtime.memcpyAsync(result.data.ptr, array.data.ptr, 1000, 3, handle)
        write(array.data.ptr, 1000, side)
        if own_is_busy:
            stamped(10, 1)
        del array
        assert stamp_of(stamped(1000, 6)) == 6
    allocator.verify()
    assert stamp_of(result) == 5


def test_a_shared_array_outlives_its_owners_reference(debugged):
    handle = allocator.share(stamped(2 * MiB - 1024, 5))
    allocator.verify()
    assert stamp_of(handle.open()) == 5


def test_a_new_array_may_be_first_used_on_another_stream(debugged):
    own, side = new_stream(), new_stream()
    with stalled(own):
        with own:
            stamped(10, 1)
            array = empty(1000)
        assert stamp_of(stamp(array, 4, side), side) == 4
    synchronize()
    assert stamp_of(array) == 4


def test_nothing_waits_for_a_busy_stream(debugged):
    with new_stream() as stream:
        result = empty(1000)
        with stalled(stream):
            for value in range(20):
                copy(stamped(1000, value), result)
        assert stamp_of(result) == 19


def test_an_array_outlives_its_external_stream(debugged):
    with external_stream() as stream, stream:
        array = stamped(1000, 1)
    del array
    allocator.empty_cache()
    assert stats().reserved_bytes == 0


@pytest.mark.parametrize("options", [{}, {"limit": 24 * MiB}])
def test_the_quarantine_gives_way(install_on, expandable, options):
    install_on(128 * MiB if options else 24 * MiB, debug=True, expandable=expandable, **options)
    for size in 15, 20, 3, 21:
        assert stamp_of(stamped(size * MiB, size)) == size
    cycle = [stamped(20 * MiB, 1)]
    cycle.append(cycle)
    del cycle
    kept = [stamped(20 * MiB, 1)]
    allocator.on_oom(kept.clear)
    array = empty(20 * MiB)
    with pytest.raises(allocator.OutOfMemoryError) as caught:
        empty(array.size)
    assert caught.value.requested_bytes == array.size
    allocator.verify()


def test_stats_and_emptying(debugged):
    array = empty(1000)
    assert (stats().requested_bytes, stats().allocated_bytes) == (1000, 2048)
    del array
    assert (stats().allocations, stats().allocated_bytes, stats().pending_bytes) == (0, 0, 2048)
    debugged.free_all_blocks()
    assert stats().reserved_bytes == 0


def test_the_quarantine_is_bounded(debugged):
    for _ in range(12):
        empty(32 * MiB)
    assert 32 * MiB < stats().pending_bytes <= 256 * MiB


def test_hooks_and_history_see_the_programs_array(debugged):
    seen = []

    class Hook(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, mem_ptr, mem_size, **_):
            seen.append((mem_ptr, mem_size))

        free_postprocess = malloc_postprocess

    allocator.record_history()
    with Hook():
        array = cupy.empty(1000, "uint8")
        address = array.data.ptr
        assert "test_harmless.py" in str(allocator.holders())
        del array
    assert seen == [(address, 1024)] * 2


@pytest.mark.sim
def test_a_host_that_runs_ahead_does_not_fill_the_device(sim):
    allocator.install(debug=True, max_wait=5)
    with new_stream():
        sim.duration = 1
        for _ in range(12):
            stamped(128 * MiB, 1)
        sim.duration = None
    assert stats().peak_reserved_bytes < 10 * 128 * MiB


def test_giving_way_waits_for_no_more_than_it_needs(install_on):
    install_on(24 * MiB, debug=True)
    with stalled(stuck := new_stream()):
        with stuck:
            stamped(1000, 1)
        for value in range(3):
            assert stamp_of(stamped(15 * MiB, value)) == value
    allocator.verify()
