"""The host writes pinned memory at once, so no copy may still be reading a block that is reused."""

import random
from contextlib import ExitStack

import cupy
import cupyx
import numpy
import pytest
from cupy.cuda import runtime

import allocator
from tests.support import (
    ForeignGraph,
    KiB,
    MiB,
    empty,
    eventually,
    external_stream,
    in_thread,
    in_threads,
    needs_two_devices,
    new_stream,
    stalled,
    stamp_of,
    stats,
    synchronize,
)

SIZE = 2 * MiB


@pytest.fixture(autouse=True)
def installed():
    allocator.install()


@pytest.fixture(params=["legacy", "per-thread", "blocking", "non-blocking", "external"])
def stream(request):
    with ExitStack() as stack:
        yield {
            "legacy": lambda: cupy.cuda.Stream.null,
            "per-thread": lambda: cupy.cuda.Stream.ptds,
            "blocking": cupy.cuda.Stream,
            "non-blocking": new_stream,
            "external": lambda: stack.enter_context(external_stream()),
        }[request.param]()


def filled(value, size=SIZE):
    array = cupyx.empty_pinned(size, "uint8")
    array[:] = value
    return array


def host():
    return stats(device="host")


def upload(source, target, stream):
    """CuPy's own methods refuse a capturing stream."""
    kind = runtime.memcpyHostToDevice
    runtime.memcpyAsync(target.data.ptr, source.ctypes.data, source.nbytes, kind, stream.ptr)


def test_staged_uploads(stream):
    with stream:
        with stalled(stream):
            arrays = [cupy.asarray(numpy.full(SIZE, value, "uint8")) for value in range(4)]
        assert list(map(stamp_of, arrays)) == [0, 1, 2, 3]


def test_a_staging_buffer_is_reused_whatever_other_streams_do():
    side, target = new_stream(), empty(1)
    with stalled(side), new_stream():
        target.data.memset_async(0, 1, side)
        for value in range(4):
            assert stamp_of(cupy.asarray(numpy.full(SIZE, value, "uint8"))) == value
    assert host().peak_reserved_bytes == SIZE


