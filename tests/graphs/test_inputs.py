"""A graph keeps the blocks that its nodes point at, and no others."""

import gc
import struct
from contextlib import contextmanager
from types import SimpleNamespace

import cupy
import pytest
from cuda.bindings import driver
from cupy.cuda import runtime

import allocator
from tests.internals import captures, state_of
from tests.sim.helpers import launch, ok, word
from tests.support import (
    ForeignGraph,
    GiB,
    MiB,
    copy,
    empty,
    eventually,
    external_stream,
    in_thread,
    needs_two_devices,
    new_stream,
    run_on_device,
    stalled,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

from .conftest import MODES, _anothers, _cupys, _ours

SIZE = 4 * MiB


@contextmanager
def _anothers_with_cupys_stream_inside(mode):
    stream = new_stream()
    with ForeignGraph(stream, MODES[mode]) as graph, stream:
        yield graph


@pytest.fixture(params=[_ours, _cupys, _anothers, _anothers_with_cupys_stream_inside])
def scanned(request):
    """Each way to capture in which the last nodes are seen."""
    return lambda: request.param("relaxed")


def here():
    return cupy.cuda.get_current_stream().ptr


def overwrite_the_cache():
    later = [stamped(SIZE, 99) for _ in range(4)]
    synchronize()
    del later
    allocator.empty_cache()


def bytes_at(address):
    memory = cupy.cuda.UnownedMemory(address, SIZE, None, 0)
    return stamp_of(cupy.ndarray(SIZE, "uint8", cupy.cuda.MemoryPointer(memory, 0)))


def everything_comes_back():
    return eventually(lambda: allocator.empty_cache() or stats().reserved_bytes == 0)


def test_an_input_that_goes_out_of_scope_is_kept_and_its_neighbours_are_not(any_pool, scanned):
    def build():
        _before, x, _after = (stamped(SIZE, value) for value in (1, 2, 3))
        synchronize()
        with scanned() as graph:
            return graph, copy(x, empty(SIZE))

    graph, y = build()
    overwrite_the_cache()
    graph.launch()
    assert stamp_of(y) == 2
    held = SIZE if all(each.uses.is_complete for each in captures.living()) else 3 * SIZE
    assert (stats().graph_bytes, stats().reserved_bytes) == (held, held + SIZE)
    assert (held == SIZE) == isinstance(graph, allocator.Graph | SimpleNamespace)
    graph.close()
    del y
    assert everything_comes_back()


@pytest.mark.parametrize(
    "work",
    [
        lambda x, out: cupy.negative(x, out),
        lambda x, out: cupy.negative(x[::-1], out),
        lambda x, out: cupy.negative(x[-10:], out[:10]),
        lambda x, out: x.reshape(4, -1).T.sum(axis=0, dtype="uint8", out=out[:4]),
        lambda x, out: x.data.copy_from_device_async(x.data + SIZE - 512, 512),
        lambda x, out: (x.data + SIZE - 1).memset_async(2, 1),
    ],
    ids=["ufunc", "reversed", "slice", "reduction", "copy", "fill"],
)
def test_cupys_operations_show_their_inputs(pool, work):
    before, x, after, out = (stamped(SIZE, value) for value in range(1, 5))
    work(x, out)
    with allocator.capture() as graph:
        work(x, out)
    address = x.data.ptr
    del before, x, after
    assert stats().graph_bytes == SIZE
    overwrite_the_cache()
    graph.launch()
    assert bytes_at(address) == 2


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("by", ["kernelParams", "extra"])
@pytest.mark.parametrize("offset", [0, 100, SIZE], ids=["start", "inside", "just past the end"])
def test_a_pointer_is_found_anywhere_in_a_kernels_arguments(any_pool, sim, by, library, offset):
    empty(2 * SIZE)  # so that they lie side by side
    x, _neighbour = stamped(SIZE, 2), stamped(SIZE, 3)
    address, kernel = x.data.ptr, sim.make_kernel([4, 4, 24], library=library)
    with allocator.capture() as graph:
        structure = struct.pack("3Q", 7, 2**64 - 1, address + offset)
        assert launch(kernel, [b"abcd", b"efgh", structure], here(), by) == 0
    del x
    assert stats().graph_bytes == SIZE
    overwrite_the_cache()
    graph.launch()
    assert bytes_at(address) == 2


def test_a_pointer_past_the_end_of_a_small_array_is_not_taken_for_its_neighbours(pool, sim):
    arrays = [empty(100) for _ in range(3)]
    with allocator.capture() as _graph:
        launch(sim.make_kernel([8, 8]), [word(arrays[1].data.ptr + n) for n in (0, 100)], here())
    arrays.clear()
    assert stats().graph_bytes == 512


def test_a_child_graphs_inputs_and_temporaries_are_kept(any_pool, sim):
    x, y, stream = stamped(SIZE, 2), empty(SIZE), new_stream()
    synchronize()
    with stream:
        runtime.streamBeginCapture(stream.ptr)
        copy(copy(x, empty(SIZE)), y, stream)
        child = runtime.streamEndCapture(stream.ptr)
    with allocator.capture() as graph:
        parent = ok(driver.cuStreamGetCaptureInfo(here()))[2]
        node = ok(driver.cuGraphAddChildGraphNode(parent, None, 0, child))
        edges = [] if hasattr(driver, "cuStreamUpdateCaptureDependencies_v2") else [None]
        ok(driver.cuStreamUpdateCaptureDependencies(here(), [node], *edges, 1, 1))
    runtime.graphDestroy(child)
    del x
    sim.drain()
    overwrite_the_cache()
    graph.launch()
    assert stamp_of(y) == 2


@pytest.mark.parametrize("pool_name", [None, "shared"])
def test_a_workspace_made_by_one_graph_outlives_it_for_another(any_pool, pool_name):
    with allocator.capture(pool=pool_name) as first:
        workspace = stamped(SIZE, 5)
    with allocator.capture(pool=pool_name) as second:
        result = copy(workspace, empty(SIZE))
    first.launch()
    synchronize()
    first.close()
    del workspace
    with allocator.capture(pool=pool_name) as third:
        stamped(SIZE, 6)
    third.launch()
    overwrite_the_cache()
    second.launch()
    assert stamp_of(result) == 5
    del second, third, result
    assert everything_comes_back()


def test_a_pools_graphs_still_share_an_output_that_is_dropped(pool):
    graphs = []
    for value in range(5):
        with allocator.capture(pool="shared") as graph:
            output = stamped(SIZE, value)
        graphs.append(graph)
        del output
    assert stats().graph_bytes == SIZE


def test_an_input_is_held_until_its_last_graph_and_launch_are_gone(pool):
    x, results, graphs, stream = stamped(SIZE, 2), [empty(SIZE), empty(SIZE)], [], new_stream()
    for result in results:
        with allocator.capture() as graph:
            copy(x, result)
        graphs.append(graph)
    del x
    graphs[0].close()
    synchronize()
    with stalled(stream):
        graphs[1].launch(stream)
        graphs[1].close()
        assert stamp_of(stamped(SIZE, 9)) == 9
        assert stats().graph_bytes == SIZE
    assert stamp_of(results[1], stream) == 2
    assert eventually(lambda: stats().graph_bytes == 0)


def test_an_input_that_outlives_its_graph_is_freed_as_usual(pool):
    x = empty(SIZE)
    with allocator.capture() as graph:
        copy(x, x)
    graph.close()
    assert eventually(lambda: stats() and not captures.any_graph_lives())
    del x
    assert stats().cached_bytes == SIZE


def test_inputs_of_any_pool_are_kept_and_their_pools_noted(pool):
    def in_pool(name, value, **options):
        with allocator.mempool(name, **options):
            return stamped(SIZE, value)

    inputs = [in_pool("a", 1), in_pool("b", 2, expandable=True), in_pool("unused", 3)]
    with allocator.capture(pool="c") as graph:
        results = [copy(x, empty(SIZE)) for x in inputs[:2]]
        (capture,) = captures.open_now()
    inputs.clear()
    allocator.mempool("a").close()
    in_pool("b", 9)
    overwrite_the_cache()
    graph.launch()
    assert list(map(stamp_of, results)) == [1, 2]
    assert [stats(name).graph_bytes for name in ("b", "unused")] == [SIZE, 0]
    assert {state_of(pool).pool_names[each] for each in capture.pool_ids} == {"a", "b", "c"}


def test_an_input_is_found_where_one_pool_is_the_backing_of_another():
    outer = allocator.CachingPool()
    outer.malloc(4 * SIZE)
    inner = allocator.CachingPool(outer.malloc)
    pointers = [inner.malloc(2 * MiB), outer.malloc(3 * SIZE)]
    allocator.install()
    with allocator.capture() as graph:
        for index in 0, 1:
            pointers[index].memset_async(1, 512)
    pointers.clear()
    assert (inner.used_bytes(), outer.used_bytes()) == (2 * MiB, 2 * MiB + 3 * SIZE)
    graph.close()
    assert eventually(lambda pool=inner: pool.free_all_blocks() or outer.used_bytes() == 0)
    del inner
    gc.collect()
    allocator.empty_cache()  # so that the next collection finds the outer pool


@needs_two_devices
def test_an_input_on_another_device_is_kept(pool):
    with cupy.cuda.Device(1):
        x = stamped(SIZE, 2)
        synchronize()
    y = copy(x, empty(SIZE))
    with allocator.capture() as graph:
        copy(x, y)
    del x
    assert stats(device=1).graph_bytes == SIZE
    del graph
    assert eventually(lambda: stats().graph_bytes == stats(device=1).graph_bytes == 0)


@pytest.mark.parametrize("where", [in_thread, lambda step: step()], ids=["elsewhere", "here"])
def test_of_what_is_dropped_during_the_capture_only_inputs_are_held(any_pool, scanned, where):
    def drop_and_go_on():
        arrays.clear()
        with owner:
            assert [stamp_of(each) for each in [stamped(SIZE, 9), stamped(SIZE, 9)]] == [9, 9]

    with new_stream() as owner:
        arrays = [stamped(SIZE, 2), stamped(SIZE, 3)]
    result = empty(SIZE)
    synchronize()
    with scanned() as graph:
        copy(arrays[0], result)
        where(drop_and_go_on if where is in_thread else arrays.clear)
    assert stats().graph_bytes == SIZE
    overwrite_the_cache()
    graph.launch()
    assert stamp_of(result) == 2
    graph.close()


def test_an_input_that_another_thread_both_makes_and_drops_meanwhile_is_kept(pool):
    def make(value):
        with owner:
            arrays[:] = []
            arrays.append(stamped(SIZE, value))
            owner.synchronize()

    arrays, owner, result = [], new_stream(), empty(SIZE)
    with allocator.capture() as graph:
        in_thread(make, 2)
        copy(arrays[0], result)
        in_thread(make, 9)
    graph.launch()
    assert stamp_of(result) == 2


@pytest.mark.parametrize(("size", "limit", "most"), [(64 * MiB, 0, 320 * MiB), (GiB, GiB, GiB)])
def test_a_thread_that_works_beside_a_capture_reuses_its_temporaries(size, limit, most):
    def work():
        with stream:
            for _ in range(50):
                empty(size)

    allocator.install(limit=limit)
    stream = new_stream()
    with allocator.capture() as _graph:
        in_thread(work)
    assert (stats().graph_bytes, stats().waits) == (0, 0)
    assert stats().peak_reserved_bytes <= most


def test_the_capturing_threads_next_free_ends_the_wait_of_those_temporaries(pool):
    def work():
        with stream:
            empty(SIZE)

    stream = new_stream()
    with allocator.capture():
        temporary = empty(512)
        in_thread(work)
        assert stats().graph_bytes == SIZE
        del temporary
        assert stats().graph_bytes == 512


def test_a_capture_that_fails_holds_nothing(pool):
    def capture():
        arrays = [empty(SIZE), empty(SIZE)]
        with allocator.capture():
            copy(*arrays)
            arrays.clear()
            raise KeyError

    with pytest.raises(KeyError):
        capture()
    assert everything_comes_back()


def test_a_free_scans_another_librarys_capture_whose_stream_stays_current(pool):
    with external_stream() as stream, stream:
        x, unused = stamped(SIZE, 2), empty(SIZE)
        with ForeignGraph(stream) as graph:
            temporary = copy(x, empty(SIZE))
            del unused
            y = copy(temporary, empty(SIZE))
            del temporary
        del x
        assert stats().graph_bytes == 2 * SIZE
        overwrite_the_cache()
        graph.launch()
        assert stamp_of(y) == 2
    graph.close()


def test_each_node_and_each_kernels_layout_is_read_once(pool, sim):
    x, kernel, stream = empty(SIZE), sim.make_kernel([8, 4]), new_stream()
    before = sim.calls.copy()
    with ForeignGraph(stream) as graph, stream:
        for _ in range(1000):
            launch(kernel, [word(x.data.ptr), b"abcd"], stream.ptr)
            empty(512)
    calls = sim.calls - before
    assert (calls["cuGraphKernelNodeGetParams"], calls["cuFuncGetParamInfo"]) == (1000, 3)
    graph.close()


def test_a_graph_with_more_inputs_than_one_batch_keeps_them_all(pool):
    arrays = [empty(512) for _ in range(10_000)]
    with allocator.capture() as _graph:
        for index in range(0, len(arrays), 2):
            arrays[index].data.memset_async(1, 512)
    arrays.clear()
    assert stats().graph_bytes == 5000 * 512


def test_a_held_input_shows_in_snapshots_with_the_line_that_made_it(pool):
    allocator.record_history()
    x = empty(SIZE)
    with allocator.capture() as _graph:
        copy(x, x)
    del x
    ((block,),) = (segment["blocks"] for segment in allocator.memory_snapshot()["segments"])
    assert (block["state"], block["held_for_graph"]) == ("active_pending_free", True)
    assert __file__ in {frame["filename"] for frame in block["frames"]}


@pytest.mark.sim
def test_a_node_that_cannot_be_read_has_every_live_array_held(pool, sim):
    inside, after, result = stamped(SIZE, 1), stamped(SIZE, 2), empty(SIZE)
    with sim.fail("cuGraphMemcpyNodeGetParams", 801, times=4), allocator.capture() as graph:
        copy(inside, result)
        copy(after, result)
        del inside
    del after
    with new_stream():
        assert [stamp_of(each) for each in [stamped(SIZE, 9), stamped(SIZE, 9)]] == [9, 9]
    graph.launch()
    assert (stamp_of(result), stats().graph_bytes) == (2, 2 * SIZE)


@pytest.mark.sim
def test_on_a_driver_before_12_4_all_that_is_freed_inside_is_held_and_the_doctor_says_so():
    printed = run_on_device("""
        sim.driver_version = 12020
        from tests.internals import allocator_checks
        from tests.support import *

        try:
            allocator_checks.a_graph_keeps_its_inputs_and_nothing_else()
        except Exception as skipped:
            print(skipped)
        allocator.install()
        x, unused = empty(4 * MiB), empty(4 * MiB)
        with allocator.capture() as graph:
            x.fill(1)
            del x, unused
        print(stats().graph_bytes // MiB)
    """)
    assert printed == "the driver is older than CUDA 12.4, so keep() each graph's inputs\n8"
