"""The device that a command runs on. The simulator is never chosen silently."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .. import sim
from .._cuda.cupy import cupy

_LONGEST_STALL = 10
_PROBE = """
import ctypes, sys
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
sys.exit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value)
"""


def has_gpu() -> bool:
    """Asked in another process, since the simulator cannot replace a driver that is loaded."""
    probe = subprocess.run([sys.executable, "-I", "-c", _PROBE], capture_output=True, check=False)
    return probe.returncode == 0


def gpu_or_simulator(memory: int | str = "80GiB") -> bool:
    """Returns whether the device is simulated, which the caller must tell the user."""
    if sim.current() is None and not has_gpu():
        sim.install(memory)
    return sim.current() is not None


def device_name() -> str:
    runtime = cupy.cuda.runtime
    return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())


@contextmanager
def stalled(stream: int) -> Iterator[None]:
    """Work queued on the stream inside the block does not start until the block ends."""
    go_on = threading.Event()
    cupy.cuda.runtime.launchHostFunc(stream, go_on.wait, _LONGEST_STALL)
    try:
        yield
    finally:
        go_on.set()
