"""Injected failures, and calls that arrive at awkward moments."""

import ctypes
import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
from cuda.bindings import driver
from cupy.cuda import runtime

from tests.sim.helpers import c_driver, fails_with, read

pytestmark = pytest.mark.sim


def test_a_failure_fires_after_some_calls_and_then_is_spent(sim, new):
    calls = sim.calls["cudaMalloc"]
    failure = sim.fail("cudaMalloc", after=1, times=2)
    new.memory()
    for _ in range(2):
        with fails_with(2):
            new.memory()
    new.memory()
    assert (failure.fired, sim.calls["cudaMalloc"] - calls) == (2, 4)


def test_a_failure_ends_with_its_block(sim, new):
    with sim.fail("cudaMalloc") as failure:
        pass
    new.memory()
    assert failure.fired == 0


def test_a_star_matches_every_counted_call(sim, new):
    event = new.event()
    with sim.fail("*", 999, times=2):
        assert driver.cuStreamIsCapturing(0)[0] == runtime.getDevice() == 0
        assert runtime.eventQuery(event) == driver.cuMemGetInfo()[0] == 999


def test_the_answers_given_in_c_can_be_failed_by_name(sim, new):
    with sim.fail("cuStreamGetId", 999):
        assert c_driver().cuStreamGetId(None, ctypes.byref(ctypes.c_uint64())) == 999
    with sim.fail("cudaGetDevice", 999), fails_with(999):
        cupy.cuda.Device()


def test_a_sticky_code_sticks(sim, new):
    sim.fail("cudaDeviceSynchronize", 719)
    for call in (runtime.deviceSynchronize, new.memory, new.event):
        with fails_with(719):
            call()
    assert driver.cuMemGetInfo()[0] == 719
    sim.clear_errors()
    assert new.memory()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("cudaMalloc", lambda: cupy.cuda.Memory(16)),
        ("cudaGetDeviceCount", cupy.cuda.runtime.getDeviceCount),
        ("cudaDeviceSynchronize", lambda: cupy.cuda.Device().synchronize()),
        ("cudaDeviceGetAttribute", lambda: runtime.deviceGetAttribute(1, 0)),
        ("cudaStreamIsCapturing", cupy.cuda.Stream.null.is_capturing),
        ("cudaEventElapsedTime", lambda: cupy.cuda.get_elapsed_time(*[cupy.cuda.Event()] * 2)),
        ("cuLaunchKernel", lambda: cupy.RawKernel("", "k")((1,), (1,), ())),
        ("cuMemGetInfo", driver.cuMemGetInfo),
    ],
)
def test_an_interrupt_reaches_the_caller(sim, name, call):
    with sim.fail(name, KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        call()


@pytest.mark.parametrize(
    "arguments", [("cudaMaloc",), ("*", 0), ("*", MemoryError), ("*", 2, -1), ("*", 2, 0, 0)]
)
def test_a_failure_that_could_never_fire_is_refused(sim, arguments):
    with pytest.raises(ValueError, match="must be"):
        sim.fail(*arguments)


def test_a_destructor_runs_while_an_exception_is_in_flight(sim):
    before = sim.used_bytes
    with pytest.raises(ZeroDivisionError):
        _ = [cupy.cuda.Memory(16), cupy.cuda.Stream(), 1 / 0]
    assert sim.used_bytes <= before


def test_the_constant_questions_run_no_python(sim, new):
    stream, state, frames = new.stream(), ctypes.c_int(), []
    capture_info, arguments = c_driver().cuStreamGetCaptureInfo_v2, [None] * 4
    runtime.streamBeginCapture(stream)
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        answers = runtime.getDevice(), runtime.streamIsCapturing(0)
        capture_info(ctypes.c_void_p(stream), ctypes.byref(state), *arguments)
    finally:
        sys.setprofile(None)
    new.end_capture(stream)
    assert (answers, state.value, frames) == ((0, False), 1, [])


def test_threads_and_an_eager_collector_leave_the_books_right(sim):
    def churn(seed):
        rng = random.Random(seed)
        runtime.setDevice(seed % 2)
        for stamp in range(60):
            memory, stream = cupy.cuda.Memory(rng.randrange(16, 1 << 22)), cupy.cuda.Stream()
            runtime.memsetAsync(memory.ptr, stamp, 16, stream.ptr)
            cycle = [memory, stream, stream.record()]
            cycle.append(cycle)
            assert read(memory.ptr, stream=stream.ptr) == {stamp}

    gc.collect()
    before, thresholds, interval = sim.used_bytes, gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(1)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(churn, range(8)))
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)
    gc.collect()
    assert gc.isenabled()
    assert sim.used_bytes == before
