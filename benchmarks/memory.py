"""Replay traces on the simulated device, and compare the memory held with CuPy's and PyTorch's."""

import argparse
import csv
import gc
import json
import os
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean, median_high
from typing import Any
from unittest import mock

from allocator._cli import console
from allocator._cuda.cupy import cupy
from allocator._replay import engine
from allocator._replay.trace import Trace
from allocator.sim import _latencies

from . import harness, torch_peer
from .programs import SEEDS, generated
from .workloads import fixed_multigrid, workloads

ROWS = {
    "default": "allocator",
    "expandable": "allocator-expandable",
    "queued": "allocator, work queued",
    "stuck": "allocator, work stuck",
    "busy": "allocator, beside an endless job",
    "expandable-busy": "expandable, beside an endless job",
    "expandable-stuck": "expandable, one stream, no work ever finishing",
    "cupy": "cupy",
    "pytorch": "pytorch",
    "pytorch-expandable": "pytorch-expandable",
}
GROUPS = {
    "cupy": "cupy-* traces",
    "public": "other traces",
    "own": "own workloads",
    "generated": "generated programs whose sizes vary",
    "multigrid": "fixed multigrid loop",
}
_RELEASES = ("cudaFree", "cuMemUnmap", "cuMemRelease")
_MEMORY_CALLS = ("cudaMalloc", "cuMemCreate", "cuMemMap", *_RELEASES)


@dataclass
class Result:
    """One trace's figures on one pool. The fields down to `smallest` are from a cold start."""

    reserved: int
    driver_seconds: float
    release_seconds: float | None = None  # included in `driver_seconds`
    device_calls: int | None = None
    calls: Counter[str] = field(default_factory=Counter)
    smallest: int | None = None
    settled_reserved: int | None = None  # the peak in the last pass
    last_calling_pass: int | None = None  # the last to allocate, free, map or unmap
    held_once_idle: int | None = None


def first_pass(
    player: engine.Replayer, after_allocation: Callable[[Any], None] | None = None
) -> Result:
    price, spent = _latencies.seconds, Counter[str]()

    def note(call: str, size: int = 0) -> float:
        spent[call] += (seconds := price(call, size))
        return seconds

    with mock.patch.object(_latencies, "seconds", note):  # The simulator keeps only the total.
        outcome = completed(player.play(after_allocation=after_allocation))
    return Result(
        outcome.peak_reserved_bytes,
        outcome.driver_seconds,
        sum(spent[call] for call in _RELEASES),
        outcome.device_calls,
        outcome.calls,
    )


def completed(outcome: engine.Outcome) -> engine.Outcome:
    """Raise if the pass stopped early, since its low peak would look like a good figure."""
    if outcome.error is not None:
        raise MemoryError(outcome.error)
    return outcome


def from_cold(trace: Trace, make_pool: engine.PoolFactory, smallest: bool, passes: int) -> Result:
    with engine.replayer(trace, make_pool) as player:
        result = first_pass(player)
        for number in range(2, passes + 1):
            outcome = completed(player.play())
            result.settled_reserved = outcome.peak_reserved_bytes
            calling = any(outcome.calls[call] for call in _MEMORY_CALLS)
            result.last_calling_pass = number if calling else result.last_calling_pass or 1
    if smallest:
        result.smallest = engine.smallest_device(trace, make_pool)
    return result


def with_work_queued(trace: Trace, make_pool: engine.PoolFactory, finishes: bool) -> Result:
    """Replay with a fill queued on each block. Unless `finishes`, the default stream is held."""
    with engine.replayer(trace, make_pool) as player, ExitStack() as stack:
        if not finishes:
            stack.enter_context(engine.simulator().hold(cupy.cuda.Stream.null))
        return first_pass(player, lambda block: block.memset_async(0, 1))


@contextmanager
def kept_busy(stream: Any, target: Any) -> Iterator[None]:
    """Keep a stream busy with one held fill, behind which all its later work waits."""
    device = engine.simulator()
    with device.hold(stream):
        with stream:
            target.memset_async(0, 1, stream)
        yield
    device.drain()


def with_host_far_ahead(trace: Trace, make_pool: engine.PoolFactory) -> Result:
    folded = replace(trace, streams=array("I", [0]) * len(trace), stream_count=1)
    target = cupy.cuda.MemoryPointer(cupy.cuda.Memory(1), 0)
    with engine.replayer(folded, make_pool) as player, kept_busy(cupy.cuda.Stream.null, target):
        return first_pass(player)


def beside_busy_stream(trace: Trace, make_pool: engine.PoolFactory) -> Result:
    """Replay beside a busy stream, then twice when idle: the first of those starts with surplus."""
    device = engine.simulator()
    target = cupy.cuda.MemoryPointer(cupy.cuda.Memory(1), 0)
    held_by_others = device.used_bytes
    with engine.replayer(trace, make_pool) as player:
        with kept_busy(cupy.cuda.Stream(non_blocking=True), target):
            result = first_pass(player)
        completed(player.play())
        result.held_once_idle = device.used_bytes - held_by_others
        result.settled_reserved = completed(player.play()).peak_reserved_bytes
    return result


