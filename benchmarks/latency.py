"""How long a server's requests take while another stream is busy, against CuPy's pool.

A request allocates 1 to 512 MiB on one of four streams, fills it, waits for that stream, and
frees it. A fifth stream runs one 50 ms job after another.
"""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from allocator import sim
from allocator._cli import console
from allocator._cuda.cupy import cupy
from allocator._sizes import MiB, format_bytes

from . import harness

POOLS: dict[str, dict[str, Any] | None] = {
    "default": {},
    "max_wait=0": {"max_wait": 0},
    "expandable": {"expandable": True},
    "CuPy": None,
}
_STREAMS = 4
_JOB_SECONDS = 0.05
_SLOW_SECONDS = 0.02

_SPIN = """
extern "C" __global__ void spin(unsigned long long nanoseconds)
{
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds);
}
"""

# Runs one job on a stream, and returns once it is done
BackgroundJob = Callable[[Any], None]


class Served(NamedTuple):
    seconds: float
    held_bytes: int


def background_job() -> BackgroundJob:
    """Return a job whose kernel has one thread, leaving the rest of the GPU to the requests."""
    simulator = sim.current()
    spin = None if simulator else cupy.RawKernel(_SPIN, "spin")

    def job(stream: Any) -> None:
        if spin:
            with stream:
                spin((1,), (1,), (cupy.uint64(_JOB_SECONDS * 1e9),))
        elif simulator:
            with simulator.hold(stream):
                time.sleep(_JOB_SECONDS)
        stream.synchronize()

    return job


@contextmanager
def busy_stream(job: BackgroundJob) -> Iterator[None]:
    stream, stop = cupy.cuda.Stream(non_blocking=True), threading.Event()

    def run() -> None:
        while not stop.is_set():
            job(stream)

    with ThreadPoolExecutor(1) as executor:
        running = executor.submit(run)
        try:
            time.sleep(_JOB_SECONDS / 5)  # so that the first request finds it busy
            yield
        finally:
            stop.set()
        running.result()


def request(stream: Any, size: int) -> None:
    with stream:
        array = cupy.empty(size, "uint8")
        array.fill(1)
        stream.synchronize()


def serve(pool: Any, count: int, job: BackgroundJob) -> list[Served]:
    rng, served = random.Random(0), []
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(_STREAMS)]
    with busy_stream(job):
        for _ in range(count):
            stream, size = rng.choice(streams), rng.randint(MiB, 512 * MiB)
            started = time.perf_counter()
            request(stream, size)
            served.append(Served(time.perf_counter() - started, pool.total_bytes()))
    return served


def row(name: str, served: list[Served]) -> list[str]:
    times = sorted(each.seconds for each in served)
    ranks = (times[math.ceil(share * len(times)) - 1] for share in (0.5, 0.99, 1))
    return [
        name,
        *(f"{seconds * 1e3:,.2f} ms" for seconds in ranks),
        f"{sum(seconds > _SLOW_SECONDS for seconds in times):,}",
        format_bytes(max(each.held_bytes for each in served)),
        format_bytes(served[-1].held_bytes),
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--pools", nargs="+", choices=POOLS, default=list(POOLS), help="run only these"
    )
    arguments = parser.parse_args()
    harness.choose_device()
    warm_up, timed = (400, 200) if arguments.quick else (20_000, 2000)

    job = background_job()
    with harness.installed(None):  # Compile and load the kernels before any pool is timed.
        job(cupy.cuda.Stream.null)
        request(cupy.cuda.Stream.null, MiB)
    cold, warm = [], []
    for name in arguments.pools:
        with harness.installed(POOLS[name]) as pool:
            served = serve(pool, warm_up + timed, job)
        cold.append(row(name, served[:timed]))
        warm.append(row(name, served[warm_up:]))

    slow = f"over {_SLOW_SECONDS * 1e3:g} ms"
    header = ["", "p50", "p99", "worst", slow, "most held", "held at the end"]
    console.print_table(f"The first {timed:,} requests, beside a busy stream", header, cold)
    print()
    console.print_table(f"{timed:,} requests after a warm-up of {warm_up:,}", header, warm)


if __name__ == "__main__":
    main()
