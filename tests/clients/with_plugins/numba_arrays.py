import pickle

import cupy
import numpy
import pytest
from cuda import core
from cuda.bindings import driver
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

import allocator
from tests.support import (
    MiB,
    copy,
    empty,
    external_stream,
    in_thread,
    needs_two_devices,
    new_stream,
    stalled,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

SIZE = 4 * MiB


def filled(value):
    array = cuda.to_device(numpy.full(SIZE, value, "uint8"))
    synchronize()
    return array


def address(array):
    return array.__cuda_array_interface__["data"][0]


def read_later(source, target, handle):
    """Through the driver, so that nothing hears of the stream's use."""
    assert not driver.cuMemcpyDtoDAsync(target.data.ptr, address(source), SIZE, handle)[0]


def test_arrays_follow_contexts_stats_and_history():
    allocator.record_history()
    with allocator.mempool("a"):
        array = cuda.to_device(numpy.arange(1000))
    view = array[10:]
    del array
    assert (stats("a").requested_bytes, stats("default").reserved_bytes) == (8000, 0)
    assert [(holder.filename, holder.pool) for holder in allocator.holders()] == [(__file__, "a")]
    assert view.copy_to_host().tolist() == list(range(10, 1000))
    del view
    assert stats().allocations == 0
    allocator.mempool("a").trim()
    actions = [event["action"] for event in allocator.memory_snapshot()["device_traces"][0]]
    assert actions == ["segment_alloc", "alloc", "free_requested", "free_completed", "segment_free"]


def test_either_library_reuses_what_the_other_freed():
    first = empty(SIZE).data.ptr
    assert address(cuda.device_array(SIZE, "uint8")) == first
    with new_stream():
        assert empty(SIZE).data.ptr == first
    assert stats().device_allocs == 1


def test_a_loop_is_served_from_the_cache():
    for _ in range(30):
        cuda.device_array(SIZE, "uint8")
    assert (stats().hits, stats().reserved_bytes) == (29, SIZE)


def test_limits_and_the_error():
    cupy.get_default_memory_pool().set_limit(3 * SIZE)
    kept = filled(1)
    empty(SIZE)
    assert cuda.current_context().get_memory_info() == (2 * SIZE, 3 * SIZE)
    with pytest.raises(CudaAPIError, match="What would help") as caught:
        cuda.device_array(3 * SIZE, "uint8")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, allocator.OutOfMemoryError)
    assert (error.code, error.msg, error.allocated_bytes) == (2, str(error), kept.nbytes)


def test_a_free_keeps_to_max_cache():
    allocator.uninstall()
    allocator.install(max_cache=0)
    filled(1)
    assert stats().reserved_bytes == 0


def test_no_bytes():
    assert cuda.current_context().memalloc(0).device_pointer_value is None


def test_new_memory_is_out_of_use_on_every_stream():
    target = empty(SIZE)
    with stalled(cupy.cuda.Stream.null):
        copy(source := stamped(SIZE, 1), target)
        dropped = source.data.ptr
        del source
        assert address(cuda.device_array(SIZE, "uint8")) != dropped


@pytest.fixture(params=["numba", "cupy", "external", "cuda.core", "per-thread"])
def stream(request):
    """Numba's or cuda.core's object for a stream."""
    if request.param == "external":
        with external_stream() as owner:
            yield cuda.external_stream(owner.ptr)
    elif request.param == "cupy":
        yield cuda.external_stream((owner := new_stream()).ptr)
    elif request.param == "cuda.core":
        (device := core.Device()).set_current()
        yield device.create_stream()
    else:
        yield cuda.stream() if request.param == "numba" else cuda.per_thread_default_stream()


def test_a_freed_array_waits_for_the_stream_that_reads_it(stream):
    handle, source, target = int(stream.handle), filled(1), empty(SIZE)
    blocking, dropped = cupy.cuda.Stream(), address(source)
    with stalled(handle):
        with stalled(blocking):  # A fence takes this one's event for the legacy stream's.
            stamp(empty(1), 0, blocking)
            read_later(source, target, handle)
            del source
        blocking.synchronize()
        later = cuda.device_array(SIZE, "uint8"), empty(SIZE)
        assert dropped not in map(address, later)
    synchronize()
    assert stamp_of(target) == 1
    allocator.empty_cache()
    assert stats().pending_bytes == 0


