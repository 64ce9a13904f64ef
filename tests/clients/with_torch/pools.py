"""Tensors obey what arrays do."""

import asyncio
import gc
import signal
import time

import pytest
import torch

import allocator
from tests.clients.with_torch.tensors import stamp_of, stamped, tensor
from tests.clients.with_torch.tools import (
    IS_STAND_IN,
    attached,  # noqa: F401
    needs_real_torch,
    reinstall,
)
from tests.support import GiB, MiB, empty, external_stream, in_thread, needs_two_devices, stats


def test_either_library_reuses_what_the_other_has_freed():
    address = empty(8 * MiB).data.ptr
    x = tensor(8 * MiB)
    assert (x.data_ptr(), stats().allocated_bytes) == (address, 8 * MiB)
    del x
    assert (empty(8 * MiB).data.ptr, stats().misses) == (address, 1)


def test_an_empty_tensor_takes_nothing():
    assert (tensor(0).data_ptr(), stats().reserved_bytes) == (0, 0)


def test_every_tensor_is_found_again_whatever_the_order():
    tensors = dict(enumerate(tensor(512 * (1 + i % 3)) for i in range(1009)))
    for i in range(1009):
        del tensors[i * 389 % 1009]
    assert (stats().allocations, stats().allocated_bytes) == (0, 0)


@needs_two_devices
def test_a_tensor_counts_on_its_own_device():
    x = tensor(4 * MiB, "cuda:1")
    assert [stats(device=index).allocated_bytes for index in (0, 1)] == [0, x.nbytes]


def test_contexts_nest_and_apply_to_their_own_thread():
    tensor(512)  # so that a context which is overlooked would find a hit
    with allocator.mempool("outer"):
        kept = [tensor(512), tensor(512)]
        with allocator.mempool("inner"):
            kept += [tensor(512), in_thread(tensor, 512)]
        kept.append(tensor(512))
    kept.append(tensor(512))
    assert [stats(name).allocations for name in ("outer", "inner", "default")] == [3, 1, 2]


def test_a_context_follows_its_task():
    async def work(name):
        kept = []
        with allocator.mempool(name):
            for _ in range(3):
                await asyncio.sleep(0)
                kept.append(tensor(512))
        return kept

    async def together():
        return await asyncio.gather(work("a"), work("b"), work("default"))

    kept = asyncio.run(together())
    assert [stats(name).allocations for name in ("a", "b", "default")] == list(map(len, kept))


def test_history_names_the_line_of_a_hit_and_of_a_miss():
    allocator.record_history()
    kept = [torch.empty(512, dtype=torch.uint8, device="cuda") for _ in range(3)]
    (holder,) = allocator.holders()
    assert (holder.filename, holder.blocks) == (__file__, len(kept))


def test_running_out_raises_pytorchs_error_with_our_explanation():
    with allocator.mempool("small", limit=8 * MiB):
        kept = stamped(6 * MiB, 1)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            tensor(6 * MiB)
        for part in "CUDA out of memory.", "6,291,456", "pool 'small'", "What would help":
            assert part in str(caught.value)
        assert (stamp_of(kept), tensor(MiB).nbytes) == (1, MiB)
    with pytest.raises(torch.OutOfMemoryError):
        tensor(2**62 + 1)


def test_recovery_collects_tensors_and_releases_cupys_cache(expandable):
    reinstall(limit=32 * MiB, expandable=expandable)
    allocator.on_oom(torch.cuda.empty_cache)
    with allocator.mempool("arrays"):
        empty(12 * MiB)
    cycle = [tensor(12 * MiB)]
    cycle.append(cycle)
    del cycle
    assert tensor(30 * MiB).data_ptr()


def test_any_other_error_is_a_runtime_error():
    with allocator.mempool("strict", limit=8 * MiB, fail_on_cache_limit_hit=True, expandable=False):
        tensor(4 * MiB)
        with pytest.raises(RuntimeError, match=r"CacheLimitError: .* pool 'strict'") as caught:
            tensor(6 * MiB)
    assert type(caught.value) is RuntimeError


@pytest.mark.skipif(not IS_STAND_IN, reason="a simulated call would be interrupted instead")
def test_ctrl_c_in_a_miss_is_not_swallowed(expandable):
    def fall_back():
        try:
            tensor(6 * MiB)
        except RuntimeError:
            time.sleep(0)

    reinstall(limit=8 * MiB, expandable=expandable)
    allocator.on_oom(lambda: kept and signal.raise_signal(signal.SIGINT))
    kept = [tensor(6 * MiB)]
    with pytest.raises(KeyboardInterrupt):
        fall_back()


