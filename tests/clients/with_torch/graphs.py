"""Graphs keep the tensors that they use, whichever library captures."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import allocator
from tests import support
from tests.clients.with_torch.tensors import copy, current, stamp, stamp_of, stamped, tensor
from tests.clients.with_torch.tools import (
    IS_STAND_IN,
    attached,  # noqa: F401
    needs_real_torch,
    reinstall,
)
from tests.internals import driver
from tests.support import ForeignGraph, MiB, eventually, in_thread, stats, synchronize

SIZE = 4 * MiB


@contextmanager
def by_torch(**arguments):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **arguments):
        yield SimpleNamespace(launch=graph.replay)


@contextmanager
def by_torch_on_an_external_stream():
    with (
        support.external_stream() as stream,
        by_torch(stream=torch.cuda.ExternalStream(stream.ptr)) as graph,
    ):
        yield graph


@pytest.fixture(params=[by_torch, by_torch_on_an_external_stream, allocator.capture])
def capture(request):
    return request.param


def through_a_temporary(x):
    return copy(copy(x, tensor(SIZE)), tensor(SIZE))


def check_launches(graph, result, value):
    """Other work between launches neither harms the graph nor is harmed by it."""
    for _ in range(2):
        bystanders = [stamped(SIZE, 9) for _ in range(6)]
        torch.cuda.empty_cache()
        graph.launch()
        assert stamp_of(result) == value
        assert {stamp_of(each) for each in bystanders} == {9}
        stamp(result, 0)


def test_temporaries_and_a_dropped_input_stay_the_graphs(capture):
    x = stamped(SIZE, 1)
    with capture() as graph:
        y = through_a_temporary(x)
    del x
    check_launches(graph, y, 1)
    assert stats().graph_bytes >= 2 * SIZE
    del graph, y
    gc.collect()
    assert eventually(lambda: torch.cuda.empty_cache() or stats().reserved_bytes == 0)


def test_a_capture_that_allocates_nothing_keeps_its_input(capture):
    x, y = stamped(SIZE, 1), tensor(SIZE)
    with capture() as graph:
        copy(x, y)
        del x
    check_launches(graph, y, 1)


def test_another_thread_may_work_in_the_capture_as_autograd_does(capture):
    def backward(stream):
        with torch.cuda.stream(stream):
            return through_a_temporary(through_a_temporary(saved.pop()))

    saved = [stamped(SIZE, 1)]
    with capture() as graph:
        y = in_thread(backward, torch.cuda.current_stream())
    check_launches(graph, y, 1)


def test_an_input_dropped_in_a_capture_that_cannot_be_read_is_held(sim, capture):
    def build():
        x = stamped(SIZE, 1)
        with sim.fail("cuGraphMemcpyNodeGetParams", 801, times=2), capture() as graph:
            y = copy(x, tensor(SIZE))
            del x
        return graph, y

    check_launches(*in_thread(build), 1)  # where the main thread cannot see to the free


@needs_real_torch
def test_backward_allocates_from_the_graphs_memory(capture):
    x = torch.empty(SIZE // 4, device="cuda", requires_grad=True)
    with capture() as graph:
        (x * x * x).backward(torch.empty_like(x))
        stamp(x.grad, 0)  # or the graph would be empty where kernels are skipped
    graph.launch()
    assert stats().allocated_bytes < 3 * SIZE <= stats().graph_bytes
    assert stats().cached_bytes < SIZE


def test_temporaries_are_reused_and_empty_cache_is_silent(capture):
    with capture():
        for _ in range(10):
            stamped(SIZE, 1)
            torch.cuda.empty_cache()
    assert stats().peak_allocated_bytes < 2 * SIZE
    assert stats().skipped_empty_cache == 10


def test_misses_and_frees_on_another_thread_spare_the_capture(capture, expandable):
    def serve_requests():
        with torch.cuda.stream(side):
            for size in range(1, 5):
                tensor(size * SIZE).record_stream(other)
        torch.cuda.empty_cache()

    reinstall(max_cache=0, expandable=expandable)
    x, side, other = stamped(SIZE, 1), torch.cuda.Stream(), torch.cuda.Stream()
    with capture() as graph:
        in_thread(serve_requests)
        y = through_a_temporary(x)
    check_launches(graph, y, 1)


def test_cupy_may_work_inside(capture):
    x = support.stamped(SIZE, 1)
    with capture() as graph, current():
        y = support.copy(support.copy(x, support.empty(SIZE)), support.empty(SIZE))
    del x
    bystanders = [stamped(SIZE, 9) for _ in range(4)]
    graph.launch()
    assert (support.stamp_of(y), {stamp_of(each) for each in bystanders}) == (1, {9})


def test_graphs_share_temporaries_only_in_one_pool():
    def growth(pool):
        before = stats().graph_bytes
        with by_torch(pool=pool) as graph:
            stamped(4 * SIZE, 1)
        graphs.append(graph)
        return (stats().graph_bytes - before) // (4 * SIZE)

    graphs, pool = [], torch.cuda.graph_pool_handle()
    assert [growth(each) for each in (pool, pool, None, pool)] == [1, 0, 1, 0]


def test_running_out_in_a_capture_raises_and_the_program_goes_on(capture, expandable):
    def too_much():
        with capture():
            return stamped(SIZE, 1), tensor(3 * SIZE)

    reinstall(limit=3 * SIZE, expandable=expandable)
    with pytest.raises(torch.OutOfMemoryError, match="capture"):
        too_much()
    gc.collect()
    assert tensor(2 * SIZE).data_ptr()


@pytest.mark.skipif(not IS_STAND_IN, reason="the real one is left on the capture's stream")
def test_a_broken_capture_holds_nothing():
    def broken():
        with by_torch():
            stamped(SIZE, 1)
            synchronize()

    with pytest.raises(RuntimeError, match="previous error during capture"):
        broken()
    gc.collect()
    assert eventually(lambda: torch.cuda.empty_cache() or stats().reserved_bytes == 0)


def test_a_pause_covers_a_graphs_tensors(capture):
    with allocator.mempool("model", expandable=True) as model:
        x = stamped(SIZE, 1)
        with capture() as graph:
            y = through_a_temporary(x)
    del x
    model.pause()
    assert stats().reserved_bytes == 0
    model.resume()
    check_launches(graph, y, 1)


@pytest.mark.parametrize("is_pooled", [True, False])
def test_a_third_librarys_capture_keeps_its_temporaries(is_pooled):
    x = stamped(SIZE, 1)
    tensor(SIZE)  # cache, so that a miss wants a fence
    synchronize()
    with support.external_stream() as external:
        stream = torch.cuda.Stream() if is_pooled else torch.cuda.ExternalStream(external.ptr)
        with torch.cuda.stream(stream), ForeignGraph(current()) as graph:
            y = through_a_temporary(x)
        check_launches(graph, y, 1)
    graph.close()


@pytest.mark.skipif(not IS_STAND_IN, reason="the real one cannot be stopped half way")
def test_nothing_is_fenced_or_released_once_a_capture_is_announced(sim):
    recorded = [tensor(SIZE)]
    recorded[0].record_stream(torch.cuda.Stream())
    tensor(SIZE)
    torch._C.call("begin_pool", 0, 0, 1000)
    with sim.fail("cuEventRecord", 900), sim.fail("cuStreamQuery", 900):
        recorded.clear()
        in_thread(torch.cuda.empty_cache)
    assert stats().reserved_bytes == 2 * SIZE
    torch._C.call("end_pool", 0, 0, 1000)
    torch.cuda.empty_cache()
    assert stats().reserved_bytes == 0


@pytest.mark.skipif(not IS_STAND_IN, reason="the simulated device has no conditional nodes")
def test_the_body_of_a_conditional_node_lasts_as_long_as_its_graph(sim):
    sim.late_destructors = False
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for hook in "end_pool", "begin_pool":
            torch._C.call(hook, 0, *graph._pool)
        with (
            driver.relaxed(),
            torch.cuda.stream(torch.cuda.Stream()),
            ForeignGraph(current()) as body,
        ):
            stamped(SIZE, 1)
    body.close()
    synchronize()
    torch.cuda.empty_cache()
    assert stats().graph_bytes >= SIZE
    del graph
    assert eventually(lambda: torch.cuda.empty_cache() or stats().reserved_bytes == 0)


def test_a_replay_is_refused_while_its_pool_is_paused():
    with allocator.mempool("model", expandable=True) as model:
        weights = stamped(SIZE, 7)
    with by_torch() as graph:
        result = copy(weights, tensor(SIZE))
    model.pause()
    with pytest.raises(RuntimeError, match="pool 'model', which is paused"):
        graph.launch()
    model.resume()
    graph.launch()
    assert stamp_of(result) == 7
