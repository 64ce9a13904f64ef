"""Beside a busy stream, a program gets the same bytes as on CuPy's pool, and waits no more."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cupy
import pytest

import allocator
from tests.support import (
    GiB,
    KiB,
    MiB,
    copy,
    empty,
    eventually,
    in_thread,
    new_stream,
    stalled,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

# A fence may be read a few times for each stream. A loop that polls one goes far beyond this.
FEW_QUERIES = 30


def calls(sim, *words):
    return sum(n for name, n in dict(sim.calls).items() if any(word in name for word in words))


def memory_calls(sim):
    return calls(sim, "cudaMalloc", "cudaFree", "cuMemCreate", "cuMemMap", "cuMemUnmap")


@contextmanager
def no_wait(sim):
    waits, counted = sim.waits, stats()
    yield
    assert sim.waits == waits
    assert (stats().waits, stats().wait_seconds) == (counted.waits, counted.wait_seconds)


@contextmanager
def no_polling(sim):
    """For steps that may read a fence which earlier ones have read. `sim.waits` would count the
    third such read, however far apart they are."""
    queries, blocking = calls(sim, "Query"), calls(sim, "Synchronize", "cudaFree")
    counted = stats()
    yield
    assert calls(sim, "Query") - queries <= FEW_QUERIES
    assert calls(sim, "Synchronize", "cudaFree") == blocking
    assert stats().waits == counted.waits


@pytest.mark.parametrize("neighbour", [False, True], ids=["last", "between"])
@pytest.mark.parametrize(("old", "new"), [(64, 128), (24, 26), (12, 40)])
def test_a_larger_array_spares_one_that_another_stream_still_reads(any_pool, old, new, neighbour):
    reader, target = new_stream(), empty(KiB)
    with new_stream() as own:
        source = stamped(old * MiB, 1)
        kept = stamped(neighbour * 30 * MiB or KiB, 3)
        synchronize()
        with stalled(reader):
            copy(source, target, reader)
            del source
            larger = empty(new * MiB)
            larger.data.memset_async(2, larger.nbytes)
            own.synchronize()
        assert (stamp_of(target, reader), stamp_of(larger), stamp_of(kept)) == (1, 2, 3)


@pytest.mark.parametrize("owner", ["another", "the same"])
@pytest.mark.parametrize(("dropped", "wanted"), [(512, 256), (64, 66), (30, 700)])
def test_an_allocation_that_could_grow_does_not_wait_for_another_stream(
    sim, any_pool, dropped, wanted, owner
):
    own, busy = new_stream(), new_stream()
    with new_stream() if owner == "another" else own as first:
        stamped(dropped * MiB, 1)
    first.synchronize()
    with sim.hold(busy), own:
        with no_wait(sim):
            array = stamped(wanted * MiB, 2)
        assert stamp_of(array) == 2


@pytest.mark.parametrize(("workers", "largest"), [(4, 512), (2, 40)])
def test_no_request_of_a_server_waits_for_a_background_job(
    sim, install_on, expandable, workers, largest
):
    install_on(80 * GiB, expandable=expandable)
    rng, streams, background = (
        random.Random(0),
        [new_stream() for _ in range(workers)],
        new_stream(),
    )
    for _job in range(10):
        with sim.hold(background):
            for _request in range(15):
                with rng.choice(streams) as stream:
                    with no_polling(sim):
                        array = stamped(rng.randint(MiB, largest * MiB), 1)
                    stream.synchronize()
                    with no_polling(sim):
                        del array
        background.synchronize()


@pytest.mark.parametrize("busy", ["own", "another"])
@pytest.mark.parametrize(("max_cache", "size"), [(0, 30), (100, 512)])
def test_a_free_over_max_cache_does_not_wait_and_a_later_one_gives_back(
    sim, expandable, max_cache, size, busy
):
    def miss():
        with new_stream():
            return empty(2 * size * MiB)

    allocator.install(max_cache=max_cache * MiB, expandable=expandable)
    with new_stream() as own:
        array, later = stamped(size * MiB, 1), [empty(size * MiB) for _ in range(3)]
        synchronize()
        with sim.hold(own if busy == "own" else new_stream()):
            with no_wait(sim):
                del array
            with no_polling(sim):
                later.append(in_thread(miss))
        while later:
            synchronize()
            later.pop()
    assert stats().reserved_bytes <= max_cache * MiB


@pytest.mark.parametrize(
    ("max_cache", "count", "size", "keep_every", "temporary"),
    [
        (GiB, 600, 8 * MiB, 1, KiB),
        (32 * MiB, 60, 6 * MiB, 1, 100 * KiB),
        (32 * MiB, 400, 256 * KiB, 2, 3 * MiB),
    ],
)
def test_fragments_do_not_send_a_steady_temporary_to_the_driver(
    sim, expandable, max_cache, count, size, keep_every, temporary
):
    allocator.install(max_cache=max_cache, expandable=expandable)
    live = [empty(size) for _ in range(count)][::keep_every]
    for _ in range(3):
        empty(temporary)
    before, hits = memory_calls(sim), stats().hits
    for _ in range(20):
        empty(temporary)
    assert (memory_calls(sim) - before, stats().hits - hits) == (0, 20)
    assert stats().allocations == len(live)


@pytest.mark.parametrize(("cached", "wanted"), [(600, 900), (980, 1000)])
def test_running_out_in_a_capture_does_not_wait_until_another_stream_is_done(
    sim, install_on, expandable, cached, wanted
):
    install_on(GiB, expandable=expandable)
    other, gave_up = new_stream(), threading.Event()
    empty(cached * MiB)
    taken = cupy.cuda.Memory(GiB - (wanted - 2) * MiB)  # so that the request can never fit
    with sim.hold(other) as hold:
        watchdog = threading.Timer(5, lambda: (gave_up.set(), hold.release()))
        watchdog.start()
        try:
            with pytest.raises(allocator.OutOfMemoryError, match="capture"), allocator.capture():
                empty(wanted * MiB)
        finally:
            watchdog.cancel()
    assert not gave_up.is_set()
    del taken


@pytest.mark.parametrize(
    "sizes",
    [(64, 256, 512, 520, 130, 16), (12, 40, 90, 100, 30, 4), (200, 700, 300, 900, 50, 100)],
    ids=lambda sizes: "-".join(map(str, sizes)),
)
def test_a_pipeline_soon_stops_calling_the_driver(sim, any_pool, expandable, sizes):
    streams = [new_stream(), *[cupy.cuda.Stream.null] * 4, new_stream()]
    by_chunk, array = [], None
    for _ in range(10):
        before = memory_calls(sim)
        for stream, size in zip(streams, sizes, strict=True):
            with stream:
                array = stamped(size * MiB, 1)
        synchronize()
        by_chunk.append(memory_calls(sim) - before)
    assert stamp_of(array) == 1
    assert not any(by_chunk[6:]), by_chunk


def outgrow_the_cache():
    """Leaves work queued on a cached block that is too small for the array which it returns."""
    stamped(256 * MiB, 1)
    return stamped(300 * MiB, 2)


@pytest.mark.parametrize("options", [{}, {"max_wait": 30}, {"max_wait": "30000ms"}], ids=str)
def test_an_allocation_waits_for_its_own_stream_to_release_rather_than_grow(sim, options):
    allocator.install(**options)
    array = outgrow_the_cache()
    assert stats().peak_reserved_bytes < 400 * MiB
    assert stats().waits == 1
    assert stats().wait_seconds > 0
    assert stamp_of(array) == 2


@pytest.mark.parametrize("given_to", ["install", "mempool", "environment"])
def test_with_max_wait_zero_it_grows_and_gives_the_surplus_back_later(sim, monkeypatch, given_to):
    if given_to == "environment":
        monkeypatch.setenv("CUPY_ALLOCATOR_CONF", "max_wait:0")
    allocator.install(**{"max_wait": 0} if given_to == "install" else {})
    options = {"max_wait": 0} if given_to == "mempool" else {}
    with allocator.mempool("a" if options else "default", **options):
        with no_wait(sim):
            array = outgrow_the_cache()
        assert stats().reserved_bytes >= 556 * MiB
        synchronize()
        larger = empty(400 * MiB)
        assert stats().reserved_bytes < array.nbytes + larger.nbytes + 100 * MiB


@pytest.mark.parametrize("max_wait", [0.005, "5ms"])
def test_an_allocation_grows_once_max_wait_is_over(sim, max_wait):
    allocator.install(max_wait=max_wait)
    with new_stream() as own:
        stamped(256 * MiB, 1)
        with sim.hold(own):
            array = stamped(300 * MiB, 2)
        assert stats().reserved_bytes >= 556 * MiB
        assert stats().waits == 1
        assert stats().wait_seconds > 0
        assert stamp_of(array) == 2


def test_an_allocation_does_not_wait_for_its_own_stream_while_another_is_busy_too(sim, any_pool):
    with sim.hold(new_stream()), new_stream():
        with no_wait(sim):
            array = outgrow_the_cache()
        assert stamp_of(array) == 2


def test_expandable_memory_neither_waits_for_its_own_stream_nor_grows(sim):
    allocator.install(expandable=True)
    with new_stream() as own:
        first, kept = stamped(256 * MiB, 1), stamped(30 * MiB, 3)
        with sim.hold(own), no_wait(sim):
            del first
            array = stamped(300 * MiB, 2)
        assert stats().peak_reserved_bytes <= 1.08 * (array.nbytes + kept.nbytes)
        assert (stamp_of(array), stamp_of(kept)) == (2, 3)


def test_a_thread_that_waits_for_its_own_stream_holds_up_no_other(sim):
    def outgrow(stream):
        with stream:
            return stamped(300 * MiB, 2)

    allocator.install(max_wait=30)
    busy, idle = new_stream(), new_stream()
    with busy:
        stamped(256 * MiB, 1)
    with ThreadPoolExecutor(1) as executor, sim.hold(busy):
        waits = sim.waits
        waiting = executor.submit(outgrow, busy)
        assert eventually(lambda: sim.waits > waits)
        with idle:
            assert stamp_of(stamped(400 * MiB, 3)) == 3
        assert not waiting.done()
    assert stamp_of(waiting.result(), busy) == 2


@pytest.mark.parametrize(
    ("given", "seconds"), [(None, 0.25), ("5ms", 0.005), (" 250 MS ", 0.25), ("0.5", 0.5), ("0", 0)]
)
def test_max_wait_is_in_seconds(given, seconds):
    pool = allocator.install(**{} if given is None else {"max_wait": given})
    assert allocator.install(max_wait=seconds) is pool
    with pytest.raises(ValueError, match="already installed with max_wait="):
        allocator.install(max_wait=seconds + 1)


@pytest.mark.parametrize("value", [-1, "-5ms", float("nan"), "soon", "5MiB", "ms", "", True, [1]])
def test_a_bad_max_wait_is_refused_by_name(value):
    with pytest.raises(ValueError, match="max_wait") as caught:
        allocator.install(max_wait=value)
    assert "unknown option" not in str(caught.value)
    assert not allocator.is_installed()
