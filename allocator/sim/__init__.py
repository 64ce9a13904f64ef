"""A simulated CUDA device, on which the unmodified CuPy wheel runs without a GPU.

Copies and fills really happen. Kernels are queued but not executed, so computed values mean
nothing. Importing this module changes nothing; call `install()` before `import cupy`.
"""

import ctypes
import importlib.util
import os
import sys

from allocator._sizes import parse_bytes
from allocator.sim._errors import SimulatorError
from allocator.sim._simulator import Simulator

__all__ = ["Simulator", "SimulatorError", "current", "install"]

_MAX_DEVICES = 64
_current: Simulator | None = None


def install(memory: int | str = "8GiB", devices: int = 1, strict: bool = False) -> Simulator:
    """Put `devices` simulated GPUs of `memory` each under CuPy, for the rest of the process.

    By default they behave as an H200 did when measured. With `strict`, they follow the H200 or
    CUDA's documentation, whichever is harsher.
    """
    global _current
    capacity = parse_bytes(memory, "memory")
    if isinstance(devices, bool) or not isinstance(devices, int) or not 0 < devices <= _MAX_DEVICES:
        raise ValueError(f"devices must be a number from 1 to {_MAX_DEVICES}, not {devices!r}")
    _check_that_cuda_is_untouched()

    # This import is late because loading the native library displaces the real driver.
    from allocator.sim._install import take_over

    _current = Simulator(take_over(capacity, devices, bool(strict)))
    return _current


def current() -> Simulator | None:
    """The installed simulator, if there is one."""
    return _current


def _check_that_cuda_is_untouched() -> None:
    if _current is not None:
        raise SimulatorError("the simulator is already installed; allocator.sim.current() has it")
    if sys.modules.get("cupy") or sys.modules.get("cupy_backends.cuda.stream"):
        raise SimulatorError("call allocator.sim.install() before `import cupy`")
    if importlib.util.find_spec("cupy") is None:
        raise ImportError("the simulator needs CuPy: install cupy-cuda12x or cupy-cuda13x")
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return
    if not hasattr(driver, "PyInit__libcuda"):
        raise SimulatorError("call allocator.sim.install() before anything loads the CUDA driver")
