"""Helpers for the checks. No check needs a compiler or a kernel's result."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import sim
from .._api.installation import install, uninstall
from .._cuda import driver
from .._cuda.cupy import cupy, runtime
from .._cuda.libraries import bindings

_EMPTY_KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry ignore(.param .u64 pointer) { ret; }
"""


class Skipped(Exception):
    """The device lacks what the check is about."""


@contextmanager
def installed(**options: object) -> Iterator[None]:
    install(allocator=None, **{"limit": 0, **options})
    try:
        yield
    finally:
        runtime.deviceSynchronize()
        uninstall()


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def filled(size: int, value: int) -> Any:
    array = cupy.empty(size, "uint8")
    array.data.memset_async(value, size)
    return array


def expect_bytes(array: Any, value: int, what: str) -> None:
    wrong = int((array.get() != value).sum())
    expect(not wrong, f"{wrong:,} of the {array.size:,} bytes of {what} are wrong")


def load_kernel() -> Callable[[int], None]:
    """Return a function that launches an empty kernel on the current stream, given a pointer."""
    if simulator := sim.current():
        kernel = simulator.make_kernel([8])
    else:
        module = driver.call(bindings.cuModuleLoadData, _EMPTY_KERNEL + b"\0")
        kernel = driver.call(bindings.cuModuleGetFunction, module, b"ignore")

    def launch(pointer: int) -> None:
        argument = ctypes.c_uint64(pointer)
        table = ctypes.c_void_p(ctypes.addressof(argument))
        shape, stream = (1, 1, 1, 1, 1, 1, 0), cupy.cuda.get_current_stream().ptr
        driver.call(bindings.cuLaunchKernel, kernel, *shape, stream, ctypes.addressof(table), 0)

    return launch
