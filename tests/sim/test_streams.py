"""The order of work in streams, and events."""

import ctypes
import threading

import cupy
import pytest
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.sim import SimulatorError
from tests.internals import stalled_by_host
from tests.sim.helpers import (
    LEGACY,
    NOT_READY,
    PER_THREAD,
    c_driver,
    copy,
    fails_with,
    ok,
    on_thread,
    peek,
    read,
    run_fresh,
    violates,
)

pytestmark = pytest.mark.sim


def test_a_wait_runs_only_what_it_depends_on(new):
    a, b = new.memory(filled_with=0), new.memory(filled_with=0)
    first, second, event = new.stream(True), new.stream(True), new.event()
    runtime.memsetAsync(a, 1, 16, first)
    runtime.eventRecord(event, first)
    runtime.memsetAsync(a, 2, 16, first)
    runtime.memsetAsync(b, 3, 16, second)
    assert peek(a) == {0}
    runtime.eventSynchronize(event)
    assert (peek(a), peek(b)) == ({1}, {0})
    runtime.deviceSynchronize()
    assert (peek(a), peek(b)) == ({2}, {3})


def test_a_race_goes_wrong_even_when_everything_is_waited_for(new):
    shared, result = new.memory(filled_with=1), new.memory()
    copy(result, shared, new.stream())
    runtime.memsetAsync(shared, 2, 16, new.stream())
    runtime.deviceSynchronize()
    assert peek(result) == {2}


@pytest.mark.parametrize("kind", ["blocking", "per-thread", "non-blocking"])
@pytest.mark.parametrize("legacy_first", [True, False])
def test_the_legacy_stream_is_ordered_with_blocking_streams(new, kind, legacy_first):
    other = PER_THREAD if kind == "per-thread" else new.stream(kind == "blocking")
    writer, reader = (LEGACY, other) if legacy_first else (other, LEGACY)
    pointer = new.memory(filled_with=0)
    runtime.memsetAsync(pointer, 1, 16, writer)
    assert read(pointer, stream=reader) == {int(kind != "non-blocking")}


def test_an_event_on_the_legacy_stream_covers_destroyed_blocking_streams(new):
    pointer, event, stream = new.memory(), new.event(), runtime.streamCreate()
    runtime.memsetAsync(pointer, 1, 16, stream)
    runtime.streamDestroy(stream)
    runtime.eventRecord(event, 0)
    runtime.eventSynchronize(event)
    assert peek(pointer) == {1}


def test_each_device_has_its_own_default_stream(new):
    pointer = new.memory(filled_with=0)
    runtime.memsetAsync(pointer, 1, 16, 0)
    with cupy.cuda.Device(1):
        runtime.streamSynchronize(0)
        runtime.deviceSynchronize()
    assert peek(pointer) == {0}


def test_another_devices_stream_takes_copies_but_no_kernels_or_events(new):
    with cupy.cuda.Device(1):
        foreign = cupy.cuda.Stream()
    assert read(new.memory(filled_with=1), stream=foreign.ptr) == {1}
    with fails_with(400):
        runtime.eventRecord(new.event(), foreign.ptr)
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="INVALID_HANDLE"):
        cupy.RawKernel("", "k")((1,), (1,), (), stream=foreign)


def test_a_per_thread_stream_is_private_and_outlives_its_thread(new):
    pointer = new.memory(filled_with=0)
    on_thread(runtime.memsetAsync, pointer, 1, 16, PER_THREAD)
    assert on_thread(read, pointer, 16, PER_THREAD) == read(pointer, 16, PER_THREAD) == {0}
    assert read(pointer) == {1}


def test_per_thread_streams_can_be_the_default():
    code = """
        import threading
        from cuda.bindings import driver
        x = cupy.zeros(4, "u1")
        cupy.cuda.get_current_stream().synchronize()
        thread = threading.Thread(target=x.data.memset_async, args=(7, 4))
        thread.start(); thread.join()
        print(cupy.cuda.get_current_stream().ptr, x.get()[0])
        runtime.deviceSynchronize()
        print(x.get()[0], int(driver.cuStreamGetId(0)[1]) == int(driver.cuStreamGetId(2)[1]))
    """
    env = {
        "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1",
        "CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1",
    }
    assert run_fresh(code, env) == ["2", "0", "7", "True"]