@pytest.mark.parametrize("size", [4 * KiB, SIZE])
def test_the_programs_own_copy_of_an_array_that_it_drops(stream, size):
    with stream:
        targets = [empty(size) for _ in range(3)]
        with stalled(stream):
            for value, target in enumerate(targets):
                target.set(filled(value, size))
    filled(9, size)
    assert [stamp_of(target, stream) for target in targets] == [0, 1, 2]
    synchronize()
    allocs = host().device_allocs
    for _ in range(3 * SIZE // size):
        filled(9, size)
    assert host().device_allocs == allocs


@pytest.mark.parametrize("through", ["set", "set elsewhere", "raw pointer"])
def test_queued_copies_are_kept_even_past_what_cupys_pool_would_hold(stream, through):
    size, targets = 24 * MiB, [empty(KiB) for _ in range(5)]
    synchronize()
    with new_stream() if through == "set elsewhere" else stream, stalled(stream):
        for value, target in enumerate(targets):
            source = cupyx.empty_pinned(size, "uint8")[:KiB]
            source[:] = value
            upload(source, target, stream) if through == "raw pointer" else target.set(
                source, stream
            )
    assert [stamp_of(target, stream) for target in targets] == [0, 1, 2, 3, 4]


def test_and_so_are_downloads():
    side, source, later = new_stream(), cupy.zeros(KiB, "uint8"), []
    synchronize()
    with stalled(side):
        for _ in range(4):
            source.get(side, out=cupyx.empty_pinned(24 * MiB, "uint8")[:KiB], blocking=False)
            later.append(filled(2, 24 * MiB))
    side.synchronize()
    assert all(array.all() for array in later)


@pytest.mark.parametrize("sizes", [[8 * MiB], [30 * MiB, 3 * MiB, 17 * MiB, 9 * MiB], [MiB]])
def test_a_stream_that_never_touches_the_buffers_does_not_make_them_pile_up(sizes):
    loader, target = new_stream(), empty(KiB)
    with new_stream() as busy, stalled(busy):
        for value, size in enumerate(sizes * (120 // len(sizes))):
            source = cupyx.empty_pinned(size, "uint8")[:KiB]
            source[:] = value
            upload(source, target, loader)
            assert stamp_of(target, loader) == value
            del source
    cupys = sum({1 << (size - 1).bit_length() for size in sizes})
    assert host().peak_reserved_bytes <= cupys + 34 * MiB


def test_a_buffer_that_cupys_pool_would_not_reuse_goes_on_waiting():
    side, target = new_stream(), empty(KiB)
    with stalled(side):
        source = filled(1, 40 * MiB)
        upload(source[:KiB], target, side)
        del source
        for _ in range(4):
            later = filled(2, 20 * MiB)
            upload(later[:KiB], empty(KiB), side)
    assert stamp_of(target, side) == 1


def test_a_graph_keeps_its_buffer_when_others_stop_waiting():
    target, side, source = empty(KiB), new_stream(), filled(7, 20 * MiB)
    with side:
        side.begin_capture()
        upload(source[:KiB], target, side)
        graph = side.end_capture()
    with new_stream() as busy, stalled(busy):
        del source
        for _ in range(5):
            filled(9, 20 * MiB)
    graph.launch(side)
    assert stamp_of(target, side) == 7


def test_a_download_into_an_array_that_is_dropped():
    side, source = new_stream(), cupy.zeros(SIZE, "uint8")
    synchronize()
    with stalled(side):
        source.get(side, out=filled(1), blocking=False)
        later = in_thread(filled, 2)
    side.synchronize()
    assert (later == 2).all()


@needs_two_devices
def test_a_copy_on_another_device():
    with cupy.cuda.Device(1):
        side, target = new_stream(), empty(SIZE)
    with stalled(side):
        with cupy.cuda.Device(1):
            target.set(filled(1), side)
        filled(2)
    with cupy.cuda.Device(1):
        assert stamp_of(target, side) == 1


def test_at_the_limit_a_request_waits_for_the_copy():
    allocator.uninstall()
    allocator.install(pinned_limit=SIZE)
    side, target = new_stream(), empty(SIZE)
    target.set(filled(1), side)
    filled(2)
    array = cupy.asarray(numpy.full(SIZE, 3, "uint8"))
    filled(4)
    assert (stamp_of(target, side), stamp_of(array)) == (1, 3)


def test_a_host_function_may_drop_the_last_reference():
    side, kept = new_stream(), [filled(1)]
    side.launch_host_func(list.clear, kept)
    side.synchronize()
    assert (host().allocated_bytes, host().pending_bytes) == (0, SIZE)


@pytest.mark.parametrize("made", ["before", "inside"])
@pytest.mark.parametrize("dropped", ["inside", "after"])
@pytest.mark.parametrize("foreign", [False, True], ids=["ours", "foreign"])
def test_a_captured_copy_keeps_its_host_buffer(made, dropped, foreign):
    target, side, kept = empty(SIZE), new_stream(), []
    if made == "before":
        kept.append(filled(7))
    with side, ForeignGraph(side) if foreign else allocator.capture(stream=side) as graph:
        kept = kept or [filled(7)]
        upload(kept[0], target, side)
        if dropped == "inside":
            kept.clear()
        elif foreign:
            empty(1)  # Its nodes are read only when it allocates, frees or leaves the stream.
    kept.clear()
    filled(8), allocator.empty_cache(), filled(9)
    graph.launch(side)
    assert stamp_of(target, side) == 7
    graph.close()
    assert eventually(lambda: allocator.empty_cache() or not host().reserved_bytes)


def test_a_graph_keeps_no_other_host_buffer():
    target, unused = empty(SIZE), filled(1)
    with allocator.capture() as graph:
        target.data.memset_async(0, SIZE)
        del unused
    allocator.empty_cache()
    assert host().reserved_bytes == 0
    graph.close()


def test_threads_with_streams_of_their_own():
    def work(index, barrier):
        choose, arrays = random.Random(index), {}
        with new_stream():
            for value in range(40 * index, 40 * index + 40):
                size = choose.choice([600, 40 * KiB, MiB + 1, 2 * MiB + value * KiB])
                if choose.random() < 0.5:
                    arrays[value] = cupy.asarray(numpy.full(size, value, "uint8"))
                else:
                    arrays[value] = empty(size)
                    arrays[value].set(filled(value, size))
                if choose.random() < 0.2:
                    assert {value: stamp_of(array) for value, array in arrays.items()} == {
                        value: value for value in arrays
                    }
                    arrays.clear()
                if choose.random() < 0.05:
                    allocator.empty_cache()
            return [stamp_of(array) - value for value, array in arrays.items()]

    assert not any(map(any, in_threads(3, work)))


@pytest.mark.gpu
def test_a_pipeline_that_drops_its_buffers_gives_numpys_sums():
    rng, streams = numpy.random.default_rng(0), [new_stream(), cupy.cuda.Stream()]
    sums, expected = [], []
    for step in range(60):
        data = rng.integers(0, 1000, int(rng.integers(1, 2 * MiB)))
        with streams[step % 2]:
            buffer, batch = cupyx.empty_like_pinned(data), cupy.empty(data.shape, data.dtype)
            buffer[:] = data
            batch.set(buffer)
            del buffer
            sums.append(cupy.sort(batch).sum() + cupy.asarray(data).sum())
        expected.append(2 * data.sum())
    synchronize()
    assert list(map(int, sums)) == expected


@pytest.mark.gpu
def test_a_captured_kernel_keeps_the_pinned_memory_that_it_reads():
    source = filled(5, SIZE)
    memory = cupy.cuda.UnownedMemory(source.ctypes.data, SIZE, None, runtime.getDevice())
    view = cupy.ndarray(SIZE, "uint8", cupy.cuda.MemoryPointer(memory, 0))
    view + 1  # which compiles the kernel
    with allocator.capture() as graph:
        result = view + 1
    del source
    allocator.empty_cache(), filled(9)
    graph.launch()
    assert (result.get() == 6).all()
