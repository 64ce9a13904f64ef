"""Acting on the installed allocator's memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .. import _core
from .._cuda.cupy import cupy
from .._device import deferred
from .._device.device import is_dormant
from .._pools import contexts, registry
from .._pools.pool import OomCallback
from .._slow_path import available, emptying, pinned
from .arguments import device_index, stream_handle
from .installation import installed_or_none
from .named_pools import Pool, existing_pool


def empty_cache() -> None:
    """Give idle memory back to the driver, on every device in use and in the pinned pool.

    Inside a `mempool` context it does nothing, and nor does it on a device where a capture is open.
    It leaves alone the pools that other contexts have open, and what graphs hold.
    """
    allocator = installed_or_none()
    for each in [allocator] if allocator else [a for a in registry.allocators() if a.closed]:
        emptying.empty_cache(each)
    for pool in [] if contexts.of_caller() else list(registry.pinned_pools):
        pinned.empty(pool)


def available_bytes(pool: str | Pool | None = None, device: object = None) -> int:
    """The largest array that would fit now, counting all that running out of memory would free.

    By default, in the pool that serves the caller, on the current device. It runs the garbage
    collector, but releases nothing and waits for nothing. `overflow` is not counted.
    """
    allocator, state = existing_pool(pool, "available_bytes()")
    index = device_index(device)
    return available.largest_request(allocator, state or contexts.pool_of_caller(allocator), index)


def verify() -> None:
    """Wait for the devices, and raise `CorruptionError` if debug mode finds any damage.

    On a device where a capture is open it does not wait, and checks what has been written so far.
    """
    if not deferred.quarantine:
        raise RuntimeError("verify() needs debug mode: call install(debug=True) first")
    from .._debug import layer

    layer.verify()


def record_stream(array: Any, stream: object) -> None:
    """Keep an array's memory from reuse until the work queued on `stream` at its free is done.

    `stream` is CuPy's, another library's, or an integer handle, which must stay valid until the
    array is freed. Memory that is not from a `CachingPool` is ignored.
    """
    # Reading `ptr` the usual way would count as a use of the stream by every live array.
    is_cupys = isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream)
    handle = stream_handle(vars(stream)["ptr"] if is_cupys else stream)
    if isinstance(array, cupy.ndarray):
        array = array.data
    memory = array.mem if isinstance(array, cupy.cuda.MemoryPointer) else array
    if hasattr(memory, "_record_use"):
        address, record = memory.ptr, memory._record_use
    else:  # another library's array, or a view of one
        address = _address_of(memory)
        record = partial(_core.record_use_at, address)
    if address and not is_dormant():
        device = getattr(stream, "device_id", None)
        known = device if isinstance(device, int) and device >= 0 else None
        # The stream object, unlike a bare handle, keeps the handle valid.
        keeper = handle if hasattr(stream, "__index__") else stream
        record(deferred.place_of_use(handle, known), keeper)


def _address_of(array: Any) -> int:
    """0 if it is not on a device."""
    if isinstance(array, cupy.cuda.BaseMemory):
        return int(array.ptr)
    if getattr(array, "is_cuda", False):  # A tensor that needs a gradient has no array interface.
        return int(array.data_ptr())
    if interface := getattr(array, "__cuda_array_interface__", None):
        return int(interface["data"][0])
    if hasattr(array, "__dlpack__"):
        return 0
    raise TypeError(f"expected an array or a MemoryPointer, not {type(array).__name__}")


class CallbackHandle:
    """What `on_oom()` returns."""

    __module__ = "allocator"

    def __init__(self, callbacks: dict[object, OomCallback]) -> None:
        self._callbacks = callbacks

    def remove(self) -> None:
        self._callbacks.pop(self, None)


def on_oom(callback: Callable[[], object], *, pool: str | Pool | None = None) -> CallbackHandle:
    """Call `callback()` before failing for lack of memory, and retry.

    It is called once, and again for as long as it frees memory, ours or the device's. With
    `pool`, it is called only where freeing memory of that pool could help.
    """
    if not callable(callback):
        raise TypeError(f"callback must be callable with no arguments, not {callback!r}")
    allocator, state = existing_pool(pool, "on_oom()")
    handle = CallbackHandle(allocator.oom_callbacks)
    allocator.oom_callbacks[handle] = OomCallback(callback, state)
    return handle
