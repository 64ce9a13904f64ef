"""Run an unmodified program on the allocator, and say what memory it used."""

import argparse
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from . import console
from .arguments import UsageError, add_option_flags, device_size, options_from, output_path
from .file_names import format_of
from .report import add_ignore_flag

# Keeps the program's last traceback alive, so that its frames' arrays are in the summary.
_remains: list[object] = []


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

    argv = _program(arguments)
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
    return _run(argv, as_module=arguments.module is not None)


def _program(arguments: argparse.Namespace) -> list[str]:
    argv: list[str] = (arguments.module or []) + arguments.script
    if argv[:1] == ["--"]:
        del argv[0]
    if not argv:
        raise UsageError("name a script to run, or a module with -m")
    if arguments.module is None and not os.path.exists(argv[0]):
        raise UsageError(f"{argv[0]}: no such file")
    return argv


def _run(argv: list[str], *, as_module: bool) -> int:
    sys.argv = argv
    try:
        if as_module:
            _keep_as_main(runpy.run_module(argv[0], run_name="__main__", alter_sys=True))
        else:
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(argv[0]))
            _keep_as_main(runpy.run_path(argv[0], run_name="__main__"))
    except BaseException as error:
        if traceback := _without_launcher(error.__traceback__):
            _remains.append(traceback)
            _keep_as_main(traceback.tb_frame.f_globals)
        sys.last_value = error  # A snapshot looks here for failures that were not caught.
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise
        error.__traceback__ = traceback
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _keep_as_main(names: dict[str, Any]) -> None:
    """Restore the program's `__main__`, which `runpy` removes. Threads and workers may need it."""
    module = ModuleType("__main__")
    vars(module).update(names)
    sys.modules["__main__"] = module


def _without_launcher(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback
