"""RMM as a client, through a callback resource on each device."""

from functools import partial
from typing import Any

import rmm

from .._cuda import driver
from .._device.device import get_device
from .._pools import registry
from .._pools.pool import Allocator
from .cupy.error import OutOfMemoryError
from .stream_ordered import StreamOrderedSource

_LOOP = (
    "the pools take their memory from RMM, so RMM cannot take its memory from them: call install() "
    "without allocator="
)

_source = StreamOrderedSource(OutOfMemoryError)
# This keeps the resources alive, since RMM's C++ side has only bare pointers to their callbacks.
_resources: list[Any] = []


def _allocate(device: int, size: int, stream: Any) -> int:
    if _source.allocator.raw and get_device(device).lock.depth:  # The pool's backing called RMM.
        raise RuntimeError(_LOOP)
    return _source.allocate_on(device, size, stream)


def _free(device: int, address: int, size: int, stream: Any) -> None:
    _source.free_on(device, address, stream)


def check() -> None:
    backings = [each.raw for each in registry.allocators() if not each.closed]
    if any(str(getattr(raw, "__module__", "")).startswith("rmm.") for raw in backings):
        raise RuntimeError(f"cannot attach 'rmm': {_LOOP}")
    driver.start()
    for device in range(driver.device_count()):
        if (kind := type(rmm.mr.get_per_device_resource(device))) is not rmm.mr.CudaMemoryResource:
            raise RuntimeError(
                f"it is too late to attach 'rmm', which has a {kind.__name__} on device {device}: "
                "call attach() in place of rmm.reinitialize() or setting a resource"
            )


def attach(allocator: Allocator) -> None:
    if _source.use(allocator):
        return
    for device in range(driver.device_count()):
        callbacks = partial(_allocate, device), partial(_free, device)
        _resources.append(rmm.mr.CallbackMemoryResource(*callbacks))
        rmm.mr.set_per_device_resource(device, _resources[-1])
