"""Turn a memory snapshot, ours or PyTorch's, into one HTML page."""

import argparse
from pathlib import Path

from .._text import printable
from .arguments import as_usage_error, output_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a JSON or pickle snapshot")
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="default: report.html"
    )


def main(arguments: argparse.Namespace) -> int:
    from .._inspect.report import write_report
    from .._inspect.snapshot_file import read_snapshot

    output = output_path(arguments.output, arguments.snapshot)
    with as_usage_error():
        write_report(read_snapshot(arguments.snapshot), output, Path(arguments.snapshot).name)
    print(f"Wrote {printable(arguments.output)}")
    return 0