def test_a_handle_is_reused_at_once_but_not_its_id_or_its_order(new):
    pointer, event, old = new.memory(filled_with=0), new.event(), runtime.streamCreate()
    old_id = int(ok(driver.cuStreamGetId(old)))
    runtime.memsetAsync(pointer, 1, 16, old)
    runtime.eventRecord(event, old)
    runtime.streamDestroy(old)
    assert new.stream(True) == old
    assert int(ok(driver.cuStreamGetId(old))) != old_id
    assert read(pointer, stream=old) == {0}
    runtime.eventSynchronize(event)
    assert peek(pointer) == {1}


@pytest.mark.parametrize(
    "use",
    [
        runtime.streamSynchronize,
        runtime.streamIsCapturing,
        runtime.streamDestroy,
        driver.cuStreamGetId,
        lambda stream: cupy.cuda.ExternalStream(stream).record(),
        lambda stream: runtime.streamQuery(stream + 1),
    ],
)
def test_a_dead_stream_stops_the_test(sim, use):
    stream = runtime.streamCreate()
    runtime.streamDestroy(stream)
    with violates(sim, "destroyed or never existed"):
        use(stream)


def test_c_callers_get_stream_ids_and_leave_a_record_of_dead_handles(sim, new):
    def get_id(stream):
        stream_id = ctypes.c_uint64()
        status = c_driver().cuStreamGetId(ctypes.c_void_p(stream), ctypes.byref(stream_id))
        return status, stream_id.value

    dead = runtime.streamCreate()
    for stream in (0, LEGACY, PER_THREAD, dead):
        assert get_id(stream) == (0, int(ok(driver.cuStreamGetId(stream))))
    assert on_thread(get_id, 0) == (201, 0)  # that thread has no context
    runtime.streamDestroy(dead)
    assert get_id(dead) == (400, 0)
    assert "destroyed" in sim.violations.pop()


def test_persistent_polling_counts_as_waiting(new):
    pointer, stream, event = new.memory(), new.stream(), new.event()
    assert runtime.eventQuery(event) == 0
    runtime.memsetAsync(pointer, 1, 16, stream)
    runtime.eventRecord(event, stream)
    assert [runtime.eventQuery(event) for _ in range(3)] == [NOT_READY, NOT_READY, 0]
    assert peek(pointer) == {1}


def test_recording_again_leaves_earlier_waits_alone(new):
    pointer, event = new.memory(filled_with=0), new.event()
    writer, reader = new.stream(), new.stream()
    runtime.memsetAsync(pointer, 1, 16, writer)
    runtime.eventRecord(event, writer)
    assert read(pointer, stream=reader) == {0}
    runtime.streamWaitEvent(reader, event)
    runtime.memsetAsync(pointer, 2, 16, writer)
    runtime.eventRecord(event, writer)
    assert read(pointer, stream=reader) == {1}


def test_events_are_timed_once_complete(new):
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    runtime.memset(new.memory(), 0, 16)
    end.record()
    with fails_with(NOT_READY):
        cupy.cuda.get_elapsed_time(start, end)
    end.synchronize()
    assert 0 < cupy.cuda.get_elapsed_time(start, end) < 60_000
    untimed = cupy.cuda.Event(disable_timing=True)
    untimed.record()
    with fails_with(400):
        cupy.cuda.get_elapsed_time(start, untimed)


def test_a_held_stream_never_finishes_and_holds_up_no_other(sim, new, impatient):
    pointer, held = new.memory(filled_with=0), cupy.cuda.Stream(non_blocking=True)
    runtime.memsetAsync(pointer, 1, 16, held.ptr)
    with sim.hold(held):
        assert not any(held.done for _ in range(10))
        assert read(pointer) == {0}
        with pytest.raises(SimulatorError, match="held"):
            runtime.deviceSynchronize()
    assert read(pointer, stream=held.ptr) == {1}


