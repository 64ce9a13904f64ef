"""Choosing a command, and turning its failures into one line each."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._cuda.libraries import NoDeviceError
from .._text import printable
from . import compare, demo, doctor, replay, report, run
from .arguments import UsageError

_COMMANDS = {
    "demo": demo,
    "compare": compare,
    "run": run,
    "replay": replay,
    "report": report,
    "doctor": doctor,
}


def console_script() -> int:
    """The `cupy-allocator` command. It sets `sys.path[0]` as `python -m` would."""
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd()
    return main(prog="cupy-allocator")


def main(argv: Sequence[str] | None = None, prog: str = "python -m allocator") -> int:
    parser = argparse.ArgumentParser(prog, description="A caching GPU memory allocator for CuPy.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        about = (command.__doc__ or "").splitlines()[0]
        command.add_arguments(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].main(arguments))
    except (UsageError, NoDeviceError, ImportError) as error:
        print(f"allocator: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
