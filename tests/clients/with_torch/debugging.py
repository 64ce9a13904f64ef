"""Tensors in debug mode."""

import sys

import pytest
import torch

import allocator
from tests.clients.with_torch.tensors import copy, stamp_of, stamped, tensor
from tests.clients.with_torch.tools import attached, reinstall  # noqa: F401
from tests.debug.tools import damage, read, write


@pytest.fixture(autouse=True)
def debugged(attached, expandable):  # noqa: F811
    reinstall(debug=True, expandable=expandable)
    yield
    allocator.verify()


def test_an_overrun_and_a_late_write():
    address = (kept := tensor(1000)).data_ptr()
    assert read(address, 1000) == {0xFF}
    write(address + 1000)
    assert damage().offset == 1000
    line = sys._getframe().f_lineno + 1
    del kept
    write(address)
    assert damage().freed_at.startswith(f"{__file__}:{line} ")


def test_a_graph_stays_right_and_its_overrun_is_found():
    source, result, graph = stamped(1000, 3), tensor(1000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        copy(source, temporary := tensor(1000))
        copy(temporary, result)
        write(temporary.data_ptr() - 1, stream=torch.cuda.current_stream().cuda_stream)
        del temporary, source
    allocator.verify()
    graph.replay()
    assert damage().offset == -1
    assert stamp_of(result) == 3
