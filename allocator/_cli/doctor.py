"""Check the allocator, and what it assumes of CUDA, on the device at hand."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

from .. import __version__
from .._text import printable

_PACKAGES = ("cupy", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings", "numpy")
_VARIABLES = ("CUPY_", "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING")
_TIMEOUT = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sim", action="store_true", help="check the simulated device instead")


def main(arguments: argparse.Namespace) -> int:
    from .._cuda.cupy import cupy
    from .._cuda.libraries import NoDeviceError
    from . import devices

    for name, value in _versions():
        _line(name, value)
    if importlib.util.find_spec("cupy") is None:
        cupy.load()  # for its error, which says what to install
    if not arguments.sim and not devices.has_gpu():
        print(f"\n{NoDeviceError('the driver reports none')}", file=sys.stderr)
        print("`python -m allocator doctor --sim` checks that device instead.", file=sys.stderr)
        return 2

    records, trouble = _run_checks(arguments.sim)
    failures = 0
    for record in records:
        if record["kind"] == "fact":
            _line(record["name"], record["text"])
        elif record["kind"] != "start":
            failures += record["kind"] == "MISMATCH"
            detail = f": {record['text']}" if record["text"] else ""
            print(printable(f"{record['kind']:9}{record['name']}{detail}"))
    if trouble:
        during = records[-1]["name"] if records and records[-1]["kind"] == "start" else "start-up"
        print(f"MISMATCH the checks stopped during {during!r}: {trouble}")
    if failures or trouble:
        print("\nSomething is not as the allocator expects. Please report all of this text.")
        return 1
    print(f"\nAll is well{' on the simulated device, which is not a GPU' * arguments.sim}.")
    return 0


def _line(name: str, value: str) -> None:
    print(printable(f"{name:16} {value}"))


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


def _run_checks(simulated: bool) -> tuple[list[dict[str, str]], str]:
    """In a process of their own, because a failed one can take the CUDA context down with it."""
    command = [sys.executable, "-m", "allocator._doctor", *["--sim"] * simulated]
    environment = {name: v for name, v in os.environ.items() if name != "CUPY_ALLOCATOR_CONF"}
    package_parent = str(Path(__file__).parents[2])
    try:
        child = subprocess.run(
            command, capture_output=True, timeout=_TIMEOUT, env=environment, cwd=package_parent
        )
        output, errors = child.stdout, child.stderr.decode(errors="replace").strip()
        trouble = f"exit status {child.returncode}\n{errors}" if child.returncode else ""
    except subprocess.TimeoutExpired as timeout:
        output, trouble = timeout.stdout or b"", f"no answer in {_TIMEOUT} s"
    return [json.loads(line) for line in output.splitlines() if line.startswith(b"{")], trouble
