"""Replay traces through PyTorch's real caching allocator, with no GPU.

`worker.py` does the replaying, in an interpreter that has PyTorch and needs nothing else, with
`model_device.c` preloaded in place of CUDA.
"""

import itertools
import json
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from allocator._replay.smallest import device_sizes
from allocator._replay.trace import Trace
from allocator.sim import _latencies

_HERE = Path(__file__).parent
_MOST_DEVICE_SIZES = 320  # Up to about ten times the live peak.
_PROBE = "import sys, torch; sys.exit(torch.version.cuda is None)"


def available(python: str) -> bool:
    """Whether that interpreter has a CUDA build of PyTorch."""
    try:
        return subprocess.run([python, "-I", "-c", _PROBE], capture_output=True).returncode == 0
    except OSError:
        return False


def measure(
    traces: list[Trace], *, expandable: bool, smallest: bool, python: str
) -> list[dict[str, Any]]:
    """Replay each trace from cold, and return a dict for each.

    On a device too large to fill: `peak_reserved_bytes`; `calls`, by CUDA function name;
    `driver_seconds`, priced as the simulator does; and `device_calls`, which is PyTorch's own count
    of device allocations and frees, where mapping a run of expandable pages is one.
    `smallest_device_bytes` is None unless `smallest` is set.
    """
    jobs = [_job(trace, smallest) for trace in traces]
    with tempfile.TemporaryDirectory() as folder:
        library = _build_model_device(Path(folder))
        output = _run(
            [python, "-I", str(_HERE / "worker.py"), str(library)],
            input=json.dumps(jobs),
            env=_environment(library, expandable),
        )
    results: list[dict[str, Any]] = json.loads(output)
    for result in results:
        log = result.pop("log")
        result["calls"] = Counter(name for name, _, _ in log)
        result["driver_seconds"] = driver_seconds(log)
    return results


def driver_seconds(log: list[tuple[str, int, int]]) -> float:
    """Price calls, each a name, an address and a size. A range costs as its handles do."""
    total, handle_sizes = 0.0, {}
    for name, address, size in log:
        if name == "cuMemMap":
            handle_sizes[address] = size
        if name in ("cuMemSetAccess", "cuMemUnmap"):
            end = address + size
            while address < end:
                total += _latencies.seconds(name, handle_sizes[address])
                address += handle_sizes[address]
        else:
            total += _latencies.seconds(name, size)
    return total


def _job(trace: Trace, smallest: bool) -> dict[str, Any]:
    sizes = itertools.islice(device_sizes(trace.peak_live_bytes), _MOST_DEVICE_SIZES)
    return {
        "events": list(zip(trace.slots, trace.sizes, trace.streams, strict=True)),
        "device_sizes": list(sizes) if smallest else [],
    }


def _build_model_device(folder: Path) -> Path:
    library = folder / "model_device.so"
    # PyTorch opens the driver by name, and the loader hands it whatever already has that soname.
    flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    _run(["cc", *flags, "-o", str(library), str(_HERE / "model_device.c")])
    return library


def build_simulated_runtime(folder: Path) -> Path:
    """Build a library that, if loaded first, sends PyTorch's CUDA calls to the simulated device."""
    library = folder / "simulated_runtime.so"
    _run(["cc", "-O2", "-shared", "-fPIC", "-o", str(library), str(_HERE / "simulated_runtime.c")])
    return library


def _environment(library: Path, expandable: bool) -> dict[str, str]:
    """The caller's environment, less any settings that would change what is measured."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTORCH_", "TORCH_", "CUDA_"))
    }
    return inherited | {
        "LD_PRELOAD": str(library),
        "PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}",
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # The search for the smallest device fails on purpose.
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
    }


def _run(command: list[str], input: str = "", env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, input=input, env=env, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout
