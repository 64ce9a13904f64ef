"""Time an allocation and its free against CuPy's pool. Stats are always on."""

import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import allocator
import allocator.sim
from allocator._cli import console, devices
from allocator._clients.cupy import binding
from allocator._cuda.cupy import cupy
from allocator._replay.trace import FREE, Trace

from . import around_hits, harness
from .harness import Malloc, Trial, interleave, nanoseconds
from .workloads import workloads

OURS, CUPY, FLOOR = "allocator", "CuPy", "floor"
CALLS = 20_000
LIVE_BLOCKS = 10_000
HISTORY_FRAMES = 20


def one_size(malloc: Malloc) -> Trial:
    def trial() -> float:
        started = time.perf_counter()
        for _ in range(CALLS // 5):
            malloc(4096)
            malloc(4096)
            malloc(4096)
            malloc(4096)
            malloc(4096)
        return (time.perf_counter() - started) / CALLS

    return trial


def random_sizes(malloc: Malloc, live_blocks: int = LIVE_BLOCKS, top: float = 21) -> Trial:
    """Replaces a random live block by one of 512 bytes to 2**top, evenly spread on a log scale."""
    rng = random.Random(0)
    blocks = [malloc(int(2 ** rng.uniform(9, top))) for _ in range(live_blocks)]

    def trial() -> float:
        steps = [(rng.randrange(live_blocks), int(2 ** rng.uniform(9, top))) for _ in range(CALLS)]
        started = time.perf_counter()
        for index, size in steps:
            blocks[index] = malloc(size)
        return (time.perf_counter() - started) / CALLS

    return trial


def inside(context: Callable[[], object], trial: Trial) -> Trial:
    def wrapped() -> float:
        with context():
            return trial()

    return wrapped


def on_a_stream(malloc: Malloc) -> Trial:
    stream = cupy.cuda.Stream(non_blocking=True)
    return inside(lambda: stream, one_size(malloc))


def in_a_capture(malloc: Malloc) -> Trial:
    stream, hits = cupy.cuda.Stream(non_blocking=True), one_size(malloc)

    def trial() -> float:
        with stream:
            stream.begin_capture()
            malloc(4096)
            seconds = hits()
            stream.end_capture()
        return seconds

    return trial


def through_cupy_empty(malloc: Malloc) -> Trial:
    hits = one_size(partial(cupy.empty, dtype=cupy.dtype("uint8")))
    return inside(lambda: cupy.cuda.using_allocator(malloc), hits)


def four_threads(malloc: Malloc) -> Trial:
    def trial() -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: one_size(malloc)(), range(4)))
        return (time.perf_counter() - started) / (4 * CALLS)

    return trial


CASES = {
    "one size": one_size,
    "random sizes, 10,000 live": random_sizes,
    "a non-default stream": on_a_stream,
    "inside a capture": in_a_capture,
    "cupy.empty, end to end": through_cupy_empty,
    "four threads": four_threads,
}
PUBLIC_CASES = "one size", "a non-default stream"


def warm_replay(trace: Trace, malloc: Malloc) -> Trial:
    """Time a replay, charging each driver call at an H200's latency instead of the simulator's."""
    own_clock, simulator = harness.own_clock(), allocator.sim.current()

    def clock() -> float:
        return own_clock() + simulator.driver_seconds

    streams = [cupy.cuda.Stream.null]
    streams += [cupy.cuda.Stream(non_blocking=True) for _ in range(trace.stream_count - 1)]
    events = list(zip(trace.slots, trace.sizes, trace.streams, strict=True))
    allocations = sum(size != FREE for size in trace.sizes)

    def trial() -> float:
        blocks, current = [None] * trace.slot_count, 0
        started = clock()
        for slot, size, stream in events:
            if size == FREE:
                blocks[slot] = None
                continue
            if stream != current:
                streams[current := stream].use()
            blocks[slot] = malloc(size)
        seconds = clock() - started
        streams[0].use()
        return seconds / allocations

    return trial


def contenders(floor: Malloc | None) -> dict[str, Malloc]:
    """Fresh pools, so that no case inherits another's cache."""
    pools = {OURS: allocator.CachingPool().malloc, CUPY: cupy.cuda.MemoryPool().malloc}
    return pools | ({FLOOR: floor} if floor else {})


