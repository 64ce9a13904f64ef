"""The jobs of `benchmarks.scaling`, in which one operation should cost the same at any size."""

import asyncio
import gc
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import allocator
from allocator._cuda.cupy import cupy
from allocator._sizes import MiB

from . import harness

_REPEATS = 50
_PAGE = 2 * MiB


@dataclass(frozen=True)
class Job:
    title: str
    run: Callable[[Any, int], float]  # given a pool and a size, the seconds for one operation
    size: int  # The job runs at this size and at ten times it.
    options: Mapping[str, Any] = field(default_factory=dict)
    runs_on_cupy: bool = True

    def seconds(self, options: Mapping[str, Any] | None, size: int) -> float:
        with harness.installed(options) as pool:
            return self.run(pool, size)


def _each(count: int, operations: Callable[[], object]) -> float:
    """Time one of `count` operations. The collector is off, as its cost grows under any pool."""
    gc.disable()
    try:
        started = time.perf_counter()
        _made = operations()  # so that dropping it is not timed
        return (time.perf_counter() - started) / count
    finally:
        gc.enable()


def _use_temporary(pool: Any) -> None:
    pool.malloc(MiB).memset_async(0, 512)


def _used_stream(pool: Any) -> Any:
    with cupy.cuda.Stream(non_blocking=True) as stream:
        _use_temporary(pool)
    stream.synchronize()
    return stream


def _captured(pool: Any, stream: Any) -> Any:
    with stream:
        stream.begin_capture()
        _use_temporary(pool)
        return stream.end_capture()


def request_on_a_new_stream(pool: Any, count: int) -> float:
    _others = [_used_stream(pool) for _ in range(count)]
    return _each(_REPEATS, lambda: all(_used_stream(pool) for _ in range(_REPEATS)))


def capture_among_streams(pool: Any, count: int) -> float:
    streams = [_used_stream(pool) for _ in range(count + 1)]
    return _each(_REPEATS, lambda: all(_captured(pool, streams[-1]) for _ in range(_REPEATS)))


def drop_streams(pool: Any, count: int) -> float:
    streams = [_used_stream(pool) for _ in range(count)]
    return _each(count, streams.clear)


def keep_graphs(pool: Any, count: int) -> float:
    stream = cupy.cuda.Stream(non_blocking=True)
    return _each(count, lambda: [_captured(pool, stream) for _ in range(count)])


def end_a_capture(pool: Any, count: int) -> float:
    """Time a capture's end, which scans its nodes. Each kernel reads one of up to 1,000 arrays."""
    arrays = [cupy.empty(100, "float32") for _ in range(min(count, 1000))]
    cupy.negative(arrays[0], arrays[0])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for index in range(count):
            cupy.negative(arrays[index % len(arrays)], arrays[0])
        return _each(count, stream.end_capture)


def _hole_size() -> int:
    """Return a size large enough to hold a whole page, as far as 5,000 still fit the device."""
    total = cupy.cuda.runtime.memGetInfo()[1]
    return min(max(total // 2**13 // _PAGE, 1) * _PAGE, 128 * MiB)


def _blocks_and_spacers(pool: Any, count: int) -> tuple[list[Any], list[Any]]:
    sizes = [_hole_size(), _PAGE] * count
    both = list(map(pool.malloc, sizes))
    return both[::2], both[1::2]


def refill_holes(pool: Any, count: int) -> float:
    blocks, _spacers = _blocks_and_spacers(pool, count)
    size = _hole_size()
    blocks.clear()
    pool.free_all_blocks()
    return _each(count, lambda: [pool.malloc(size) for _ in range(count)])


def make_holes(pool: Any, count: int) -> float:
    blocks, _spacers = _blocks_and_spacers(pool, count)
    return _each(count, blocks.clear)


def make_pools(pool: Any, count: int) -> float:
    return _each(count, lambda: [allocator.mempool(str(n)).malloc(512) for n in range(count)])


def allocate_beside_free_blocks(pool: Any, count: int) -> float:
    # Blocks are cut from this cache, or CuPy's pool would call the driver for each.
    cache = [pool.malloc(MiB) for _ in range(2 * count * 512 // MiB + 1)]
    cache.clear()
    _kept = [pool.malloc(512) for _ in range(2 * count)][::2]
    with cupy.cuda.Stream(non_blocking=True):
        return _each(200, lambda: [pool.malloc(MiB) for _ in range(200)])


def start_successors(pool: Any, count: int) -> float:
    tasks: list[asyncio.Task[None]] = []

    @allocator.mempool("jobs")
    async def job(left: int) -> None:
        if left:
            tasks.append(asyncio.create_task(job(left - 1)))
        await asyncio.sleep(0)
        pool.malloc(512)

    async def main() -> None:
        await job(count - 1)
        while tasks:
            await tasks.pop()

    return _each(count, lambda: asyncio.run(main()))


def run_tasks_at_once(pool: Any, count: int) -> float:
    @allocator.mempool("jobs")
    async def job() -> None:
        await asyncio.sleep(0)
        pool.malloc(512)

    async def main() -> None:
        await asyncio.gather(*(job() for _ in range(count)))

    return _each(count, lambda: asyncio.run(main()))


JOBS = {
    "new-stream": Job("a request on a new stream, n alive", request_on_a_new_stream, 100),
    "capture": Job("a capture, n streams alive", capture_among_streams, 100),
    "drop-streams": Job("dropping one of n streams", drop_streams, 100),
    "graphs": Job("capturing one of n graphs that stay", keep_graphs, 500),
    "small-scan": Job("ending a capture, for one of n nodes", end_a_capture, 10),
    "scan": Job("ending a capture, for one of n nodes", end_a_capture, 1000),
    "large-scan": Job("ending a capture, for one of n nodes", end_a_capture, 10_000),
    "refill-holes": Job(
        "expandable: refilling one of n holes", refill_holes, 500, {"expandable": True}
    ),
    "make-holes": Job(
        "expandable: one of n frees, max_cache=0",
        make_holes,
        500,
        {"expandable": True, "max_cache": 0},
    ),
    "pools": Job("making and using one of n named pools", make_pools, 100, runs_on_cupy=False),
    "free-blocks": Job(
        "a miss, n free blocks on another stream", allocate_beside_free_blocks, 50_000
    ),
    "successors": Job(
        "one of n @pool jobs that start the next", start_successors, 1000, runs_on_cupy=False
    ),
    "tasks": Job("one of n @pool tasks at once", run_tasks_at_once, 10_000, runs_on_cupy=False),
}
