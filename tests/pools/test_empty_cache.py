import warnings

import cupy
import pytest

import allocator
from tests.support import (
    GiB,
    MiB,
    empty,
    in_thread,
    in_threads,
    needs_two_devices,
    stamp_of,
    stamped,
    stats,
)


def test_it_is_silent_in_a_pool_and_in_a_capture_and_works_outside(any_pool, capfd):
    empty(64 * MiB)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with allocator.mempool("a"):
            allocator.empty_cache()
        with allocator.capture():
            allocator.empty_cache()
            in_thread(allocator.empty_cache)
    assert (caught, capfd.readouterr()) == ([], ("", ""))
    before = stats()
    assert (before.cached_bytes, before.device_frees) == (64 * MiB, 0)
    assert before.skipped_empty_cache == 3
    allocator.empty_cache()
    assert (stats().reserved_bytes, stats().skipped_empty_cache) == (0, 3)


@needs_two_devices
def test_a_capture_silences_its_own_device_and_a_pool_silences_all(pool):
    for device in 0, 1:
        with cupy.cuda.Device(device):
            empty(64 * MiB)
    with allocator.mempool("a"):
        allocator.empty_cache()
    assert [stats(device=device).reserved_bytes for device in (0, 1)] == [64 * MiB] * 2
    with allocator.capture():
        allocator.empty_cache()
    assert [stats(device=device).reserved_bytes for device in (0, 1)] == [64 * MiB, 0]


def test_it_spares_pools_that_are_open_elsewhere(pool):
    empty(32 * MiB)
    with allocator.mempool("left"):
        empty(32 * MiB)
    with allocator.mempool("open"):
        empty(64 * MiB)
        in_thread(allocator.empty_cache)
        assert stats().reserved_bytes == stats("open").reserved_bytes == 64 * MiB


def test_four_threads_each_keep_their_segment(pool):
    def work(index, barrier):
        with allocator.mempool(f"pool {index}") as own:
            for _ in range(20):
                assert stamp_of(stamped(32 * MiB, index)) == index
                allocator.empty_cache()
            barrier.wait()
            return own.stats()

    for own in in_threads(4, work):
        assert (own.segments, own.device_allocs, own.device_frees) == (1, 1, 0)
        assert own.skipped_empty_cache == 20


def test_trim_and_free_all_blocks_work_inside_a_pool_but_not_in_a_capture(any_pool):
    empty(32 * MiB)
    with allocator.mempool("a") as named:
        empty(64 * MiB)
        with allocator.capture():
            named.trim()
            any_pool.free_all_blocks()
        assert stats().device_frees == 0
        named.trim()
        assert stats().reserved_bytes == 32 * MiB
        any_pool.free_all_blocks()
        assert stats().reserved_bytes == 0


@pytest.mark.parametrize("cached_in", ["a", "default"])
def test_a_program_that_fits_without_a_pool_fits_inside_one(install_on, expandable, cached_in):
    install_on(8 * GiB, expandable=expandable)
    with allocator.mempool(cached_in):
        stamped(6 * GiB, 1)
    with allocator.mempool("a"):
        assert stamp_of(stamped(7 * GiB, 2)) == 2


def test_replacing_weights_one_by_one_fits_and_the_live_pool_can_be_trimmed(expandable):
    allocator.install(limit=6 * GiB, expandable=expandable)
    with allocator.mempool("weights") as named:
        weights = [stamped(128 * MiB, index) for index in range(40)]
        for index in range(40):
            weights[index] = stamped(132 * MiB, 100 + index)
        in_thread(allocator.empty_cache)
        named.trim()
        assert named.stats().cached_bytes < 0.05 * named.stats().allocated_bytes
        assert list(map(stamp_of, weights)) == list(range(100, 140))
    assert stats().peak_reserved_bytes <= 6 * GiB
