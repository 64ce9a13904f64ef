"""Run an unmodified program on the allocator, and say what memory it used."""

import argparse
import sys
from pathlib import Path

from . import console, program
from .arguments import UsageError, add_option_flags, device_size, options_from, output_path
from .file_names import format_of
from .report import add_ignore_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags] (script.py | -m module) [args]"
    parser.add_argument(
        "--sim", metavar="SIZE", help="use a simulated device of this size; kernels do not run"
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        help="write an HTML report, or a .json or .pickle snapshot, even on failure",
    )
    add_ignore_flag(parser)
    parser.add_argument("--trace", metavar="FILE", help="record a CSV trace for `replay`")
    parser.add_argument(
        "--attach",
        action="append",
        default=[],
        metavar="NAMES",
        help="other libraries that allocate from the pools, such as torch; separated by commas",
    )
    add_option_flags(parser, for_install=True)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def main(arguments: argparse.Namespace) -> int:
    from .session import Session, Settings

    argv = program.argv_from(arguments)
    options = options_from(arguments)
    report = output_path(arguments.report, argv[0]) if arguments.report else None
    trace = output_path(arguments.trace, argv[0]) if arguments.trace else None
    if report and report == trace:
        raise UsageError("--report and --trace name the same file")
    as_page = not report or format_of(report, "--report", ["html", "json", "pickle"]) == "html"
    if trace:
        format_of(trace, "--trace", ["csv", "txt"], compressed=True)
    memory = None if arguments.sim is None else device_size(arguments.sim, "--sim")
    attached = [name.strip() for names in arguments.attach for name in names.split(",")]
    title = Path(argv[0]).name
    Session(Settings(title, options, memory, report, trace, attached, as_page, arguments.ignore))
    if memory:
        print(f"allocator: running on the {console.SIMULATED}", file=sys.stderr)
    return program.run(argv, as_module=arguments.module is not None)
