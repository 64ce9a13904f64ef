"""How much is held, and how often the driver is called to keep it so."""

import random

import pytest

import allocator
from tests.internals import core, state_of
from tests.support import (
    GiB,
    KiB,
    MiB,
    empty,
    in_thread,
    new_stream,
    stalled,
    stamp_of,
    stamped,
    stats,
)


def grow_a_buffer(sizes):
    buffer = None
    for size in sizes:
        buffer = empty(size)
    del buffer


def device_calls():
    return stats().device_allocs + stats().device_frees


def test_a_pipeline_fits_although_its_arrays_would_pin_a_segment(install_on, expandable):
    install_on(8 * GiB, expandable=expandable)
    kept = [stamped(GiB, 1)]
    stamped(4 * GiB, 0)
    kept += [stamped(GiB, 2), stamped(GiB, 3), stamped(4 * GiB, 4)]
    assert list(map(stamp_of, kept)) == [1, 2, 3, 4]


def test_a_tiny_array_does_not_pin_a_large_block(any_pool):
    empty(512 * MiB)
    kept = stamped(32, 1)
    allocator.empty_cache()
    assert (stats().reserved_bytes, stamp_of(kept)) == (2 * MiB, 1)


@pytest.mark.parametrize("step", [480, MiB])
def test_appending_in_a_loop_stays_near_the_live_peak(any_pool, step):
    grow_a_buffer(step * count for count in range(1, 1001))
    assert stats().peak_reserved_bytes <= max(1.6 * stats().peak_allocated_bytes, 2 * MiB)


def test_a_limit_is_met_by_releasing_and_never_passed(expandable):
    allocator.install(limit=GiB, expandable=expandable, release_before_grow=False)
    stamped(512 * MiB, 1)
    assert stamp_of(stamped(768 * MiB, 2)) == 2
    assert stats().peak_reserved_bytes <= GiB


def test_when_the_usual_segment_does_not_fit_the_exact_size_is_taken():
    allocator.install(limit=3 * MiB + 1024)
    arrays = [empty(3 * MiB), empty(1000)]
    assert stats().reserved_bytes == sum(array.data.mem.size for array in arrays)


def test_the_second_time_a_buffer_grows_its_peak_is_no_higher(any_pool):
    peaks = []
    for _ in range(2):
        allocator.reset_peak_memory_stats()
        grow_a_buffer(range(16 * MiB, GiB + 1, 16 * MiB))
        peaks.append(stats().peak_reserved_bytes)
        allocator.empty_cache()
    assert peaks[1] <= peaks[0] < 3.2 * GiB


def test_idle_segments_go_back_smallest_first_and_only_as_needed(pool):
    [empty(size * MiB) for size in (32, 48, 64)]
    empty(72 * MiB)
    sizes = [segment["total_size"] for segment in allocator.memory_snapshot()["segments"]]
    assert sorted(sizes) == [64 * MiB, 72 * MiB]


def test_with_that_off_nothing_goes_back_unasked(expandable):
    allocator.install(release_before_grow=False, expandable=expandable)
    grow_a_buffer(range(16 * MiB, 200 * MiB, 16 * MiB))
    assert stats().device_frees == 0


@pytest.mark.parametrize(
    ("between", "releases"),
    [(allocator.reset_peak_memory_stats, False), (allocator.empty_cache, True)],
)
def test_a_repeat_just_grows_until_an_explicit_release(pool, between, releases):
    def step():
        return empty(32 * MiB), empty(32 * MiB).nbytes, empty(64 * MiB)

    for _ in range(2):
        step()
    between()
    before = stats().device_frees
    step()
    assert (stats().device_frees > before) == releases


@pytest.mark.parametrize("seed", range(4))
def test_a_repeating_program_all_but_stops_calling_the_driver(any_pool, seed):
    streams = [new_stream() for _ in range(1 + seed)]
    calls = []
    for _ in range(7):
        rng, live = random.Random(seed), {}
        for _ in range(300):
            with rng.choice(streams):
                live[rng.randrange(12)] = empty(int(2 ** rng.uniform(10, 26)))
        live.clear()
        calls.append(device_calls())
    assert calls[-1] - calls[3] <= calls[0] / 4


def test_a_large_idle_segment_is_split_only_while_there_is_room_to_spare(pool):
    empty(GiB)
    empty(500 * MiB)
    assert (stats().hits, stats().reserved_bytes) == (1, GiB)
    pool.set_limit(GiB + 100 * MiB)
    small = empty(90 * MiB)
    assert stamp_of(stamped(GiB, 1)) == 1
    assert stats().reserved_bytes == GiB + small.nbytes


def test_a_small_result_does_not_pin_the_end_of_a_far_larger_segment(pool):
    empty(GiB)
    temporary, result = empty(900 * MiB), stamped(3 * MiB, 1)
    del temporary
    allocator.empty_cache()
    assert (stats().reserved_bytes < 8 * MiB, stamp_of(result)) == (True, 1)


def test_a_repeated_small_result_does_not_pin_a_temporarys_segment_on_a_full_device(install_on):
    install_on(1000 * MiB)
    results = []
    for value in range(6):
        empty(450 * MiB)
        results.append(stamped(8 * MiB, value))
    larger = stamped(900 * MiB, 9)
    assert list(map(stamp_of, [*results, larger])) == [*range(6), 9]


def test_a_surviving_array_does_not_pin_its_neighbours_pages():
    allocator.install(expandable=True)
    kept = [stamped(23 * MiB, 1) for _ in range(20)][1::2]
    allocator.empty_cache()
    assert (stats().reserved_bytes, stamp_of(kept[0])) == (10 * 24 * MiB, 1)


def test_max_cache_leaves_the_rest_to_other_libraries(expandable):
    allocator.install(max_cache="100MiB", expandable=expandable)
    kept = stamped(GiB, 1)
    stamped(64 * MiB, 2)
    assert stats().cached_bytes >= 64 * MiB
    assert stamp_of(stamped(4 * GiB, 3)) == 3
    assert stats().cached_bytes <= 100 * MiB
    assert stamp_of(kept) == 1


def test_max_cache_catches_up_once_a_busy_device_is_idle(expandable):
    allocator.install(max_cache="100MiB", expandable=expandable)
    stream, kept = new_stream(), empty(1)
    with stalled(stream), stream:
        stamped(GiB, 1)
    assert stats().cached_bytes >= GiB
    stream.synchronize()
    del kept
    assert stats().cached_bytes <= 100 * MiB


def test_max_cache_can_be_one_pools_and_waits_for_a_capture(pool):
    empty(32 * MiB)
    named = allocator.mempool("a", max_cache=0)
    with allocator.capture():
        in_thread(lambda: named.malloc(32 * MiB).ptr)
        assert named.stats().reserved_bytes == 32 * MiB
    assert (named.stats().reserved_bytes, stats().cached_bytes) == (0, 32 * MiB)


def test_ten_thousand_streams_that_each_leave_an_array_hold_little(pool):
    kept = []
    for _ in range(10_000):
        with new_stream():
            kept.append(empty(KiB))
    assert stats().reserved_bytes < 32 * MiB
    # What a miss walks over does not grow with the streams that have come and gone.
    assert state_of(pool).default.routes.count + len(core.unfinished_streams(2**63)) < 300
