"""Graphs are safe with PyTorch on its own allocator too."""

import cupy
import pytest
import torch
from torch.cuda import memory_reserved

import allocator
from tests import support
from tests.clients.with_torch.tensors import copy, stamp_of, stamped, tensor
from tests.support import MiB, eventually, stats

SIZE = 4 * MiB


@pytest.mark.parametrize("by", ["capture()", "begin_capture()"])
def test_its_temporaries_are_not_given_to_later_tensors(any_pool, by):
    result, stream = tensor(SIZE), support.new_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)), stream:
        if by == "capture()":
            with allocator.capture(stream) as graph:
                copy(stamped(SIZE, 1), result)
        else:
            stream.begin_capture()
            copy(stamped(SIZE, 1), result)
            graph = stream.end_capture()
        later = [stamped(SIZE, 9) for _ in range(3)]
        graph.launch()
        assert [stamp_of(each) for each in (result, *later)] == [1, 9, 9, 9]
    del graph, later, result
    support.synchronize()
    assert eventually(lambda: stats() and not (torch.cuda.empty_cache() or memory_reserved()))


def test_capture_makes_its_stream_pytorchs_current_one(pool):
    result = stamped(SIZE, 1)
    with allocator.capture() as graph:
        copy(stamped(SIZE, 2), result)
    assert stamp_of(result) == 1
    graph.launch()
    assert stamp_of(result) == 2


def test_its_capture_of_cupys_work_holds_only_inputs_and_heeds_a_pause(pool):
    with allocator.mempool("model", expandable=True) as model:
        weights = support.stamped(SIZE, 7)
    unrelated, graph = support.empty(SIZE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        result = support.copy(weights, support.empty(SIZE))
    del weights, unrelated
    assert stats().graph_bytes == SIZE
    model.pause()
    with pytest.raises(RuntimeError, match="pool 'model', which is paused"):
        graph.replay()
    model.resume()
    graph.replay()
    assert support.stamp_of(result) == 7
