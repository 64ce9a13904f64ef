"""The behaviours of CUDA that the allocator's design depends on."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager

from .. import _core, sim
from .._cli.devices import stalled
from .._cuda import driver, streams
from .._cuda.cupy import cupy, runtime
from .._cuda.events import Event
from .._cuda.libraries import bindings
from .._device.waiting import poll
from .tools import Skipped, expect

_WAIT = 5  # seconds

_CAPTURE_IMPLICIT = 906  # CUDA_ERROR_STREAM_CAPTURE_IMPLICIT


def _device() -> int:
    return int(runtime.getDevice())


def _watch(stream: int) -> Callable[[], bool]:
    """Return a function that tells whether the graph now being captured is gone."""
    capture, gone = streams.capture_on(stream), set[int]()
    _core.watch_graph(stream)

    def is_gone() -> bool:
        _core.collect_gone_graphs(gone)
        return capture in gone

    return is_gone


def a_stalled_stream_waits_and_then_goes_on() -> None:
    """Most other checks rely on `stalled()`, so it is checked first."""
    stream = cupy.cuda.Stream(non_blocking=True)
    with stalled(stream.ptr):
        expect(not poll(lambda: stream.done, 0.05), "it did not wait")
    expect(poll(lambda: stream.done, _WAIT), "it never went on")


def allocations_are_aligned() -> None:
    blocks = [cupy.cuda.Memory(size) for size in (512, 1536, 2 << 20)]
    expect(all(block.ptr % 256 == 0 for block in blocks), "an address is not a multiple of 256")


def running_out_of_memory_is_not_sticky() -> None:
    try:
        cupy.cuda.Memory(4 * driver.total_bytes(_device()))
    except runtime.CUDARuntimeError as error:
        expect(error.status == driver.OUT_OF_MEMORY, f"the error was {error}")
    else:
        raise Skipped("this system lets a program allocate more than the device has")
    cupy.cuda.Memory(512)


def an_event_outlives_its_stream() -> None:
    handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    with stalled(handle):
        event = Event(_device(), handle)
        runtime.streamDestroy(handle)
        expect(not event.done(), "it was complete while the stream's work was not")
    expect(poll(event.done, _WAIT), "it never completed")


def _legacy_is_idle() -> bool:
    return not bindings.cuStreamQuery(streams.LEGACY)[0]


def _expect_legacy_busy_during(stall: AbstractContextManager[None]) -> None:
    """Fences rely on a legacy query covering other streams, which CUDA does not document."""
    runtime.deviceSynchronize()
    with stall:
        expect(not poll(_legacy_is_idle, 0.05), "the legacy stream said that it was idle")
    expect(poll(_legacy_is_idle, _WAIT), "the legacy stream never became idle")


@contextmanager
def _stalled_on_another_thread(then_exit: bool) -> Iterator[None]:
    with ThreadPoolExecutor(1) as elsewhere, ExitStack() as stall:
        elsewhere.submit(stall.enter_context, stalled(streams.PER_THREAD)).result()
        if then_exit:
            deadline = time.monotonic() + _WAIT
            elsewhere.shutdown()
            if time.monotonic() > deadline:
                raise Skipped("a thread's exit waits for its stream, so no work is left")
        yield


def a_legacy_query_covers_blocking_streams() -> None:
    stream = cupy.cuda.Stream()
    _expect_legacy_busy_during(stalled(stream.ptr))


def a_legacy_query_covers_the_per_thread_stream() -> None:
    _expect_legacy_busy_during(stalled(streams.PER_THREAD))


def a_legacy_query_covers_another_threads_stream() -> None:
    _expect_legacy_busy_during(_stalled_on_another_thread(then_exit=False))


def a_legacy_query_covers_an_ended_threads_stream() -> None:
    _expect_legacy_busy_during(_stalled_on_another_thread(then_exit=True))


def the_legacy_stream_waits_for_per_thread_streams() -> None:
    with stalled(streams.PER_THREAD):
        event = Event(_device(), 0)
        expect(not poll(event.done, 0.05), "an event there passed a per-thread stream's work")
    expect(poll(event.done, _WAIT), "the event never completed")


def a_blocking_streams_event_follows_the_legacy_streams_work() -> None:
    stream = cupy.cuda.Stream()
    with stalled(streams.LEGACY):
        event = Event(_device(), stream.ptr)
        expect(not poll(event.done, 0.05), "it passed that work")
    expect(poll(event.done, _WAIT), "the event never completed")


def querying_the_legacy_stream_ties_no_streams_together() -> None:
    busy, other = cupy.cuda.Stream(), cupy.cuda.Stream()
    with stalled(busy.ptr):
        runtime.streamQuery(streams.LEGACY)
        expect(poll(Event(_device(), other.ptr).done, _WAIT), "one then waited for another")


def stream_ids_do_not_repeat() -> None:
    ids = set()
    for _ in range(8):
        stream = cupy.cuda.Stream()
        ids.add(streams.stream_id(stream.ptr))
        expect(streams.device_of(stream.ptr) == _device(), "a stream is on the wrong device")
        del stream
    expect(len(ids) == 8, "two streams had the same id")


def a_forked_stream_reports_its_capture() -> None:
    origin, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    origin.begin_capture()
    side.wait_event(origin.record())
    keys = streams.capture_on(origin.ptr), streams.capture_on(side.ptr)
    origin.wait_event(side.record())
    origin.end_capture()
    expect(keys[0] and keys[0] == keys[1], f"the capture ids were {keys}")
    expect(not streams.capture_on(side.ptr), "it still reported one afterwards")


def asking_the_legacy_stream_spares_a_capture() -> None:
    stream = cupy.cuda.Stream()
    stream.begin_capture()
    reported = bindings.cuStreamIsCapturing(streams.LEGACY)[0] == _CAPTURE_IMPLICIT
    stream.end_capture()
    expect(reported, "it did not report a blocking stream's capture")


def relaxed_mode_spares_a_global_capture() -> None:
    device, stream = _device(), cupy.cuda.Stream(non_blocking=True)
    other = cupy.cuda.Stream(non_blocking=True)
    earlier = Event(device, stream.ptr)

    def grow() -> object:
        with driver.relaxed(device):
            runtime.memGetInfo()
            earlier.done()
            Event(device, other.ptr).done()
            streams.stream_id(other.ptr)
            return cupy.cuda.Memory(2 << 20)

    stream.begin_capture(runtime.streamCaptureModeGlobal)
    try:
        with ThreadPoolExecutor(1) as elsewhere:
            held = [grow(), elsewhere.submit(grow).result()]
    finally:
        stream.end_capture()
    held.clear()


def a_relaxed_free_spares_a_global_capture() -> None:
    if (simulator := sim.current()) and simulator.strict:
        raise Skipped("CUDA does not promise it, so the strict simulated device forbids it")
    stream, segment = cupy.cuda.Stream(non_blocking=True), runtime.malloc(2 << 20)
    stream.begin_capture(runtime.streamCaptureModeGlobal)
    try:
        with driver.relaxed(_device()):
            runtime.free(segment)
    finally:
        stream.end_capture()


def capture_ids_count_up_by_one() -> None:
    first, second = _core.capture_nothing(), _core.capture_nothing()
    expect(second == first + 1, f"they were {first} and {second}")


def a_user_object_lasts_as_long_as_the_launch() -> None:
    stream, block = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Memory(512)
    stream.begin_capture()
    is_gone = _watch(stream.ptr)
    runtime.memsetAsync(block.ptr, 1, 512, stream.ptr)
    graph = stream.end_capture()
    graph.upload(stream)
    with stalled(stream.ptr):
        graph.launch(stream)
        del graph
        expect(not poll(is_gone, 0.05), "it ended while a launch was pending")
    stream.synchronize()
    expect(poll(is_gone, _WAIT), "it never ended")


def a_broken_capture_ends_its_user_object() -> None:
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    is_gone = _watch(stream.ptr)
    for forbidden in stream.synchronize, stream.end_capture:
        try:
            forbidden()
        except runtime.CUDARuntimeError:
            continue
        raise AssertionError("synchronising a capturing stream did not break its capture")
    expect(poll(is_gone, _WAIT), "it never ended")


CHECKS = [
    a_stalled_stream_waits_and_then_goes_on,
    allocations_are_aligned,
    running_out_of_memory_is_not_sticky,
    an_event_outlives_its_stream,
    a_legacy_query_covers_blocking_streams,
    a_legacy_query_covers_the_per_thread_stream,
    a_legacy_query_covers_another_threads_stream,
    a_legacy_query_covers_an_ended_threads_stream,
    the_legacy_stream_waits_for_per_thread_streams,
    a_blocking_streams_event_follows_the_legacy_streams_work,
    querying_the_legacy_stream_ties_no_streams_together,
    stream_ids_do_not_repeat,
    a_forked_stream_reports_its_capture,
    asking_the_legacy_stream_spares_a_capture,
    relaxed_mode_spares_a_global_capture,
    a_relaxed_free_spares_a_global_capture,
    capture_ids_count_up_by_one,
    a_user_object_lasts_as_long_as_the_launch,
    a_broken_capture_ends_its_user_object,
]