def pytorch(traces: list[Trace], expandable: bool, options: argparse.Namespace) -> list[Result]:
    if expandable and options.torch_figures:
        saved = json.loads(options.torch_figures.read_text())
        if missing := [trace.name for trace in traces if trace.name not in saved]:
            raise RuntimeError(f"{options.torch_figures} lacks {missing[0]}")
        return [Result(saved[trace.name][1], saved[trace.name][0]) for trace in traces]
    python = "" if options.quick else os.environ.get("TORCH_PYTHON", sys.executable)
    if not torch_peer.available(python):
        raise RuntimeError("set TORCH_PYTHON to an interpreter with a CUDA build of it")
    return [
        Result(
            figures["peak_reserved_bytes"],
            figures["driver_seconds"],
            device_calls=figures["device_calls"],
            calls=Counter(figures["calls"]),
            smallest=figures["smallest_device_bytes"],
        )
        for figures in torch_peer.measure(
            traces, expandable=expandable, smallest=options.smallest, python=python
        )
    ]


def measure(traces: list[Trace], options: argparse.Namespace) -> dict[str, list[Result]]:
    default, expandable = engine.our_pool({}), engine.our_pool({"expandable": True})
    cold = options.smallest, options.passes
    replays: dict[str, Callable[[Trace], Result]] = {
        "default": lambda trace: from_cold(trace, default, *cold),
        "expandable": lambda trace: from_cold(trace, expandable, *cold),
        "queued": lambda trace: with_work_queued(trace, default, True),
        "stuck": lambda trace: with_work_queued(trace, default, False),
        "busy": lambda trace: beside_busy_stream(trace, default),
        "expandable-busy": lambda trace: beside_busy_stream(trace, expandable),
        "expandable-stuck": lambda trace: with_host_far_ahead(trace, expandable),
        "cupy": lambda trace: from_cold(trace, engine.cupy_pool, *cold),
    }
    gc.freeze()  # so that collections are quick
    results: dict[str, list[Result]] = {}
    for row in options.rows:
        if row in replays:
            for trace in traces:
                results.setdefault(ROWS[row], []).append(replays[row](trace))
                gc.collect()  # The pool is in a reference cycle, and would slow later pools.
            continue
        try:
            results[ROWS[row]] = pytorch(traces, row.endswith("expandable"), options)
        except RuntimeError as error:
            print(f"{row} is left out: {error}\n")
    return results


def mean_ratio(traces: list[Trace], sizes: list[int | None]) -> str:
    if None in sizes:
        return "-"
    ratios = (size / trace.peak_live_bytes for trace, size in zip(traces, sizes, strict=True))
    return f"{geometric_mean(ratios):.3f}"


def total_milliseconds(seconds: list[float | None]) -> str:
    return "-" if None in seconds else f"{1e3 * sum(seconds):,.1f}"


def print_group(title: str, traces: list[Trace], results: dict[str, list[Result]]) -> None:
    def row(name: str, group: list[Result]) -> list[str]:
        calls = [result.device_calls for result in group]
        passes = [result.last_calling_pass for result in group]
        return [
            name,
            mean_ratio(traces, [result.reserved for result in group]),
            mean_ratio(traces, [result.smallest for result in group]),
            "-" if None in calls else f"{sum(calls):,}",
            total_milliseconds([result.driver_seconds for result in group]),
            total_milliseconds([result.release_seconds for result in group]),
            mean_ratio(traces, [result.settled_reserved for result in group]),
            "-" if None in passes else f"{median_high(passes)}, {max(passes)}",
        ]

    header = ["", "peak reserved", "smallest device", "device calls", "driver ms", "of it releases"]
    header += ["peak in last pass", "last pass with calls: median, worst"]
    rows = [row(name, group) for name, group in results.items()]
    console.print_table(f"{title}: geometric means over peak live bytes", header, rows)
    print_notes(traces, results)
    print_regimes(traces, results)
    print()


def print_regimes(traces: list[Trace], results: dict[str, list[Result]]) -> None:
    """Print the cold, steady and busy peaks. CuPy's pool ignores load, so its busy peak is cold."""
    rows = []
    for row, busy in ("default", "busy"), ("expandable", "expandable-busy"), ("cupy", "cupy"):
        if idle := results.get(ROWS[row]):
            cold, steady = [each.reserved for each in idle], [e.settled_reserved for e in idle]
            beside = [each.reserved for each in results.get(ROWS[busy], [])] or [None]
            rows.append([ROWS[row], *(mean_ratio(traces, each) for each in (cold, steady, beside))])
    console.print_table("In three regimes", ["", "from cold", "steady", "busy"], rows)


