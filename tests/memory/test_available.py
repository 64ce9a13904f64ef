"""What a program can plan with, and what recovery gets back."""

import gc
import random

import cupy
import pytest

import allocator
from tests.support import GiB, MiB, empty, new_stream, run_on_device, stamped, stats, synchronize


def fits(size):
    try:
        return empty(size) is not None
    except allocator.OutOfMemoryError:
        return False


def assert_is_the_largest(size):
    assert not fits(size + max(size // 50, 32 * MiB) + 1)
    assert not size or fits(size)


@pytest.mark.parametrize("seed", range(12))
def test_one_request_of_that_size_succeeds_and_a_larger_one_does_not(install_on, expandable, seed):
    rng, streams, live = random.Random(seed), [new_stream() for _ in range(3)], []
    install_on(2 * GiB, expandable=expandable, **({"limit": 1500 * MiB} if seed % 3 == 0 else {}))
    pools = [allocator.mempool("default"), allocator.mempool("a", limit=900 * MiB)]
    pools += [allocator.mempool("b", reserve=100 * MiB * (seed % 2))]
    for _ in range(40):
        with rng.choice(pools), rng.choice(streams):
            if (size := int(400 * MiB * rng.random() ** 4) + 1) <= allocator.available_bytes():
                live.append(stamped(size, 1))
        if live and rng.random() < 0.6:
            allocator.record_stream(live.pop(rng.randrange(len(live))), rng.choice(streams))
    if expandable:  # The ends of pages are counted only while nothing is pending.
        synchronize(), allocator.empty_cache()
    before = stats().device_frees, stats().waits
    size = allocator.available_bytes(pool := rng.choice(pools))
    assert (stats().device_frees, stats().waits) == before
    with pool:
        assert_is_the_largest(size)


def test_garbage_and_cached_fft_plans_count_and_are_given_up(install_on, expandable):
    install_on(GiB, expandable=expandable)
    cupy.fft.fft(cupy.empty(32 * MiB, "complex64"))
    (cycle := [empty(200 * MiB)]).append(cycle)
    del cycle
    size = allocator.available_bytes()
    assert size > 990 * MiB
    assert cupy.fft.config.get_plan_cache().get_curr_size() == 1
    assert_is_the_largest(size)


def test_the_collector_runs_once_however_many_callbacks_do(pool, monkeypatch):
    pool.set_limit(64 * MiB)
    chunks, runs = [empty(8 * MiB) for _ in range(8)], []
    allocator.on_oom(chunks.pop)
    monkeypatch.setattr(gc, "collect", lambda: runs.append(None))
    assert (fits(60 * MiB), len(runs), chunks) == (True, 1, [])


def test_bad_arguments(pool):
    with pytest.raises(ValueError, match="no pool 'typo'"):
        allocator.available_bytes("typo")
    with pytest.raises(ValueError, match="no device 99"):
        synchronize() or allocator.available_bytes(device=99)
    (paused := allocator.mempool("paused", expandable=True)).pause()
    with pytest.raises(RuntimeError, match="paused"):
        allocator.available_bytes(paused)


def test_a_limit_counts_the_arrays_from_before_install():
    printed = run_on_device("""
        from tests.support import *
        early = empty(256 * MiB)
        allocator.install(limit="1GiB")
        print(allocator.available_bytes() // MiB)
        with pytest.raises(MemoryError, match="beside 256.00 MiB from before install"):
            empty(1000 * MiB)
        del early
        print(allocator.available_bytes() // MiB, empty(GiB).nbytes // MiB)
    """)
    assert printed == "768\n1024 1024"
