"""The programs of `benchmarks.whole_programs`: plain CuPy, which knows nothing of any pool.

Each returns a number that depends on its arrays. No array is used on two streams, and a stream
outlives its work, so every allocator can run them.
"""

import random
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from allocator._cuda.cupy import cupy
from allocator._sizes import MiB

_TASKS_IN_FLIGHT = 8
_HOST_SECONDS = 0.002


class Application(NamedTuple):
    run: Callable[[random.Random, int], float]  # takes a source of sizes and a step count
    steps: int


def _array(rng: random.Random, least_bytes: int, most_bytes: int) -> Any:
    return cupy.full(rng.randint(least_bytes, most_bytes) // 4, rng.random(), "float32")


def _relax(x: Any, times: int = 1) -> Any:
    """Run three kernels, with three new arrays, each time. The result still depends on `x`."""
    for _ in range(times):
        x = (x + 0.001) * 0.9999 - 0.0005
    return x


def launch_bound(rng: random.Random, steps: int) -> float:
    return float(_relax(_array(rng, 4096, 4096), steps).max())


def launch_bound_on_two_streams(rng: random.Random, steps: int) -> float:
    streams, states = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], []
    for stream in streams:
        with stream:
            states.append(_array(rng, 4096, 4096))
    for step in range(steps):
        with streams[step % 2]:
            states[step % 2] = _relax(states[step % 2])
    return sum(_read(stream, states.pop(0)) for stream in streams)


def _read(stream: Any, array: Any) -> float:
    with stream:
        return float(array.max())


def stream_per_task(rng: random.Random, steps: int) -> float:
    def finish_oldest() -> float:
        stream, result = tasks.popleft()
        value = _read(stream, result)
        del result  # before its stream, on which the asynchronous pool frees it
        return value

    tasks: deque[tuple[Any, Any]] = deque()
    total = 0.0
    for _ in range(steps):
        if len(tasks) == _TASKS_IN_FLIGHT:
            total += finish_oldest()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            tasks.append((stream, _relax(_array(rng, MiB, 16 * MiB), 2)))
    return total + sum(finish_oldest() for _ in range(len(tasks)))


def four_threads(rng: random.Random, steps: int) -> float:
    def serve(seed: float) -> float:
        own = random.Random(seed)
        with cupy.cuda.Stream(non_blocking=True):
            return sum(float(_relax(_array(own, MiB, 32 * MiB), 2).max()) for _ in range(steps))

    with ThreadPoolExecutor(4) as threads:
        return sum(threads.map(serve, [rng.random() for _ in range(4)]))


def host_beside_device(rng: random.Random, steps: int) -> float:
    """The host prepares each batch while the device works on the last, unless a pool waits."""
    results = []
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(steps):
            ready = time.perf_counter() + _HOST_SECONDS
            while time.perf_counter() < ready:
                pass
            results.append(_relax(_array(rng, 32 * MiB, 256 * MiB), 6).max())
        return sum(map(float, results))


def sizes_that_vary(rng: random.Random, steps: int) -> float:
    """Image pyramids, with the last few thumbnails kept. The host never waits until the end."""
    thumbnails: deque[Any] = deque(maxlen=16)
    total = cupy.zeros((), "float32")
    for _ in range(steps):
        shape = rng.randrange(64, 1000) * 8, rng.randrange(64, 1000) * 8
        image = _relax(cupy.full(shape, rng.random(), "float32"))
        for _ in range(3):
            image = (image[::2, ::2] + image[1::2, 1::2]) / 2
        thumbnails.append(image)
        total += thumbnails[0].max()
    return float(total)


APPLICATIONS = {
    "launch-bound": Application(launch_bound, 3000),
    "launch-bound, two streams": Application(launch_bound_on_two_streams, 3000),
    "a stream per task": Application(stream_per_task, 500),
    "four threads": Application(four_threads, 100),
    "host work beside device work": Application(host_beside_device, 40),
    "sizes that vary": Application(sizes_that_vary, 300),
}
