"""The device that a command runs on. The simulator is never chosen silently."""

import ctypes
import functools
import itertools
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .. import sim
from .._cuda import driver
from .._cuda.cupy import cupy
from .._cuda.libraries import bindings

_LONGEST_STALL = 10  # seconds
_FLAGS = 4096
_AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ
_stalls = itertools.count()
_PROBE = """
import ctypes, sys
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
sys.exit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value)
"""


def has_gpu() -> bool:
    """Probe for a GPU in a child process, since the simulator cannot replace a loaded driver."""
    probe = subprocess.run([sys.executable, "-I", "-c", _PROBE], capture_output=True, check=False)
    return probe.returncode == 0


def gpu_or_simulator(memory: int | str = "80GiB") -> bool:
    """Install the simulator if there is no GPU. Returns whether the device is simulated."""
    if sim.current() is None and not has_gpu():
        sim.install(memory)
    return sim.current() is not None


def device_name() -> str:
    runtime = cupy.cuda.runtime
    return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())


@functools.cache
def _flags() -> int:
    """The address of the flags that stalled streams wait for. Every device sees them there."""
    runtime = cupy.cuda.runtime
    address = runtime.hostAlloc(4 * _FLAGS, runtime.hostAllocPortable | runtime.hostAllocMapped)
    ctypes.memset(address, 0, 4 * _FLAGS)
    return int(address)


@contextmanager
def stalled(stream: int) -> Iterator[None]:
    """Work queued on the stream inside the block does not start until the block ends.

    The stream waits for a flag. A blocking host function would hold up all host functions.
    """
    cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())  # A new thread has no context yet.
    turn, index = divmod(next(_stalls), _FLAGS)
    with driver.relaxed():
        address = _flags() + 4 * index
        driver.call(bindings.cuStreamWaitValue32, stream, address, turn + 1, _AT_LEAST)

    def release() -> None:
        ctypes.c_uint32.from_address(address).value = turn + 1

    timer = threading.Timer(_LONGEST_STALL, release)
    try:
        timer.start()
        yield
    finally:
        release()
        timer.cancel()
