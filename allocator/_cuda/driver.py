"""Starting the driver, calling it, and asking about devices."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from .. import _core
from .libraries import NoDeviceError, bindings, libcuda

OUT_OF_MEMORY, NOT_READY = 2, 600

_STREAM_QUERIES = "cuStreamGetCaptureInfo_v2", "cuStreamGetId", "cuStreamIsCapturing"
_LATER_VERSIONS = dict.fromkeys(("cuFuncGetParamInfo", "cuKernelGetParamInfo"), 12040)
_SIMULATOR_ONLY = "simIsInCall"
# In the order of `Driver` in csrc/runtime/driver.h
_ENTRY_POINTS = (
    *_STREAM_QUERIES,
    *("cuCtxGetDevice", "cuDevicePrimaryCtxRetain"),
    *("cuCtxPushCurrent", "cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"),
    *("cuDevicePrimaryCtxGetState", "cuEventCreate", "cuEventRecord", "cuEventQuery"),
    *("cuStreamQuery", "cuStreamGetFlags", "cuGraphGetNodes", "cuGraphNodeGetType"),
    *("cuGraphKernelNodeGetParams", "cuGraphMemcpyNodeGetParams", "cuGraphMemsetNodeGetParams"),
    *("cuGraphChildGraphNodeGetGraph", "cuStreamCreate", "cuStreamDestroy"),
    *("cuStreamBeginCapture", "cuStreamEndCapture", "cuGraphDestroy"),
    *("cuUserObjectCreate", "cuGraphRetainUserObject"),
    *_LATER_VERSIONS,
    _SIMULATOR_ONLY,
)
_EXPORTED = *_STREAM_QUERIES, _SIMULATOR_ONLY
_API_VERSION = 12000


class DriverError(RuntimeError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the CUDA driver gave error {status}")
        self.status = status


# A client replaces it, so that its users catch the error that they are used to.
error_type: Callable[[int], RuntimeError] = DriverError


def check(status: int) -> None:
    if status:
        raise error_type(int(status))


def status_of(error: BaseException) -> int | None:
    return getattr(error, "status", None)


def call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    check(status)
    return results[0] if len(results) == 1 else results


def entry_point(name: str) -> int:
    """Return the address of a driver function, or 0 if this driver lacks it."""
    if name in _EXPORTED:
        return ctypes.cast(getattr(libcuda(), name, 0), ctypes.c_void_p).value or 0
    version = _LATER_VERSIONS.get(name, _API_VERSION)
    if version > _API_VERSION and version > call(bindings.cuDriverGetVersion):
        return 0
    address, no_flags = ctypes.c_void_p(), ctypes.c_uint64()
    find = libcuda().cuGetProcAddress_v2
    check(find(name.encode(), ctypes.byref(address), version, no_flags, None))
    return address.value or 0


@functools.cache
def start() -> None:
    libcuda()
    (status,) = bindings.cuInit(0)
    if status:
        raise NoDeviceError(f"starting the driver gave {status.name}")
    _core.bind_driver(
        check, struct.pack(f"{len(_ENTRY_POINTS)}P", *map(entry_point, _ENTRY_POINTS))
    )


def tells_kernel_layouts() -> bool:
    """Return whether the driver reports kernels' parameter layouts, which the graph scan needs."""
    return all(map(entry_point, _LATER_VERSIONS))


def relaxed(device: int = -1) -> _core.Guard:
    """Return a context that relaxes this thread's capture mode, so that its calls do not break
    captures. It also makes `device` current, if one is given."""
    start()
    return _core.Guard(device)


def device_count() -> int:
    """Return the number of devices, or 0 if CUDA has not been started. This never starts it."""
    status, count = bindings.cuDeviceGetCount()
    return 0 if status else int(count)


def current_device() -> int:
    """The calling thread's device, without starting CUDA or making a context."""
    status, device = bindings.cuCtxGetDevice()
    return 0 if status else int(device)


def has_context(device: int) -> bool:
    return bool(call(bindings.cuDevicePrimaryCtxGetState, device)[1])


def total_bytes(device: int) -> int:
    start()
    return int(call(bindings.cuDeviceTotalMem, device))


def free_bytes() -> int:
    """Return the driver's estimate of the free memory on the current device."""
    return int(call(bindings.cuMemGetInfo)[0])


def synchronize() -> None:
    call(bindings.cuCtxSynchronize)


def wait_by_freeing(on_device: bool) -> None:
    """Wait for every stream by allocating and freeing a byte. Unlike a synchronise, this breaks no
    capture."""
    held: list[tuple[Any, int]] = []
    results: list[Any] = []

    def allocate() -> None:
        status, address = bindings.cuMemAlloc(1) if on_device else (OUT_OF_MEMORY, 0)
        if status == OUT_OF_MEMORY:
            held.append((bindings.cuMemFreeHost, call(bindings.cuMemHostAlloc, 1, 0)))
        else:
            check(status)
            held.append((bindings.cuMemFree, address))

    def free() -> None:
        for function, address in [] if results else held:
            # This frees and records the result in one step, so Ctrl-C cannot cause a double free.
            results.extend(map(function, [address]))
            check(results[0][0])

    _core.run_and_settle(allocate, free)
