"""Replay traces on the simulated device: will this fit on a smaller GPU, and with which options?"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from .._options import show
from .._sizes import format_bytes
from .._text import printable
from . import console
from .arguments import add_option_flags, as_usage_error, device_size, options_from

if TYPE_CHECKING:
    from .._replay.engine import PoolFactory
    from .._replay.trace import Trace

_Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traces", nargs="+", metavar="TRACE", help="a CSV trace, an RMM log or a snapshot"
    )
    parser.add_argument(
        "--smallest", action="store_true", help="find the smallest device that completes each"
    )
    parser.add_argument(
        "--sim", metavar="SIZE", help="the device's size (default: too large to fill)"
    )
    parser.add_argument(
        "--device", type=int, metavar="N", help="which device, if the file has several"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_option_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    from .._replay import engine
    from .._replay.readers import read_trace

    options = options_from(arguments)
    memory = None if arguments.sim is None else device_size(arguments.sim, "--sim")
    with as_usage_error():
        traces = [read_trace(path, arguments.device) for path in arguments.traces]
        engine.simulator().resize(memory or "1TiB")
    if len({trace.name for trace in traces}) < len(traces):
        paths = map(printable, arguments.traces)
        traces = [dataclasses.replace(trace, name=next(paths)) for trace in traces]
    if "limit" in options:
        traces = list(map(_without_overall_limits, traces))

    with as_usage_error(), console.progress_bar(2 * sum(map(len, traces))) as update:
        rows = [
            _measure(trace, name, make_pool, memory, arguments.smallest, update)
            for trace in traces
            for name, make_pool in (
                ("allocator", engine.our_pool(_options_for(trace, options))),
                ("cupy", engine.cupy_pool),
            )
        ]
    if arguments.json:
        shown = {name: v if isinstance(v, int | None) else show(v) for name, v in options.items()}
        print(json.dumps({"simulated": True, "options": shown, "results": rows}, indent=2))
    else:
        _print(rows, arguments.smallest)
    fits = not any(row["failed_at_event"] for row in rows if row["allocator"] == "allocator")
    return int(not fits and (memory is not None or "limit" in options))


def _options_for(trace: "Trace", flags: dict[str, Any]) -> dict[str, Any]:
    return trace.options | ({"expandable": True} if 0 in trace.pausing_pools else {}) | flags


def _without_overall_limits(trace: "Trace") -> "Trace":
    steps = tuple(step for step in trace.steps if step.op != "pool" or step.pool)
    options = {name: value for name, value in trace.options.items() if name != "limit"}
    return dataclasses.replace(trace, steps=steps, options=options)


def _notes(trace: "Trace", name: str) -> list[str]:
    notes = list(trace.notes)
    if name == "allocator" and trace.options:
        recorded = ",".join(f"{name}:{show(value)}" for name, value in trace.options.items())
        notes.append(f"the recorded options apply, unless a flag overrides them: {recorded}")
    if name == "cupy" and any(step.op == "capture" for step in trace.steps):
        notes.append("CuPy's pool lends a graph's memory to other arrays, which is not safe")
    if name == "cupy" and trace.pausing_pools:
        notes.append("CuPy's pool cannot pause, so it holds the arrays of paused pools too")
    given = trace.options, *(step.options or {} for step in trace.steps)
    if name == "allocator" and any(isinstance(each.get("reserve"), Fraction) for each in given):
        notes.append("a reserve is a share of the device, so it follows the size given to --sim")
    return notes


def _measure(
    trace: "Trace",
    name: str,
    make_pool: "PoolFactory",
    memory: int | None,
    smallest: bool,
    update: Callable[[str, int], None],
) -> _Row:
    from .._replay import engine

    def ratio(size: int | None) -> float | None:
        return size / trace.peak_live_bytes if size is not None and len(trace) else None

    label = f"{trace.name} on {name}"
    outcome = engine.replay(trace, make_pool, memory, lambda events: update(label, events))
    row = {
        "trace": trace.name,
        "allocator": name,
        "events": len(trace),
        "peak_live_bytes": trace.peak_live_bytes,
        "peak_reserved_bytes": outcome.peak_reserved_bytes,
        "reserved_ratio": ratio(outcome.peak_reserved_bytes),
        "peak_overflow_bytes": outcome.peak_overflow_bytes,
        "device_calls": outcome.device_calls,
        "failed_at_event": outcome.failed_at_event,
        "error": outcome.error,
        "notes": (notes := _notes(trace, name)),
    }
    if spilled := outcome.peak_overflow_bytes:
        notes.append(f"up to {format_bytes(spilled)} overflowed to the host")
    if smallest:
        size = engine.smallest_device(
            trace, make_pool, lambda size: update(f"{label}: trying {format_bytes(size)}", 0)
        )
        row["smallest_device_bytes"] = size
        row["smallest_device_ratio"] = ratio(size)
    return row


def _print(rows: list[_Row], smallest: bool) -> None:
    def size(row: _Row, key: str) -> str:
        if row[key] is None:
            return "none found"
        live = row["peak_live_bytes"]
        return format_bytes(row[key]) + (f" ({row[key] / live:.2f}x)" if live else "")

    def cells(row: _Row) -> list[str]:
        failed = row["failed_at_event"]
        return [
            row["trace"],
            row["allocator"],
            format_bytes(row["peak_live_bytes"]),
            f"fails at event {failed:,}" if failed else size(row, "peak_reserved_bytes"),
            f"{row['device_calls']:,}",
            *([size(row, "smallest_device_bytes")] if smallest else []),
        ]

    header = ["trace", "pool", "peak live", "peak reserved", "device calls"]
    title = "Replayed on the simulated device, with all device work taken as finished"
    header += ["smallest device"] * smallest
    console.print_table(title, header, [cells(row) for row in rows], text_columns=2)
    for note in dict.fromkeys(f"{row['trace']}: {note}" for row in rows for note in row["notes"]):
        print(printable(note))
    for row in rows:
        if row["error"] and row["allocator"] == "allocator":
            print(f"\n{printable(row['trace'])}: {row['error']}", file=sys.stderr)
