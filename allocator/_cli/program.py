"""Running the user's script or module as Python itself would."""

import argparse
import os
import runpy
import sys
from types import ModuleType, TracebackType
from typing import Any

from .arguments import UsageError

# Keeps the program's last traceback alive, so that its frames' arrays are in the summary.
_remains: list[object] = []


def argv_from(arguments: argparse.Namespace) -> list[str]:
    argv: list[str] = (arguments.module or []) + arguments.script
    if argv[:1] == ["--"]:
        del argv[0]
    if not argv:
        raise UsageError("name a script to run, or a module with -m")
    if arguments.module is None and not os.path.exists(argv[0]):
        raise UsageError(f"{argv[0]}: no such file")
    return argv


def run(argv: list[str], *, as_module: bool) -> int:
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
