"""Reading the arguments that several public functions take."""

import operator
from typing import Any

from .._cuda import driver
from .._device.device import is_dormant
from .cupy_methods import current_device


def device_index(device: Any) -> int:
    """Return the index of a device given as a number, a `cupy.cuda.Device` or None (current)."""
    if device is None:
        return current_device()
    number = getattr(device, "id", device)
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"device must be a number or a cupy.cuda.Device, not {device!r}")
    index = operator.index(number)
    count = 0 if is_dormant() else driver.device_count()  # 0 until CUDA has started
    if not 0 <= index < (count or 2**16):
        known = f"; there are {count}" if count else ""
        raise ValueError(f"there is no device {index}{known}")
    return index


def stream_handle(stream: Any) -> int:
    """Return the handle of a CuPy stream, another library's stream, or an integer."""
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        names = (name for name in ("ptr", "cuda_stream") if hasattr(stream, name))
        handle = next((getattr(stream, name) for name in names), stream)
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(f"stream must be a CUDA stream or its integer handle, not {stream!r}")
    if not 0 <= operator.index(handle) < 2**63:
        raise ValueError(f"{handle} is not a stream handle")
    return operator.index(handle)
