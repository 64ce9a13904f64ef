"""The allocators of `benchmarks.whole_programs`, each as CuPy's allocator and starting empty.

Each yields a function that gives the most that it has held from the driver. That is read from
the allocator's own count, since sampling would miss peaks and slow the program.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import allocator
from allocator._cuda.cupy import cupy
from allocator._sizes import MiB

from . import harness

PeakBytes = Callable[[], int]
_DRIVER_PAGE = 2 * MiB


@contextmanager
def _ours(**options: Any) -> Iterator[PeakBytes]:
    with harness.installed(options):
        yield lambda: allocator.memory_stats().peak_reserved_bytes


@contextmanager
def _plugged_in(malloc: harness.Malloc, empty_cache: Callable[[], object]) -> Iterator[None]:
    previous = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(malloc)  # `using_allocator` would not reach other threads
    try:
        yield
    finally:
        cupy.cuda.set_allocator(previous)
        cupy.cuda.runtime.deviceSynchronize()
        empty_cache()


@contextmanager
def _cupys_pool() -> Iterator[PeakBytes]:
    """CuPy's pool gives nothing back until the device is full, so its peak is all it asked for.

    The other pools ask for whole pages. CuPy's leaves the rounding to the driver, which gives an
    allocation over 1 MiB pages of its own and packs the smaller ones.
    """
    sizes: list[int] = []

    def from_driver(size: int) -> Any:
        sizes.append(size)
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    def peak() -> int:
        large, small = [size for size in sizes if size > MiB], [s for s in sizes if s <= MiB]
        return sum(size + -size % _DRIVER_PAGE for size in [*large, sum(small)])

    pool = cupy.cuda.MemoryPool(from_driver)
    with _plugged_in(pool.malloc, pool.free_all_blocks):
        yield peak


@contextmanager
def _cudas_pool() -> Iterator[PeakBytes]:
    """CUDA's pool, set to keep its cache. `MemoryAsyncPool` would add two queries to a request."""
    runtime = cupy.cuda.runtime
    pool, high = (
        runtime.deviceGetMemPool(runtime.getDevice()),
        runtime.cudaMemPoolAttrReservedMemHigh,
    )
    runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, 2**64 - 1)
    runtime.memPoolSetAttribute(pool, high, 0)
    with _plugged_in(cupy.cuda.malloc_async, partial(runtime.memPoolTrimTo, pool, 0)):
        yield partial(runtime.memPoolGetAttribute, pool, high)


@contextmanager
def _pytorchs_pool() -> Iterator[PeakBytes]:
    """PyTorch's pool, bypassing `caching_allocator_alloc`, which adds microseconds of checks."""
    import torch

    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete
    current_stream = cupy.cuda.get_current_stream
    adapter = cupy.cuda.PythonFunctionAllocator(
        lambda size, device: allocate(size, current_stream().ptr),
        lambda address, device: free(address),
    )
    with _plugged_in(adapter.malloc, torch.cuda.empty_cache):
        yield torch.cuda.max_memory_reserved


CUPY, CONTROL, PYTORCH = "CuPy", "CuPy again", "PyTorch"
OURS = {"default": _ours, "expandable": partial(_ours, expandable=True)}
GPU_ONLY = {"CUDA async": _cudas_pool, PYTORCH: _pytorchs_pool}
CONTENDERS = {CUPY: _cupys_pool, **OURS, **GPU_ONLY, CONTROL: _cupys_pool}
