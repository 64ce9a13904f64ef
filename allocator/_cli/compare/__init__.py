"""Run an unmodified program on CuPy's pool and on this allocator, and say which to use."""

import argparse
import json
import sys

from ..._sizes import format_bytes
from .. import console, program
from ..arguments import UsageError, add_option_flags, device_size, options_from
from .advice import advise
from .results import TITLES, Result, Settings

_HEADER = "", "peak held", "peak live", "driver calls", "waits", "wall time", "exit status"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags] (script.py | -m module) [args]"
    parser.add_argument(
        "--sim", metavar="SIZE", help="use a simulated device of this size; kernels do not run"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_option_flags(parser, for_install=True)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def main(arguments: argparse.Namespace) -> int:
    from .launching import launcher

    argv, options = program.argv_from(arguments), options_from(arguments)
    if "expandable" in options:
        raise UsageError(
            "compare runs with expandable memory and without, so leave that option out"
        )
    memory = None if arguments.sim is None else device_size(arguments.sim, "--sim")

    results = []
    with launcher(argv, as_module=arguments.module is not None) as launch:
        for number, (name, title) in enumerate(TITLES.items(), 1):
            print(f"allocator: run {number} of {len(TITLES)}: {title}", file=sys.stderr, flush=True)
            results.append(launch(Settings(name, options, memory)))

    advice, notes = advise(results, timed=not memory), _notes(results, bool(memory))
    if arguments.json:
        rows = [result.as_dict() for result in results]
        print(json.dumps({"results": rows, "advice": advice, "notes": notes}, indent=2))
    else:
        console.print_table(" ".join(argv), _HEADER, [_row(result) for result in results])
        print("", *notes, advice, sep="\n")
    return 0


def _row(result: Result) -> list[str]:
    return [
        TITLES[result.allocator],
        format_bytes(result.held),
        format_bytes(result.live),
        f"{result.driver_calls:,}",
        f"{result.waits:,}",
        f"{result.seconds:.2f} s",
        result.ending + ", out of memory" * bool(result.ooms),
    ]


def _notes(results: list[Result], simulated: bool) -> list[str]:
    notes = {
        f"These ran on the {console.SIMULATED}.": simulated,
        "The peaks are sums of each device's own.": any(len(r.held_on) > 1 for r in results),
        "The peaks are sums of each process's own.": any(r.processes > 1 for r in results),
        "The program's own install() was made to give each row's allocator.": any(
            r.installs for r in results
        ),
    }
    return [note for note, applies in notes.items() if applies]
