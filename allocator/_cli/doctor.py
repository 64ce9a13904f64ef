"""Check the allocator, and what it assumes of CUDA, on the device at hand."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import select
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from .. import __version__
from .._text import printable

_PACKAGES = ("cupy", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings", "numpy")
_VARIABLES = ("CUPY_", "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING")
_START_SECONDS, _CHECK_SECONDS = 120, 25


class _Stopped(Exception):
    """The process that runs the checks has crashed or hung."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sim", action="store_true", help="check the simulated device instead")


def main(arguments: argparse.Namespace) -> int:
    from .._cuda.cupy import cupy
    from .._cuda.libraries import NoDeviceError
    from . import devices

    for name, value in _versions():
        _line(name, value)
    if importlib.util.find_spec("cupy") is None:
        cupy.load()  # This raises an error that says what to install.
    if not arguments.sim and not devices.has_gpu():
        print(f"\n{NoDeviceError('the driver reports none')}", file=sys.stderr)
        print("`python -m allocator doctor --sim` checks that device instead.", file=sys.stderr)
        return 2

    if not _run_checks(arguments.sim):
        print("\nSomething is not as the allocator expects. Please report all of this text.")
        return 1
    print(f"\nAll is well{' on the simulated device, which is not a GPU' * arguments.sim}.")
    return 0


def _line(name: str, value: str) -> None:
    print(printable(f"{name:16} {value}"), flush=True)


def _versions() -> list[tuple[str, str]]:
    threading = "" if getattr(sys, "_is_gil_enabled", lambda: True)() else ", free-threaded"
    found = [
        ("allocator", __version__),
        ("python", platform.python_version() + threading),
        ("platform", platform.platform()),
    ]
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            found.append((package, distribution.version))
    return found + sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))


def _run_checks(simulated: bool) -> bool:
    """Prints each result as it comes, and returns whether all was well.

    A failed check can take the CUDA context down with it, so a new process goes on from the next.
    """
    begun, is_well = 0, True
    while True:
        during = None
        try:
            for record in _records(simulated, begun):
                kind, name, text = record["kind"], record["name"], record["text"]
                during = name if kind == "start" else None
                if kind == "start":
                    begun += 1
                elif kind == "fact":
                    _line(name, text)
                else:
                    print(printable(f"{kind:9}{name}{': ' * bool(text)}{text}"), flush=True)
                if kind == "MISMATCH":
                    break
            else:
                return is_well
        except (_Stopped, KeyboardInterrupt) as stop:
            where = f"during {during!r}" if during else "outside any check"
            print(f"MISMATCH the checks stopped {where}: {str(stop) or 'interrupted'}", flush=True)
            if not during or isinstance(stop, KeyboardInterrupt):
                return False
        is_well = False


def _records(simulated: bool, first: int) -> Iterator[dict[str, str]]:
    """What a process reports as it runs the checks from `first` on."""
    command = [sys.executable, "-m", "allocator._doctor", str(first), *["--sim"] * simulated]
    environment = {name: v for name, v in os.environ.items() if name != "CUPY_ALLOCATOR_CONF"}
    seconds, other_output = _START_SECONDS, b""
    with subprocess.Popen(
        command,
        bufsize=0,  # A buffer could hold a line that `select` does not see.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        cwd=Path(__file__).parents[2],
    ) as child:
        output = cast(IO[bytes], child.stdout)
        try:
            while select.select([output], [], [], seconds)[0]:
                if not (line := output.readline()):
                    break
                if line.startswith(b'{"kind"'):
                    seconds = _CHECK_SECONDS
                    yield json.loads(line)
                else:
                    other_output += line
            else:
                raise _Stopped(f"no answer in {seconds} s")
            if status := child.wait():
                raise _Stopped(f"exit status {status}\n{other_output.decode(errors='replace')}")
        finally:
            child.kill()