def test_a_blocked_wait_lets_other_threads_call_and_release(sim, new):
    stream = new.stream()
    hold, order = sim.hold(stream), []

    def release():
        runtime.free(runtime.malloc(16))
        order.append("released")
        hold.release()

    timer = threading.Timer(0.02, release)
    timer.start()
    runtime.streamSynchronize(stream)
    order.append("woke")
    timer.join()
    assert order == ["released", "woke"]


def test_host_functions_run_in_order_on_another_thread(new):
    pointer, stream, seen = new.memory(), cupy.cuda.Stream(), []
    runtime.memsetAsync(pointer, 1, 16, stream.ptr)
    stream.launch_host_func(lambda _: seen.extend([peek(pointer), threading.get_ident()]), None)
    stream.add_callback(lambda *args: seen.append(args), "argument")
    runtime.memsetAsync(pointer, 2, 16, stream.ptr)
    stream.synchronize()
    assert seen[0] == {1}
    assert seen[1] != threading.get_ident()
    assert seen[2] == (stream, 0, "argument")


def test_a_blocked_host_function_does_not_block_a_poll(sim):
    stream, gate = cupy.cuda.Stream(), threading.Event()
    stream.launch_host_func(gate.wait, 30)
    assert not any(stream.done for _ in range(10))
    gate.set()
    stream.synchronize()
    assert stream.done


def test_a_host_function_may_not_call_cuda(sim):
    def misbehave(_):
        with pytest.raises(SimulatorError):
            runtime.getDevice()

    cupy.cuda.Stream.null.launch_host_func(misbehave, None)
    sim.drain()
    assert sim.violations.pop() == "cudaGetDevice called from a host function"


def test_a_queue_that_nobody_waits_for_stays_bounded(new):
    first, other = new.memory(filled_with=0), new.memory()
    runtime.memset(first, 1, 16)
    for _ in range(20_010):
        runtime.memset(other, 1, 16)
    assert peek(first) == {1}


def test_a_query_orders_nothing(new):
    pointer, writer, reader = new.memory(filled_with=0), new.stream(True), new.stream(True)
    runtime.memsetAsync(pointer, 1, 16, writer)
    assert runtime.streamQuery(LEGACY) == NOT_READY
    assert read(pointer, stream=reader) == {0}


def test_the_legacy_stream_is_busy_while_a_blocking_stream_is(sim, new):
    pointer, first, second = new.memory(filled_with=0), new.stream(True), new.stream(True)
    runtime.memsetAsync(new.memory(), 1, 16, new.stream())
    assert runtime.streamQuery(LEGACY) == 0
    runtime.memsetAsync(pointer, 1, 8, first)
    runtime.memsetAsync(pointer + 8, 1, 8, second)
    waits = sim.waits
    assert [runtime.streamQuery(LEGACY) for _ in range(3)] == [NOT_READY, NOT_READY, 0]
    assert (peek(pointer), sim.waits) == ({1}, waits + 1)


def test_a_blocking_stream_answers_for_its_own_work_only(sim, new):
    idle = new.stream(True)
    with sim.hold(LEGACY):
        assert runtime.streamQuery(idle) == 0
        runtime.memsetAsync(new.memory(), 1, 16, idle)
        assert {runtime.streamQuery(idle) for _ in range(5)} == {NOT_READY}


def test_a_stream_waits_for_a_value_and_holds_up_no_host_function(new):
    stream, other, memory, ran = new.stream(), new.stream(), new.memory(filled_with=1), []
    with stalled_by_host(stream):
        runtime.memsetAsync(memory, 2, 16, stream)
        runtime.launchHostFunc(other, ran.append, 7)
        runtime.streamSynchronize(other)
        assert [runtime.streamQuery(stream) for _ in range(5)] == [NOT_READY] * 5
        assert (ran, read(memory, stream=other)) == ([7], {1})
    assert read(memory, stream=stream) == {2}
