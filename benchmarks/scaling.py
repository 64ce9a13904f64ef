"""How time and host memory grow with the size of the job, and with time."""

import sys
import time
import tracemalloc
from functools import partial

import allocator
from allocator._cli import console
from allocator._cuda.cupy import cupy
from allocator._sizes import format_bytes

from . import harness, speed
from .harness import interleave, nanoseconds, resident_bytes
from .jobs import JOBS

_SMALL_SIZES = 12  # up to 2**12 bytes, so that a million blocks fit any GPU


def time_by_live_blocks(counts: list[int], rounds: int) -> None:
    floor, rows = harness.floor_malloc(), []
    for count in counts:
        trials = {
            name: speed.random_sizes(malloc, count, _SMALL_SIZES)
            for name, malloc in speed.contenders(floor).items()
        }
        rows.append(speed.row(f"{count:,}", interleave(trials, rounds), []))
    header = ["live blocks", speed.OURS, speed.CUPY, "speed over CuPy", "time over floor"]
    console.print_table("Random sizes up to 4 KiB", header, rows)


def bookkeeping(count: int) -> None:
    """Host bytes per live block, beyond the two objects that CuPy needs from any allocator."""
    pool, blocks = allocator.CachingPool(), [None] * count
    pool.malloc(512)
    tracemalloc.start()
    for index in range(count):
        blocks[index] = pool.malloc(512)
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    required = sys.getsizeof(blocks[0]) + sys.getsizeof(cupy.cuda.BaseMemory())
    print(f"Bookkeeping: {used / count - required:.0f} bytes a block, at {count:,} blocks\n")


def host_memory_over_time(operations: int) -> None:
    """Print the growth in resident memory over that many allocations and frees."""
    trial = speed.random_sizes(allocator.CachingPool().malloc)
    trials = operations // (2 * speed.CALLS)
    for _ in range(trials // 20):
        trial()
    before = resident_bytes()
    for _ in range(trials):
        trial()
    growth = format_bytes(resident_bytes() - before)
    print(f"Host memory grew by {growth} over {operations:,} operations")


def time_after_history(sizes: int, streams: int, rounds: int) -> None:
    fresh, aged = allocator.CachingPool(), allocator.CachingPool()
    for size in range(1, sizes + 1):
        aged.malloc(size * 512)
    best = interleave({pool: speed.one_size(pool.malloc) for pool in (fresh, aged)}, rounds)
    print(f"A hit after {sizes:,} other sizes: {best[aged] / best[fresh]:.2f}x a fresh pool's")

    kept, times = [], []
    for _ in range(streams):
        with cupy.cuda.Stream(non_blocking=True):
            started = time.perf_counter()
            kept.append(fresh.malloc(1024))
            times.append(time.perf_counter() - started)
    tenth = streams // 10
    first, last = (sorted(part)[tenth // 2] for part in (times[:tenth], times[-tenth:]))
    print(
        f"A new stream's first miss: {nanoseconds(first)} at first, {nanoseconds(last)} after "
        f"{streams:,} streams, which hold {format_bytes(fresh.total_bytes())}"
    )


def time_by_job_size(names: list[str], shrink: int, rounds: int) -> None:
    def figures(small: float, large: float) -> list[str]:
        return [f"{small * 1e6:,.1f} µs", f"{large * 1e6:,.1f} µs", f"{large / small:.2f}x"]

    rows = []
    for name in names:
        job = JOBS[name]
        small = max(job.size // shrink, 2)
        sizes = small, 10 * small
        row = [name, job.title, f"{sizes[0]:,} and {sizes[1]:,}"]
        for options in [job.options, None] if job.runs_on_cupy else [job.options]:
            job.seconds(options, 2)  # Warm up, or one-time costs would flatter the ratio.
            trials = {str(size): partial(job.seconds, options, size) for size in sizes}
            row += figures(*interleave(trials, rounds).values())
        rows.append(row + ["-"] * 3 * (not job.runs_on_cupy))
    columns = "small", "large", "ratio"
    header = ["row", "operation", "n", *columns, *(f"{speed.CUPY} {each}" for each in columns)]
    console.print_table("One operation, in a job of size n", header, rows, text_columns=2)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=JOBS,
        metavar="ROW",
        help=f"run only these jobs: {', '.join(JOBS)}",
    )
    parser.add_argument("--shrink", type=int, metavar="N", help="make the jobs N times smaller")
    arguments = parser.parse_args()
    quick = arguments.quick
    if arguments.shrink is not None and arguments.shrink < 1:
        parser.error("--shrink must be 1 or more")
    harness.choose_device()
    if not arguments.rows:
        scale, rounds = (100, 2) if quick else (1, 15)
        bookkeeping(10**6 // scale)  # first, since the heap recycles the nodes of earlier pools
        time_by_live_blocks([n for n in (10**3, 10**4, 10**5, 10**6) if n * scale <= 10**6], rounds)
        host_memory_over_time(10**8 // scale)
        time_after_history(10**5 // scale, 10**4 // scale, rounds)
        print()
    shrink = arguments.shrink or (50 if quick else 1)
    time_by_job_size(arguments.rows or list(JOBS), shrink, rounds=1 if quick else 3)


if __name__ == "__main__":
    main()
