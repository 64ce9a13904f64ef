"""Pinned host memory: a request from the cache, and the memory held, against CuPy's pool."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import allocator
from allocator._cli import console
from allocator._cuda.cupy import cupy
from allocator._sizes import MiB, format_bytes

from . import harness

# Each step's arrays are live together, and dropped before the next.
Steps = list[list[int]]

KiB = 1 << 10
_LOOP = "for _ in range(count): allocate(size)"


def workloads(scale: int) -> dict[str, Steps]:
    choose = random.Random(0)
    return {
        "one large array": [[160 * scale]],
        "two batches of one size": [[9 * scale, 9 * scale]] * 50,
        "two batches of random sizes": [
            [choose.randrange(scale, 32 * scale) for _ in range(2)] for _ in range(200)
        ],
        "an array that grows by 1%": [[int(8 * scale * 1.01**step)] for step in range(200)],
    }


def held(steps: Steps, ours: bool) -> tuple[int, int]:
    """The most bytes held, and how often memory was pinned."""
    pinned: list[int] = []
    with harness.installed({"pinned": ours}):
        pool = cupy.get_default_pinned_memory_pool() if ours else harness.cupys_pinned_pool(pinned)
        for sizes in steps:
            list(map(pool.malloc, sizes))
        if ours:
            stats = allocator.memory_stats(device="host")
            return stats.peak_reserved_bytes, stats.device_allocs
    return sum(pinned), len(pinned)


def time_requests(malloc: Callable[[int], Any], size: int, staged: bool, count: int) -> float:
    """A staging buffer is asked for from `asarray`'s module, so the loop runs there."""
    caller = cupy.asarray.__globals__ if staged else {}
    names = {"allocate": cupy.cuda.alloc_pinned_memory, "size": size, "count": count}
    loop = compile(_LOOP, "<benchmark>", "exec")
    cupy.cuda.set_pinned_memory_allocator(malloc)
    clock = harness.own_clock()
    started = clock()
    exec(loop, caller, names)
    seconds = clock() - started
    cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
    return seconds / count


def main() -> None:
    quick = harness.parser(__doc__).parse_args().quick
    simulated = harness.choose_device()

    rows = []
    with harness.installed({}):
        pools = {
            "ours": cupy.get_default_pinned_memory_pool(),
            "CuPy": cupy.cuda.PinnedMemoryPool(),
        }
        for staged, size in (True, 4 * KiB), (True, 8 * MiB), (False, 4 * KiB), (False, 8 * MiB):
            trials = {
                name: partial(time_requests, pool.malloc, size, staged, 200 if quick else 5000)
                for name, pool in pools.items()
            }
            ours, theirs = harness.interleave(trials, 2 if quick else 9).values()
            name = f"{'a staging buffer' if staged else 'a pinned array'} of {format_bytes(size)}"
            rows.append([name, *map(harness.nanoseconds, (ours, theirs)), f"{ours / theirs:.2f}"])
    console.print_table("One allocation and its free", ["", "ours", "CuPy", "ratio"], rows)
    if simulated:
        print(
            "The simulated driver's time is left out. A large array adds one query of a stream.\n"
        )

    rows = []
    for name, steps in workloads(MiB if quick else 64 * MiB if simulated else 8 * MiB).items():
        live = max(map(sum, steps))
        (ours, our_calls), (theirs, their_calls) = held(steps, True), held(steps, False)
        ratios = f"{ours / live:.2f}", f"{theirs / live:.2f}"
        rows.append([name, format_bytes(live), *ratios, f"{our_calls} / {their_calls}"])
    console.print_table(
        "Peak held over live", ["", "live", "ours", "CuPy", "cudaHostAlloc calls"], rows
    )


if __name__ == "__main__":
    main()
