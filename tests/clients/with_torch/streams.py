"""A tensor's memory moves, or goes back, only once PyTorch's streams are done with it."""

import cupy
import pytest
import torch
from cupy.cuda import runtime

import allocator
from tests import support
from tests.clients.with_torch.tensors import copy, stamp_of, stamped, tensor
from tests.clients.with_torch.tools import (
    EARLY_STREAM,
    attached,  # noqa: F401
    needs_real_torch,
    reinstall,
    stalled,
)
from tests.internals import core, torch_streams
from tests.support import MiB, eventually, in_thread, stats, synchronize

SIZE = 8 * MiB


@pytest.fixture(params=["its own", "unannounced", "CuPy's", "external"])
def side(request):
    """A stream of each kind that PyTorch may work on."""
    if request.param == "CuPy's":
        owner = support.new_stream()
        yield torch.cuda.ExternalStream(owner.ptr)
    elif request.param == "external":
        with support.external_stream() as owner:
            yield torch.cuda.ExternalStream(owner.ptr)
    elif request.param == "unannounced":  # as when C++ code takes one
        handle = torch.cuda.Stream(priority=-1).cuda_stream
        core.end_stream(handle)
        yield torch.cuda.ExternalStream(handle)
    else:
        yield torch.cuda.Stream()


def disturb():
    """Asks for memory in every way that could take, move or release a dropped tensor's."""
    with support.new_stream():
        support.stamped(SIZE, 9)
    with torch.cuda.stream(torch.cuda.Stream()):
        stamped(SIZE, 9)
    stamped(3 * SIZE, 9)


@pytest.mark.parametrize("max_cache", [None, 0])
def test_a_busy_streams_cache_stays_where_it_is(side, expandable, max_cache):
    reinstall(expandable=expandable, max_cache=max_cache, max_wait=0)
    with stalled(side), torch.cuda.stream(side):
        result = copy(stamped(SIZE, 1), tensor(SIZE))
        in_thread(disturb)
    synchronize()
    assert stamp_of(result) == 1


@pytest.mark.parametrize("is_early", [True, False])
def test_a_stream_that_only_reads_is_fenced(expandable, is_early):
    reinstall(expandable=expandable, max_cache=0, max_wait=0)
    reader = EARLY_STREAM if is_early else torch.cuda.Stream(priority=-1)
    x, result = stamped(SIZE, 1), tensor(SIZE)
    others = [support.new_stream() for _ in range(40)]  # so that it is not among the recent
    for stream in others:
        with stream:
            support.empty(512)
    synchronize()
    with stalled(reader):
        runtime.memcpyAsync(result.data_ptr(), x.data_ptr(), SIZE, 3, reader.cuda_stream)
        del x
        with others[0]:
            support.stamped(SIZE, 9)
    runtime.streamSynchronize(reader.cuda_stream)
    assert stamp_of(result) == 1


@pytest.mark.parametrize("side", ["its own", "unannounced"], indirect=True)
def test_an_idle_streams_cache_serves_another(side):
    with torch.cuda.stream(side):
        stamped(SIZE, 1)
    synchronize()
    support.empty(SIZE)
    assert stats().peak_reserved_bytes == SIZE


@pytest.mark.parametrize("record", [torch.Tensor.record_stream, allocator.record_stream])
def test_a_recorded_stream_delays_reuse(side, record):
    x, result = [stamped(SIZE, 1)], tensor(SIZE)
    synchronize()
    with stalled(side):
        with torch.cuda.stream(side):
            copy(x[0], result)
        record(x[0], side)
        in_thread(x.clear)
        stamped(SIZE, 9)
        assert stats().pending_bytes == SIZE
    synchronize()
    assert stamp_of(result) == 1
    torch.cuda.empty_cache()
    assert stats().reserved_bytes == SIZE


@pytest.mark.parametrize("side", ["its own", "unannounced"], indirect=True)
def test_a_recorded_tensor_comes_back_beside_a_busy_stream(side):
    with stalled(torch.cuda.Stream()):
        for _ in range(20):
            tensor(SIZE).record_stream(side)
            runtime.streamSynchronize(side.cuda_stream)
        assert stats().peak_reserved_bytes <= 2 * SIZE


def test_the_default_stream_can_be_recorded():
    default, result = torch.cuda.current_stream(), tensor(SIZE)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = stamped(SIZE, 1)
    synchronize()
    with stalled(default):
        copy(x, result)
        x.record_stream(default)
        del x
        with torch.cuda.stream(side):
            stamp_of(stamped(SIZE, 9))
    assert stamp_of(result) == 1


def test_a_tensor_may_outlive_its_streams():
    def work():
        with (
            support.external_stream() as own,
            support.external_stream() as other,
            torch.cuda.stream(torch.cuda.ExternalStream(own.ptr)),
        ):
            kept = stamped(SIZE, 1)
            tensor(SIZE).record_stream(torch.cuda.ExternalStream(other.ptr))
        del kept
        tensor(SIZE)

    in_thread(work)  # The main thread would see to each free at once.
    assert eventually(lambda: torch.cuda.empty_cache() or stats().reserved_bytes == 0)


def test_finding_its_streams_leaves_their_turn_alone():
    before = [torch.cuda.Stream().cuda_stream for _ in range(32)]
    torch_streams()._pooled.cache_clear()
    assert set(before) <= torch_streams()._pooled(0)
    assert [torch.cuda.Stream().cuda_stream for _ in range(32)] == before


@needs_real_torch
def test_recording_a_view_of_an_array_delays_the_array():
    array, side = support.empty(SIZE), torch.cuda.Stream()
    torch.from_dlpack(array[MiB:]).record_stream(side)
    view = cupy.from_dlpack(tensor(SIZE))
    allocator.record_stream(view, side)
    with stalled(side):
        del array, view
        assert stats().pending_bytes == 2 * SIZE
