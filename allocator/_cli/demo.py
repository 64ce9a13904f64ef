"""Run a few CuPy programs on this allocator and on CuPy's own pool."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._cuda.cupy import cupy
from .._sizes import format_bytes
from . import console
from .demo_programs import PROGRAMS, bystander_after_replay

_TIMING_ROUNDS = 7
_REQUESTS_PER_ROUND = 20_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sim", action="store_true", help="use the simulator even with a GPU")


def main(arguments: argparse.Namespace) -> int:
    from .. import sim
    from . import devices

    if arguments.sim:
        sim.install("80GiB")
    if devices.gpu_or_simulator():
        print(f"{'' if arguments.sim else 'No GPU found. '}Using the {console.SIMULATED}.\n")
    else:
        print(f"Using {devices.device_name()}.\n")

    pools = {"CuPy's pool": _cupy_pool, "allocator": _our_pool}
    rows = [
        [title, name, *_measure(program, use_pool), _held_beside_a_job(program, use_pool)]
        for title, program in PROGRAMS.items()
        for name, use_pool in pools.items()
    ]
    header = ["program", "pool", "requests", "each", "in use", "held, idle", "held, busy"]
    console.print_table("The same programs on both", header, rows, text_columns=2)
    print("Time is the pool's own: the program's requests and frees, repeated on a warm cache.")
    print("Memory is the peak. On the busy device, another stream runs a job throughout.\n")

    rows = []
    for name, use_pool in pools.items():
        with use_pool():
            spoiled = bystander_after_replay()
        rows.append([name, f"{spoiled:,} bytes overwritten" if spoiled else "intact"])
    title = "Capture a graph with a temporary, make a new array, launch the graph"
    console.print_table(title, ["pool", "the new array"], rows, text_columns=2)
    return 0


@contextmanager
def _cupy_pool() -> Iterator[Any]:
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool
    cupy.cuda.runtime.deviceSynchronize()
    pool.free_all_blocks()


@contextmanager
def _our_pool() -> Iterator[Any]:
    from .._api.installation import install, uninstall

    try:
        yield install()
    finally:
        uninstall()


def _measure(program: Callable[[], None], use_pool: Callable[[], Any]) -> list[str]:
    requests: list[tuple[int, int]] = []  # an identity, and a size or 0 for a free
    peaks = [0, 0]

    with use_pool() as pool:

        class Watch(cupy.cuda.MemoryHook):  # type: ignore[misc, name-defined]
            def malloc_postprocess(self, size: int, pmem_id: int, **_: int) -> None:
                requests.append((pmem_id, size))
                peaks[:] = map(max, peaks, (pool.used_bytes(), pool.total_bytes()))

            def free_postprocess(self, pmem_id: int, **_: int) -> None:
                requests.append((pmem_id, 0))

        with Watch():
            program()
        cupy.cuda.runtime.deviceSynchronize()
        allocations = sum(1 for _, size in requests if size)
        repeated = requests * max(1, _REQUESTS_PER_ROUND // len(requests))
        seconds = min(_time(pool.malloc, repeated) for _ in range(_TIMING_ROUNDS))
    each = seconds / (allocations * len(repeated) / len(requests))
    return [f"{allocations:,}", f"{each * 1e9:,.0f} ns", *map(format_bytes, peaks)]


def _held_beside_a_job(program: Callable[[], None], use_pool: Callable[[], Any]) -> str:
    """The bytes held beside a busy stream. Nothing is released then, so the end is the peak."""
    from .devices import stalled

    background = cupy.cuda.Stream(non_blocking=True)
    with use_pool() as pool, stalled(background.ptr):
        program()
        return format_bytes(pool.total_bytes())


def _time(malloc: Callable[[int], Any], requests: list[tuple[int, int]]) -> float:
    blocks: dict[int, Any] = {}
    started = time.perf_counter()
    for identity, size in requests:
        blocks[identity] = malloc(size) if size else None
    return time.perf_counter() - started