def test_the_memory_fraction_is_the_limit():
    torch.cuda.set_per_process_memory_fraction(0.0)
    with pytest.raises(torch.OutOfMemoryError):
        tensor(512)
    torch.cuda.set_per_process_memory_fraction(0.001)
    with pytest.raises(allocator.OutOfMemoryError) as caught:
        empty(GiB)
    assert caught.value.limit == caught.value.device_total_bytes // 1000


@pytest.mark.parametrize("package", [torch.cuda, torch.accelerator])
def test_empty_cache_is_ours_and_silent_in_a_pool(package):
    if not hasattr(package, "empty_cache"):
        pytest.skip("needs PyTorch 2.9")
    tensor(8 * MiB)
    with allocator.mempool("busy"):
        package.empty_cache()
    assert (stats().cached_bytes, stats().skipped_empty_cache) == (8 * MiB, 1)
    package.empty_cache()
    assert stats().reserved_bytes == 0


def test_the_autotuner_learns_how_far_it_is_below_the_peak():
    kept = tensor(2 * MiB)
    with allocator.mempool("other"):
        tensor(6 * MiB)
    assert torch.cuda.memory_allocated() == torch.cuda.memory_allocated(device=0) == kept.nbytes
    assert torch.cuda.max_memory_allocated() == 8 * MiB


def test_a_free_keeps_to_max_cache(expandable):
    reinstall(max_cache=0, expandable=expandable)
    tensor(8 * MiB)
    assert stats().reserved_bytes == 0


def test_tensors_that_fit_a_reserve_call_no_driver():
    with allocator.mempool("model", reserve=32 * MiB):
        calls = stats("model").device_allocs
        kept = [tensor(size) for size in (512, 4 * MiB, 20 * MiB)]
    assert (stats("model").allocations, stats("model").device_allocs) == (len(kept), calls)
    del kept
    torch.cuda.empty_cache()
    assert stats("model").reserved_bytes == 32 * MiB


def test_a_pause_keeps_tensors_and_refuses_new_ones():
    model = allocator.mempool("model", expandable=True)
    with model, torch.cuda.stream(torch.cuda.Stream()):
        kept, dropped = stamped(8 * MiB, 3), tensor(8 * MiB)
        tensor(8 * MiB)  # cache, which must not serve a hit
    model.pause()
    assert stats().reserved_bytes == 0
    del dropped
    with pytest.raises(RuntimeError, match="paused"), model:
        tensor(8 * MiB)
    model.resume()
    assert (stamp_of(kept), stats().allocated_bytes) == (3, 8 * MiB)


def test_it_outlives_uninstall_and_follows_the_next_install():
    before = stamped(4 * MiB, 1)
    allocator.uninstall()
    between = stamped(4 * MiB, 2)
    tensor(4 * MiB)
    allocator.install()
    after = stamped(4 * MiB, 3)
    assert stats().allocations == 1
    assert [stamp_of(each) for each in (before, between, after)] == [1, 2, 3]


@needs_real_torch
def test_backward_uses_the_default_pool():
    with allocator.mempool("forward"):
        x = torch.empty(MiB, device="cuda", requires_grad=True)
        (x * x).backward(torch.empty_like(x))
    assert (stats("forward").allocated_bytes, stats("default").allocated_bytes) == (4 * MiB,) * 2


@needs_real_torch
@pytest.mark.filterwarnings("ignore")
def test_torch_compile_leaves_the_slow_path_alone(monkeypatch):
    @torch.compiler.disable(recursive=False)
    def outside(x):
        with torch.cuda.stream(torch.cuda.ExternalStream(external.ptr)):
            x.record_stream(torch.cuda.Stream())
            return torch.empty_like(x)

    @torch.compile(backend="eager")
    def step(x):
        return outside(x)

    frames, files = torch._dynamo.convert_frame, set()
    compile_frame = frames._compile
    monkeypatch.setattr(
        frames,
        "_compile",
        lambda code, *rest, **named: (
            files.add(code.co_filename) or compile_frame(code, *rest, **named)
        ),
    )
    with external_stream() as external:
        step(tensor(4 * MiB))
    torch.compiler.reset()
    gc.collect()
    gc.freeze()  # what it has imported
    assert __file__ in files
    assert not [name for name in files if name.startswith(allocator.__path__[0])]