def test_record_stream_covers_a_stream_that_numba_never_saw():
    source, target = filled(1), empty(SIZE)
    with external_stream() as stream:
        with stalled(stream):
            read_later(source, target, stream.ptr)
            allocator.record_stream(source, stream)
            del source
            assert stats().pending_bytes == SIZE
        filled(2)
    assert stamp_of(target) == 1


def test_a_dropped_streams_work_still_counts():
    stream, source, target = cuda.stream(), filled(1), empty(SIZE)
    with stalled(handle := int(stream.handle)):
        read_later(source, target, handle)
        del stream, source
        assert stats().pending_bytes == SIZE
    filled(2)
    assert stamp_of(target) == 1


def test_beside_an_untracked_stream_the_pool_stays_small():
    with external_stream() as owner:
        stream = cuda.external_stream(owner.ptr)
        for _ in range(50):
            cuda.device_array(SIZE, "uint8", stream=stream)
        del stream
    assert stats().peak_reserved_bytes <= 10 * SIZE
    allocator.empty_cache()
    for _ in range(3):
        cuda.device_array(SIZE, "uint8")
    assert stats().reserved_bytes == SIZE


def test_arrays_do_not_wait_for_a_job_that_was_queued_before_them():
    with stalled(job := new_stream()):
        stamp(empty(1), 1, job)
        for _ in range(30):
            cuda.device_array(SIZE, "uint8")
        assert stats().peak_reserved_bytes <= 3 * SIZE


def test_a_graph_keeps_an_array_that_it_reads():
    source, target = cupy.asarray(filled(3)), empty(SIZE)
    with allocator.capture() as graph:
        copy(source, target)
    del source
    filled(4), allocator.empty_cache()
    graph.launch()
    assert stamp_of(target) == 3


def test_arrays_pause_with_their_pool():
    with allocator.mempool("a", expandable=True) as pool:
        kept, dropped = filled(1), filled(2)
    pool.pause(keep=True)
    del dropped
    pool.resume()
    assert (kept.copy_to_host()[-1], stats("a").allocated_bytes) == (1, SIZE)


def test_a_host_function_may_drop_the_last_reference():
    side, kept = new_stream(), [filled(1)]
    side.launch_host_func(list.clear, kept)
    side.synchronize()
    assert stats().allocations == 0


@needs_two_devices
def test_another_thread_on_another_device():
    def work():
        with cuda.gpus[1]:
            return cuda.device_array(SIZE, "uint8")

    array = in_thread(work)
    assert (stats(device=1).allocated_bytes, stats().allocated_bytes) == (array.nbytes, 0)


def test_it_outlives_uninstall_and_follows_the_next_install():
    before = filled(1)
    allocator.uninstall()
    meanwhile = filled(2)
    allocator.install()
    after = filled(3)
    assert stats().allocated_bytes == SIZE
    assert [array.copy_to_host()[-1] for array in (before, meanwhile, after)] == [1, 2, 3]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::numba.core.errors.NumbaPerformanceWarning")
def test_kernels_whose_inputs_are_dropped_at_once():
    @cuda.jit
    def add(source, total):
        index = cuda.grid(1)  # Numba cannot compile `:=` here.
        if index < total.size:
            total[index] += source[index]

    stream, total = cuda.stream(), cuda.to_device(numpy.zeros(MiB))
    for step in range(40):
        add[MiB // 256, 256, stream](cuda.to_device(numpy.full(MiB, step * 1.0), stream), total)
        cupy.full(MiB, -1.0)
    stream.synchronize()
    assert (total.copy_to_host() == sum(range(40))).all()


@pytest.mark.gpu
def test_an_ipc_handle_has_the_arrays_offset():
    first, second = cuda.device_array(64), cuda.device_array(64)
    assert second.gpu_data.context.get_ipc_handle(second.gpu_data).offset == first.nbytes


def test_closing_is_refused_and_changes_nothing():
    array, context = filled(7), int(driver.cuCtxGetCurrent()[1])
    for close in cuda.close, cuda.get_current_device().reset:
        with pytest.raises(RuntimeError, match="would destroy the CUDA context"):
            close()
    assert int(driver.cuCtxGetCurrent()[1]) == context
    in_thread(cuda.close)
    assert (array.copy_to_host() == 7).all()
