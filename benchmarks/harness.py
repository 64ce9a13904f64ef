"""What the timing benchmarks share: the device, the contenders, and interleaved timing."""

import argparse
import ctypes
import gc
import platform
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from mmap import PAGESIZE
from pathlib import Path
from typing import Any

import allocator
import allocator.sim
from allocator._cli import console, devices
from allocator._clients.cupy import binding
from allocator._cuda.cupy import cupy
from allocator._replay.readers import read_trace
from allocator._replay.trace import Trace

Malloc = Callable[[int], Any]
# Does some work, and returns the seconds that one operation took
Trial = Callable[[], float]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--quick", action="store_true", help="a short, rough run")
    return result


def read_traces(folder: Path | None) -> list[Trace]:
    return [read_trace(path) for path in sorted(folder.glob("*.csv.*"))] if folder else []


def choose_device() -> bool:
    """Says what is being measured, and returns whether the device is simulated."""
    simulated = devices.gpu_or_simulator("1TiB")
    device = f"the {console.SIMULATED}" if simulated else devices.device_name()
    path = "on" if binding.fast_path_is_on() else "off"
    print(f"Python {platform.python_version()}, CuPy {cupy.__version__}, fast path {path}")
    print(f"On {device}\n")
    return simulated


@contextmanager
def installed(options: Mapping[str, Any] | None) -> Iterator[Any]:
    """Install a fresh pool: ours with `options`, or CuPy's own if they are None."""
    previous = cupy.cuda.get_allocator()
    pool = cupy.cuda.MemoryPool() if options is None else allocator.install(**options)
    cupy.cuda.set_allocator(pool.malloc)
    try:
        yield pool
    finally:
        cupy.cuda.runtime.deviceSynchronize()
        gc.collect()
        pool.free_all_blocks()
        allocator.uninstall()
        cupy.cuda.set_allocator(previous)


def cupys_pinned_pool(sizes: list[int]) -> Any:
    """Return a fresh pinned pool of CuPy's, which appends to `sizes` whenever it pins memory."""

    def pin(size: int) -> Any:
        sizes.append(size)
        return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)

    return cupy.cuda.PinnedMemoryPool(pin)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * PAGESIZE


def own_clock() -> Callable[[], float]:
    """Return a clock that leaves out the simulator's time, which would swamp the allocators'."""
    if not allocator.sim.current():
        return time.perf_counter
    from allocator.sim._libcuda import model_seconds

    return lambda: time.perf_counter() - model_seconds()


def driver_calls() -> int:
    simulator = allocator.sim.current()
    return sum(simulator.calls.values()) if simulator else 0


def interleave(trials: Mapping[str, Trial], rounds: int) -> dict[str, float]:
    """Return each trial's best time. The trials take turns, so that noise hits them all alike."""
    best = dict.fromkeys(trials, float("inf"))
    gc.collect()
    for _ in range(rounds):
        for name, trial in trials.items():
            best[name] = min(best[name], trial())
    return best


def nanoseconds(seconds: float) -> str:
    return f"{seconds * 1e9:,.0f} ns"


def floor_malloc() -> Malloc | None:
    """Build floor.c's allocator, or return None without a compiler or the CuPy internals for it."""
    from cupy_backends.cuda import stream
    from cupy_backends.cuda.api import runtime

    if not binding.fast_path_is_on() or "get_stream_ptr" not in stream.__pyx_capi__:
        return None
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("floor.c"), f"{folder}/floor.so"
        include = sysconfig.get_path("include")
        command = ["cc", "-O3", "-shared", "-fPIC", f"-I{include}", str(source), "-o", library]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        make = ctypes.PyDLL(library).floor_allocator
    make.argtypes, make.restype = [ctypes.py_object] * 3, ctypes.py_object
    model = cupy.cuda.MemoryPointer(cupy.cuda.BaseMemory(), 0)
    return make(model, runtime.__pyx_capi__["getDevice"], stream.__pyx_capi__["get_stream_ptr"])


def gpu_peers() -> dict[str, Malloc]:
    """The allocators that need a real GPU, each as CuPy's users would plug it in."""
    peers: dict[str, Malloc] = {}
    runtime = cupy.cuda.runtime
    if runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, runtime.getDevice()):
        peers["CuPy async"] = cupy.cuda.MemoryAsyncPool().malloc
    for name, make in ("PyTorch", _pytorch), ("RMM", _rmm):
        try:
            malloc = make()
            malloc(512)
        except (ImportError, RuntimeError, AssertionError) as error:
            print(f"{name} is left out: {error}")
        else:
            peers[name] = malloc
    return peers


def _pytorch() -> Malloc:
    import torch

    def allocate(size: int, device: int) -> int:
        stream = cupy.cuda.get_current_stream().ptr
        return torch.cuda.caching_allocator_alloc(size, device, stream)

    def free(address: int, device: int) -> None:
        torch.cuda.caching_allocator_delete(address)

    return cupy.cuda.PythonFunctionAllocator(allocate, free).malloc


def _rmm() -> Malloc:
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator

    rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 30)
    return rmm_cupy_allocator
