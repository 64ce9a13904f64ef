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

    It may wait for the devices. It does nothing inside a `mempool` context, and skips any device
    where a capture is open. It leaves alone what graphs hold, and pools whose context is open
    elsewhere.
    """
    allocator = installed_or_none()
    for each in [allocator] if allocator else [a for a in registry.allocators() if a.closed]:
        emptying.empty_cache(each)
    for pool in [] if contexts.of_caller() else list(registry.pinned_pools):
        pinned.empty(pool)


def available_bytes(pool: str | Pool | None = None, device: object = None) -> int:
    """Return the size in bytes of the largest array that could be allocated now.

    This includes the memory that would be recovered before a request failed, but not `overflow`. By
    default it answers for the pool that serves the caller, on the current device. It runs the
    garbage collector, but releases nothing and waits for nothing.
    """
    allocator, state = existing_pool(pool, "available_bytes()")
    index = device_index(device)
    return available.largest_request(allocator, state or contexts.pool_of_caller(allocator), index)


def verify() -> None:
    """Wait for the devices, and raise `CorruptionError` if debug mode finds any damage.

    It needs `install(debug=True)`. On a device where a capture is open it does not wait, and checks
    what has been written so far.
    """
    if not deferred.quarantine:
        raise RuntimeError("verify() needs debug mode: call install(debug=True) first")
    from .._debug import layer

    layer.verify()


def record_stream(array: Any, stream: object) -> None:
    """Declare that `stream` uses `array`, so that the array can safely be dropped at any time.

    Once the array is freed, its memory is not reused until `stream` has finished the work that was
    queued by then. `stream` is a CuPy stream, another library's, or an integer handle, which must
    stay valid until the array is freed. Memory that is not from a `CachingPool` is ignored.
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
    """Return the device address of an array or a memory object, or 0 if it is not on a device."""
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
    """The registration of a callback, as returned by `on_oom()`."""

    __module__ = "allocator"

    def __init__(self, callbacks: dict[object, OomCallback]) -> None:
        self._callbacks = callbacks

    def remove(self) -> None:
        """Unregister the callback. Calling this again does nothing."""
        self._callbacks.pop(self, None)


def on_oom(callback: Callable[[], object], *, pool: str | Pool | None = None) -> CallbackHandle:
    """Register a function that may free memory before a request fails for lack of it.

    `callback` takes no arguments. After it returns, the request is retried. It is called again for
    as long as it frees memory, whether this allocator's or another library's. With `pool`, it is
    called only if freeing memory in that pool could help. It is never called inside a capture.

    Returns a handle whose `remove()` unregisters the callback.
    """
    if not callable(callback):
        raise TypeError(f"callback must be callable with no arguments, not {callback!r}")
    allocator, state = existing_pool(pool, "on_oom()")
    handle = CallbackHandle(allocator.oom_callbacks)
    allocator.oom_callbacks[handle] = OomCallback(callback, state)
    return handle
