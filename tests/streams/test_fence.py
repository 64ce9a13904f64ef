"""Memory leaves its stream only when nothing can still be using it."""

import gc

import cupy
import pytest

import allocator
from tests.support import (
    MiB,
    copy,
    empty,
    external_stream,
    in_thread,
    new_stream,
    run_on_device,
    stalled,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

SIZE = 32 * MiB
pytestmark = pytest.mark.usefixtures("any_pool")


def idle_memory_serves_a_new_stream():
    synchronize()
    cached, reserved = stats().cached_bytes, stats().reserved_bytes
    with new_stream():
        arrays = [empty(SIZE) for _ in range(cached // SIZE)]
    return arrays and stats().reserved_bytes <= reserved


def test_a_block_is_reused_at_once_on_its_own_stream():
    with new_stream() as stream, stalled(stream):
        address = stamped(SIZE, 1).data.ptr
        again = stamped(SIZE, 2)
    assert (again.data.ptr, stamp_of(again, stream)) == (address, 2)


@pytest.mark.parametrize("later_size", [SIZE, 2 * SIZE], ids=["borrowed", "released"])
@pytest.mark.parametrize("reader", ["blocking", "non-blocking", "legacy", "dropped"])
def test_a_second_stream_may_still_be_reading_a_dropped_array(reader, later_size):
    make = {"blocking": cupy.cuda.Stream, "legacy": lambda: cupy.cuda.Stream.null}
    streams = [new_stream(), make.get(reader, new_stream)(), new_stream()]
    with streams[0]:
        source, target = stamped(SIZE, 1), stamped(SIZE, 0)
    synchronize()
    copy(source, target, streams[1])
    if reader == "dropped":
        streams[1] = None
    del source
    with streams[2]:
        assert stamp_of(stamped(later_size, 2)) == 2
    synchronize()
    assert stamp_of(target) == 1
    assert idle_memory_serves_a_new_stream()


def test_a_miss_returns_although_the_device_is_waiting_for_this_thread():
    waiting, other = cupy.cuda.Stream(), cupy.cuda.Stream()
    source, target = stamped(SIZE, 1), stamped(SIZE, 0)
    synchronize()
    with stalled(waiting):
        copy(source, target, waiting)
        del source
        with other:
            arrays = [stamped(SIZE, 2), stamped(3 * SIZE, 3)]
            # Nor has the fence tied this stream to the one that is stuck.
            assert list(map(stamp_of, arrays)) == [2, 3]
    assert stamp_of(target, waiting) == 1
    assert stats().device_frees == 0


@pytest.mark.sim
def test_after_a_fence_times_out_the_next_misses_do_not_wait(sim):
    stream = new_stream()
    with stalled(stream):
        stamped(SIZE, 1)
        empty(2 * SIZE)
        before = sim.calls["cudaEventQuery"]
        for factor in range(3, 13):
            empty(factor * SIZE)
        assert sim.calls["cudaEventQuery"] - before <= 20


def test_a_destroyed_streams_handle_is_not_its_identity():
    with new_stream() as first:
        stamped(SIZE, 1)  # still queued when the stream is dropped
    del first
    with new_stream():
        array = stamped(SIZE, 2)
        assert stamp_of(array) == 2
    synchronize()
    assert stamp_of(array) == 2
    del array
    assert idle_memory_serves_a_new_stream()


def test_an_array_may_outlive_its_stream():
    with new_stream():
        arrays = [stamped(SIZE, 1)]
    with new_stream():
        arrays.clear()
        array = stamped(SIZE, 2)
        assert stamp_of(array) == 2
    synchronize()
    assert stamp_of(array) == 2
    del array
    assert idle_memory_serves_a_new_stream()


def test_short_lived_streams_strand_nothing():
    for value in range(100):
        with new_stream():
            stamped(256 * MiB, value)
        if value % 4 == 3:
            synchronize()
    assert stats().peak_reserved_bytes <= 4 * 256 * MiB


@pytest.mark.sim
def test_what_one_fence_cleared_serves_several_misses_of_a_new_stream(sim):
    with allocator.mempool("a", expandable=False):
        with new_stream():
            [empty(SIZE) for _ in range(4)]
        with new_stream():
            arrays = [empty(SIZE)]
            queries = sim.calls["cuStreamQuery"]
            arrays += [empty(SIZE) for _ in range(3)]
            assert (sim.calls["cuStreamQuery"], stats().reserved_bytes) == (queries, 4 * SIZE)


@pytest.mark.sim
def test_a_stream_that_is_dropped_while_idle_needs_no_event(sim):
    with new_stream() as stream:
        stamped(SIZE, 1)
    stream.synchronize()
    before = sim.calls.copy()
    del stream
    assert sim.calls["cudaStreamDestroy"] == before["cudaStreamDestroy"] + 1
    assert sim.calls["cuEventRecord"] == before["cuEventRecord"]
    assert idle_memory_serves_a_new_stream()


@pytest.mark.sim
def test_a_dropped_stream_is_really_destroyed(sim):
    before = sim.calls["cudaStreamDestroy"]
    for _ in range(50):
        new_stream()
    assert sim.calls["cudaStreamDestroy"] - before == 50


def test_an_external_handle_may_come_back_as_another_stream():
    with external_stream() as first, first:
        stamped(SIZE, 1)
    with external_stream() as second, second:
        array = stamped(SIZE, 2)
        assert stamp_of(array) == 2
    synchronize()
    assert stamp_of(array) == 2


def test_an_external_handle_may_come_back_as_one_of_cupys():
    with external_stream() as first, first:
        stamped(SIZE, 1)
    with new_stream():
        array = stamped(SIZE, 2)
        assert stamp_of(array) == 2
    synchronize()
    assert stamp_of(array) == 2


def test_what_a_destroyed_external_stream_left_is_reclaimed_without_touching_it():
    with external_stream() as stream, stream:
        stamped(SIZE, 1)
    assert stamp_of(stamped(2 * SIZE, 2)) == 2
    allocator.empty_cache()
    assert stats().reserved_bytes == 0


def test_recovery_reclaims_it_too(any_pool):
    any_pool.set_limit(SIZE)
    with external_stream() as stream, stream:
        stamped(SIZE, 1)
    array = stamped(SIZE, 2)
    synchronize()
    assert stamp_of(array) == 2


def test_an_external_stream_caches_and_releases_while_it_is_current():
    with external_stream() as stream:
        for size in SIZE, SIZE, 2 * SIZE:
            with cupy.cuda.ExternalStream(stream.ptr):
                stamped(size, 1)
        stream.synchronize()
    assert (stats().hits, stats().reserved_bytes) == (1, 2 * SIZE)


def test_per_thread_streams_do_not_share_blocks():
    def fill(value):
        with cupy.cuda.Stream.ptds as stream:
            array = stamp(empty(4 * MiB), value)
            return array if value == 2 and stamp_of(array, stream) == 2 else None

    in_thread(fill, 1)  # This thread is gone, and its work is not.
    fill(3)
    array = in_thread(fill, 2)
    synchronize()
    assert stamp_of(array) == 2
    del array
    gc.collect()
    allocator.empty_cache()
    assert stats().reserved_bytes == 0


def test_per_thread_streams_as_the_default():
    code = """
        from tests.support import *
        allocator.install()
        in_thread(lambda: stamped(32 * MiB, 1).size)
        array = stamped(32 * MiB, 2)
        stamp_of(array), synchronize()
        print(stamp_of(array))
        del array
        with allocator.capture():  # adopts this thread's warm-up
            empty(32 * MiB)
        print(stats().reserved_bytes // MiB)
    """
    assert run_on_device(code, env={"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}) == "2\n32"


def test_with_sharing_off_free_memory_stays_with_its_stream():
    first, second = new_stream(), new_stream()
    with allocator.mempool("a", share_streams=False, release_before_grow=False) as named:
        for stream in first, second:
            with stream:
                stamped(SIZE, 1)
    assert named.stats().reserved_bytes == 2 * SIZE


@pytest.mark.sim
@pytest.mark.parametrize("size", [3 * MiB, 1200 * MiB])
def test_streams_that_take_turns_go_on_sharing_at_little_cost(sim, size):
    streams = [new_stream() for _ in range(4)]
    for _ in range(8):
        before, misses = sim.calls.copy(), stats().misses
        for stream in streams:
            with stream:
                empty(size), empty(size)
    assert (sim.calls - before)["cuStreamQuery"] <= 3 * len(streams)  # with the legacy ones
    assert (stats().misses, stats().reserved_bytes <= 2 * size + 2 * MiB) == (misses, True)