def row(title: str, best: dict[str, float], peers: list[str]) -> list[str]:
    over_floor = f"{best[OURS] / best[FLOOR]:.2f}x" if FLOOR in best else "-"
    others = [nanoseconds(best[name]) if name in best else "-" for name in peers]
    speed = f"{best[CUPY] / best[OURS]:.2f}x"
    return [title, nanoseconds(best[OURS]), nanoseconds(best[CUPY]), speed, over_floor, *others]


def print_public_path(rounds: int) -> None:
    """Time hits through CuPy's public interface, in a new process: the path is chosen only once."""
    binding._capsules = lambda: (None, None, None)
    devices.gpu_or_simulator("1TiB")
    for case in PUBLIC_CASES:
        trials = {name: CASES[case](malloc) for name, malloc in contenders(None).items()}
        print(*interleave(trials, rounds).values())


def public_rows(peers: list[str], rounds: int) -> list[list[str]]:
    code = f"from benchmarks.speed import print_public_path; print_public_path({rounds})"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    return [
        row(f"public path: {case}", {OURS: float(ours), CUPY: float(cupys)}, peers)
        for case, (ours, cupys) in zip(PUBLIC_CASES, map(str.split, lines), strict=True)
    ]


def compare_pools(traces: dict[str, list[Trace]], peers: dict[str, Malloc], rounds: int) -> None:
    floor, rows = harness.floor_malloc(), []
    for title, case in CASES.items():
        # Only CuPy's pool and this one can be left to allocate under any capture.
        mallocs = contenders(floor) | ({} if case is in_a_capture else peers)
        best = interleave({name: case(malloc) for name, malloc in mallocs.items()}, rounds)
        rows.append(row(title, best, list(peers)))
    rows += public_rows(list(peers), rounds)
    for title, group in traces.items():
        times = [
            interleave({n: warm_replay(trace, m) for n, m in contenders(floor).items()}, rounds)
            for trace in group
        ]
        means = {name: geometric_mean(best[name] for best in times) for name in times[0]}
        rows.append(row(f"{title}, warm: mean", means, list(peers)))
        worst = min(times, key=lambda best: best[CUPY] / best[OURS])
        rows.append(row(f"{title}, warm: worst", worst, list(peers)))
    header = ["", OURS, CUPY, "speed over CuPy", "time over floor", *peers]
    console.print_table("One allocation and its free", header, rows)


def compare_features(rounds: int) -> None:
    hits = one_size(allocator.install().malloc)

    # History has to build a frame object for each new Python frame, so give it one per call.
    through_a_frame = one_size(lambda size: cupy.cuda.alloc(size))

    def deep_in_a_program(history: bool, depth: int = HISTORY_FRAMES) -> float:
        if depth:
            return deep_in_a_program(history, depth - 1)
        allocator.record_history(history, max_frames=HISTORY_FRAMES)
        try:
            return through_a_frame()
        finally:
            allocator.record_history(False)

    trials = {
        "plain": hits,
        "inside a named pool": inside(lambda: allocator.mempool("bench"), hits),
        "inside track()": inside(allocator.track, hits),
        "on": partial(deep_in_a_program, True),
        "off": partial(deep_in_a_program, False),
    }
    best = interleave(trials, rounds)
    best[f"history on, {HISTORY_FRAMES} frames"] = best["plain"] + best.pop("on") - best.pop("off")
    rows = [[name, nanoseconds(t), f"{t / best['plain']:.2f}x"] for name, t in best.items()]
    print()
    console.print_table("A hit of one size", ["", "time", "over plain"], rows)
    allocator.uninstall()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--traces", type=Path, help="a folder of compressed CSV traces")
    arguments = parser.parse_args()
    simulated = harness.choose_device()
    rounds = 2 if arguments.quick else 25

    traces = {"own workloads": workloads()[: 1 if arguments.quick else None]}
    if given := harness.read_traces(arguments.traces):
        traces[f"{len(given)} traces"] = given
    peers = {} if simulated else harness.gpu_peers()
    # On a GPU two warm pools must fit side by side, which few of the traces allow.
    compare_pools(traces if simulated else {}, peers, rounds)
    compare_features(rounds)
    around_hits.compare(simulated, 1 if arguments.quick else 7)


if __name__ == "__main__":
    main()
