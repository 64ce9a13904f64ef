"""Real kernels, compared with the same work on the CPU."""

import copy

import cupy
import pytest
import torch
from torch.testing import assert_close

import allocator
from tests.clients.with_torch.tools import (
    attached,  # noqa: F401
)
from tests.support import MiB, stats

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


def random(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def models():
    torch.manual_seed(0)
    layers = torch.nn.Linear(256, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 8)
    on_host = torch.nn.Sequential(*layers).double()
    return on_host, copy.deepcopy(on_host).cuda()


def train(model, x):
    model.zero_grad(set_to_none=True)
    model(x).square().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.01 * parameter.grad


def bystanders():
    return [torch.full((size,), 7.0, device="cuda") for size in (512, MiB // 8, MiB) * 4]


def assert_intact(tensors):
    assert all(bool((each == 7).all()) for each in tensors)


def test_training_beside_cupy_on_several_streams():
    (on_host, model), streams = models(), [torch.cuda.current_stream(), torch.cuda.Stream()]
    for step in range(12):
        x, stream = random(100 + 300 * (step % 5), 256), streams[step % 2]
        stream.wait_stream(streams[1 - step % 2])
        with torch.cuda.stream(stream), allocator.mempool(f"pool {step % 3}"):
            train(model, x.cuda())
        train(on_host, x)
        assert int(cupy.ones(step * MiB + 1, "uint8").sum()) == step * MiB + 1
        if step % 4 == 3:
            torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert_close(model.cpu().state_dict(), on_host.state_dict())


def test_a_training_step_in_pytorchs_graph():
    (on_host, model), x = models(), random(512, 256)
    graph, static, side = torch.cuda.CUDAGraph(), x.cuda(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(model, static)
    with torch.cuda.graph(graph, stream=side):
        train(model, static)
    del static
    train(on_host, x)
    for _ in range(3):
        others = bystanders()
        graph.replay()
        train(on_host, x)
        assert_intact(others)
    assert_close(
        {name: each.cpu() for name, each in model.state_dict().items()}, on_host.state_dict()
    )


def test_its_operations_inside_capture():
    def step(x):
        return (x @ x.T + 1).tanh() * 2

    host = random(512, 512) / 100
    x = host.cuda()
    step(x)
    with allocator.capture() as graph:
        y = step(x)
    del x
    for _ in range(3):
        y.zero_()
        others = bystanders()
        graph.launch()
        assert_close(y.cpu(), step(host))
        assert_intact(others)


def test_dlpack_in_both_directions():
    tensor = torch.from_dlpack(cupy.arange(MiB, dtype="float64"))
    array = cupy.from_dlpack(torch.arange(MiB, dtype=torch.float64, device="cuda"))
    assert stats().allocated_bytes == 16 * MiB
    others = bystanders()
    torch.cuda.empty_cache()
    assert float(tensor.sum()) == float(array.sum()) == MiB * (MiB - 1) / 2
    del tensor, array, others
    assert stats().allocated_bytes == 0


def test_a_recorded_tensor_is_read_whole_by_a_slow_stream():
    x, side = torch.ones(16 * MiB, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        y = x * 2
    x.record_stream(side)
    del x
    torch.full((16 * MiB,), 9.0, device="cuda")
    side.synchronize()
    assert bool((y == 2).all())
