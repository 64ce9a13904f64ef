"""Beside a job that never ends, a program holds what it would on CuPy's pool, and does not wait."""

import os
import threading
from collections import deque

import cupy
import cupyx
import pytest

import allocator
from tests.internals import core, state_of
from tests.support import (
    KiB,
    MiB,
    empty,
    external_stream,
    in_thread,
    needs_two_devices,
    new_stream,
    run_python,
    stalled,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

SIZE = 48 * MiB
SLACK = 4 * MiB  # for the small arrays


@pytest.fixture
def job():
    """Starts work that lasts as long as the test, once the allocator is installed."""
    started = []

    def start(device=0):
        with cupy.cuda.Device(device), new_stream() as stream:
            (stall := stalled(stream)).__enter__()
            started.append((stall, stream, stamped(KiB, 1)))

    yield start
    while started:
        stall, stream, _ = started.pop()
        stall.__exit__(None, None, None)
        stream.synchronize()


def serve(stream, value=1):
    with stream:
        result = stamped(SIZE, value)
        assert stamp_of(result) == value
    return result


@pytest.mark.parametrize("device", [0, pytest.param(1, marks=needs_two_devices)])
def test_a_stream_for_each_request(any_pool, job, device):
    job(device)
    for value in range(60):
        serve(new_stream(), value)
    assert stats().peak_reserved_bytes <= SIZE + SLACK


@pytest.mark.parametrize("is_busy", [False, True])
def test_another_librarys_stream_for_each_request_whose_result_outlives_it(any_pool, job, is_busy):
    if is_busy:
        job()
    for value in range(60):
        with external_stream() as stream:
            result = serve(stream, value)
        del result
    assert stats().peak_reserved_bytes <= SIZE + SLACK


@pytest.mark.parametrize("make", [new_stream, lambda: cupy.cuda.Stream.ptds], ids=["new", "ptds"])
def test_a_thread_for_each_request(any_pool, job, make):
    job()
    for value in range(30):
        in_thread(lambda value=value: serve(make(), value).nbytes)
    assert stats().peak_reserved_bytes <= 2 * SIZE + SLACK


def test_two_new_streams_for_each_transfer(any_pool, job):
    job()
    for _ in range(30):
        buffers = [serve(stream) for stream in (new_stream(), new_stream())]
        del buffers
    assert stats().peak_reserved_bytes <= 2 * SIZE + SLACK


def test_streams_that_are_kept_share_one_block(any_pool, job):
    job()
    for stream in [new_stream() for _ in range(8)] * 3:
        serve(stream)
    assert stats().peak_reserved_bytes <= SIZE + SLACK


def test_a_streams_idle_pages_serve_its_growing_array(job):
    allocator.install(expandable=True)
    job()
    array = None
    for size in range(200 * MiB, 400 * MiB, 10 * MiB):
        array = stamped(size, 1)
    assert stats().peak_reserved_bytes <= 1.1 * 2 * array.nbytes


@pytest.mark.parametrize("are_long", [False, True])
def test_warm_requests_in_flight_on_new_streams_stay_out_of_the_slow_path(sim, any_pool, are_long):
    def finish(stream, hold, _):
        hold.release()
        stream.synchronize()

    in_flight = deque()
    for number in range(80):
        if number == 40:
            warm = stats()
        with new_stream() as stream:
            hold = sim.hold(stream)
            if not are_long:
                hold.release()
            in_flight.append((stream, hold, [stamped(SIZE, 1) for _ in range(3)].pop()))
        if len(in_flight) == 4:
            finish(*in_flight.popleft())
    while in_flight:
        finish(*in_flight.popleft())
    assert (stats().misses, stats().device_frees) == (warm.misses, warm.device_frees)
    assert stats().peak_reserved_bytes <= 4 * 3 * SIZE


def test_with_a_hundred_requests_in_flight_each_new_stream_is_an_heir(sim, any_pool):
    for _ in range(500):
        with new_stream():
            sim.duration = 1
            stamped(4 * MiB, 1)
            sim.duration = None
        sim.advance(0.02)
    assert state_of(any_pool).default.routes.count <= 120


def test_what_a_request_costs_does_not_grow_with_those_served(sim, any_pool, job):
    def cost():
        before = sim.calls.total()
        for _ in range(20):
            serve(new_stream())
        return sim.calls.total() - before, core.unfinished_streams(2**63)[-1][2:]

    job()
    cost()
    early = cost()
    for _ in range(30):
        cost()
    assert cost() == early


@pytest.mark.parametrize("through", ["set", "asarray"])
def test_a_pinned_buffer_for_each_frame(job, through):
    allocator.install()
    job()
    with new_stream() as loader:
        target = empty(8 * MiB)
        for value in range(40):
            frame = cupyx.empty_pinned(8 * MiB, "uint8")
            frame[:KiB] = frame[-KiB:] = value
            target.set(frame) if through == "set" else (target := cupy.asarray(frame))
            loader.synchronize()
            del frame
            assert stamp_of(target) == value
    assert stats(device="host").device_allocs <= 2


def test_a_pool_for_each_request_closes_at_once(sim, any_pool, job):
    job()
    for value in range(30):
        with allocator.mempool(f"request {value}") as pool:
            assert stamp_of(stamped(SIZE, value)) == value
        blocking = sim.calls["cudaFree"] + sim.calls["cudaDeviceSynchronize"]
        pool.close()
        assert sim.calls["cudaFree"] + sim.calls["cudaDeviceSynchronize"] == blocking
    assert (stats().peak_reserved_bytes <= 3 * SIZE, stats().waits) == (True, 0)


def test_a_recorded_array_waits_for_no_other_stream(any_pool, job):
    job()
    reader = new_stream()
    for _ in range(20):
        allocator.record_stream(stamped(SIZE, 1), reader)
        reader.synchronize()
    assert stats().peak_reserved_bytes <= SIZE + SLACK


def test_a_release_that_stalls_on_an_unknown_stream_is_counted_and_not_repeated():
    """Only outside strict mode does the simulated cudaFree wait, as a GPU's does."""
    result = run_python("""
        import allocator, allocator.sim
        allocator.sim.install()
        from tests.support import MiB, empty, runtime, stalled_for, stats
        allocator.install()
        handle, target = runtime.streamCreateWithFlags(runtime.streamNonBlocking), empty(8)
        empty(16 * MiB)
        for step in range(2, 7):
            with stalled_for(handle, 0.2):
                runtime.memsetAsync(target.data.ptr, 1, 8, handle)
                empty(step * step * 16 * MiB)
            runtime.streamSynchronize(handle)
        print(stats().waits, stats().device_frees, stats().wait_seconds > 0.1)
    """)
    assert (result.stdout, result.stderr) == ("1 1 True\n", "")


@pytest.mark.sim
@pytest.mark.skipif(not os.path.exists("/proc/thread-self/schedstat"), reason="needs schedstat")
def test_a_release_that_only_waits_for_a_cpu_is_no_stall():
    result = run_python("""
        import os, time, subprocess, allocator, allocator.sim
        allocator.sim.install()
        from tests.support import MiB, empty, runtime, stats
        allocator.install()

        def free_slowly(address, free=runtime.free):
            began = time.monotonic()
            while time.monotonic() < began + 0.1:
                pass
            free(address)

        runtime.free = free_slowly
        empty(16 * MiB)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        hog = subprocess.Popen(["timeout", "20", "sh", "-c", "while :; do :; done"])
        time.sleep(0.1)
        os.nice(19)
        for step in range(2, 5):
            empty(step * step * 16 * MiB)
        hog.terminate()
        print(stats().waits, stats().device_frees)
    """)
    assert (result.stdout, result.stderr) == ("0 3\n", "")


def test_a_job_that_stays_current_on_its_own_thread_does_not_stop_reuse(any_pool):
    def run_job():
        with new_stream() as stream, stalled(stream):
            stamp(target, 1)
            started.set()
            done.wait()

    target, started, done = empty(KiB), threading.Event(), threading.Event()
    (thread := threading.Thread(target=run_job)).start()
    try:
        started.wait()
        for value in range(30):
            serve(new_stream(), value)
    finally:
        done.set()
        thread.join()
    assert stats().peak_reserved_bytes <= SIZE + SLACK


def test_once_the_device_is_idle_a_repeat_holds_no_more(pool):
    def grow():
        for size in range(20 * MiB, 400 * MiB, MiB // 2):
            array = empty(size)
        del array

    with stalled(stream := new_stream()):
        stamp(empty(KiB), 1, stream)
        grow()
        held_while_busy = stats().reserved_bytes
    synchronize()
    for _ in range(4):
        allocator.reset_peak_memory_stats()
        grow()
    assert stats().peak_reserved_bytes <= held_while_busy
