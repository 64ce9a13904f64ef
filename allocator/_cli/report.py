"""Turn a memory snapshot, ours or PyTorch's, into one HTML page, or into text or JSON."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from .._files import atomic_write
from .._text import printable
from . import console
from .arguments import UsageError, as_usage_error, output_path
from .file_names import format_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a JSON or pickle snapshot")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="default: report.html; for text or JSON, stdout"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--text", action="store_true", help="print the lines that hold the memory")
    form.add_argument("--json", action="store_true", help="the same, as JSON")
    parser.add_argument(
        "--top", type=int, default=10, metavar="N", help="lines in each table of text or JSON"
    )
    add_ignore_flag(parser)


def add_ignore_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="a function, file or package whose memory is charged to its callers",
    )


def main(arguments: argparse.Namespace) -> int:
    from .._inspect.report import write_report
    from .._inspect.snapshot_file import read_snapshot

    if arguments.top < 0:
        raise UsageError("--top must be 0 or more")
    as_page = not (arguments.text or arguments.json)
    name = arguments.output or "report.html" * as_page
    output = output_path(name, arguments.snapshot) if name else None
    if output:
        formats = ["html", "json", "txt"] if as_page else ["json"] * arguments.json + ["txt"]
        form = format_of(output, "--output", formats)
        as_page, arguments.json = form == "html", arguments.json or form == "json"
    with as_usage_error():
        snapshot = read_snapshot(arguments.snapshot)
        if output is None:
            sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
            print(_in_words(snapshot, arguments))
            return 0
        if as_page:
            write_report(snapshot, output, Path(arguments.snapshot).name, arguments.ignore)
        else:
            with atomic_write(output) as file:
                file.write(f"{_in_words(snapshot, arguments)}\n".encode())
    print(f"Wrote {printable(name)}")
    return 0


def _in_words(snapshot: dict[str, Any], arguments: argparse.Namespace) -> str:
    from .._inspect.findings import find, has_history, pool_notes

    devices = find(snapshot, arguments.top, arguments.ignore)
    simulated = snapshot.get("simulated", False)
    if arguments.json:
        facts = {"simulated": simulated, "dropped_events": snapshot.get("dropped_events")}
        facts["pool_notes"] = pool_notes(snapshot)
        facts["gaps"] = snapshot.get("gaps", [])
        return json.dumps(facts | {"devices": [each.as_dict() for each in devices]}, indent=2)
    parts = [f"From the {console.SIMULATED}."] if simulated else []
    parts += [printable(f"This is not complete: {gap}.") for gap in snapshot.get("gaps", ())]
    parts += pool_notes(snapshot)
    parts += [each.as_text() for each in devices]
    if has_history(snapshot):
        quiet = [each.device for each in devices if each.peak is None]
        parts += [f"Device {device} has no events in the history." for device in quiet]
    else:
        parts.append("There is no history. Call allocator.record_history() before the work.")
    return "\n\n".join(parts)