def print_notes(traces: list[Trace], results: dict[str, list[Result]]) -> None:
    def compare_time(row: str, peer: str, less_releases: bool) -> None:
        if ROWS[row] not in results or peer not in results:
            return
        group = results[ROWS[row]]
        ours = [r.driver_seconds - (r.release_seconds if less_releases else 0) for r in group]
        theirs = [result.driver_seconds for result in results[peer]]
        worst, name = max((a / b, t.name) for a, b, t in zip(ours, theirs, traces, strict=True))
        print(
            f"{ROWS[row]}: driver time{' less releases' * less_releases} is "
            f"{sum(ours) / sum(theirs):.2f} x {peer}'s, and at worst {worst:.2f} ({name})"
        )

    compare_time("default", "cupy", less_releases=True)
    compare_time("expandable", "pytorch-expandable", less_releases=False)
    compare_time("expandable-stuck", "pytorch-expandable", less_releases=False)
    if busy := results.get(ROWS["busy"]):
        held = mean_ratio(traces, [result.held_once_idle for result in busy])
        print(f"{ROWS['busy']}: holds {held} after one more pass on an idle device")
    for name in (name for name in results if "expandable" in name):
        if calls := sum((result.calls for result in results[name]), Counter()):
            print(
                f"{name}: {calls['cuMemCreate']:,} handles created, {calls['cuMemMap']:,} mapped, "
                f"{calls['cuMemRelease']:,} released"
            )


def print_each(traces: list[Trace], results: dict[str, list[Result]]) -> None:
    def cell(trace: Trace, result: Result) -> str:
        sizes = result.reserved, result.smallest, result.settled_reserved
        ratios = (f"{size / trace.peak_live_bytes:.2f}" if size else "-" for size in sizes)
        last_pass = str(result.last_calling_pass or "-")
        return " ".join([*ratios, last_pass, total_milliseconds([result.driver_seconds])])

    rows = [
        [trace.name, *(cell(trace, group[index]) for group in results.values())]
        for index, trace in enumerate(traces)
    ]
    title = "Peak reserved, smallest device, peak in last pass, last pass with calls, driver ms"
    console.print_table(title, ["", *results], rows)
    print()


def check_peers(path: Path, traces: list[Trace], results: dict[str, list[Result]]) -> None:
    """CuPy breaks ties by host address, so its figures vary a little from run to run."""
    with path.open(newline="") as file:
        published = {(row["trace"], row["allocator"]): row for row in csv.DictReader(file)}
    for name, group in results.items():
        gaps = [
            abs(result.reserved / trace.peak_live_bytes / float(row["reserved_ratio"]) - 1)
            for trace, result in zip(traces, group, strict=True)
            if (row := published.get((trace.name, name)))
        ]
        if gaps:
            print(f"{name}: peak reserved is within {max(gaps):.2%} of {path.name} on every trace")


def parse_options() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    add = parser.add_argument
    add("--traces", type=Path, help="a folder of compressed CSV traces")
    add("--each", action="store_true", help="show every trace")
    add("--rows", choices=ROWS, nargs="+", default=list(ROWS))
    add("--groups", choices=GROUPS, nargs="+", help="by default, all")
    add("--seeds", choices=SEEDS, default="checking", help="of the generated programs")
    add("--count", type=int, default=40, help="how many generated programs")
    add("--passes", type=int, default=5, help="1 measures only from cold")
    add("--no-smallest", dest="smallest", action="store_false", help="skip the slow search")
    add(
        "--torch-figures",
        type=Path,
        help="saved pytorch-expandable results, as JSON: {trace: [driver seconds, peak reserved]}",
    )
    options = parser.parse_args()
    options.smallest &= not options.quick
    options.groups = options.groups or (["cupy", "public", "own"] if options.quick else GROUPS)
    return options


def traces_of(group: str, options: argparse.Namespace) -> list[Trace]:
    if group == "own":
        return workloads()[: 1 if options.quick else None]
    if group == "multigrid":
        return [fixed_multigrid()]
    if group == "generated":
        programs = generated(SEEDS[options.seeds])
        return [each.trace for each in programs if each.sizes_vary and not each.captures][
            : options.count
        ]
    given = harness.read_traces(options.traces)
    return [trace for trace in given if trace.name.startswith("cupy-") == (group == "cupy")]


def main() -> None:
    options = parse_options()
    print("On the simulated device. Unless a row says otherwise, all device work is finished.")
    print("Driver time is not measured here: it prices the first pass at an H200's latencies.")
    print(f"The last pass is number {options.passes}, or the second after busy streams go idle.\n")
    for group in options.groups:
        if not (traces := traces_of(group, options)):
            continue
        results = measure(traces, options)
        print_group(f"{len(traces)} {GROUPS[group]}", traces, results)
        if options.each:
            print_each(traces, results)
        if options.traces and (options.traces / "peers.csv").exists():
            check_peers(options.traces / "peers.csv", traces, results)


if __name__ == "__main__":
    main()
