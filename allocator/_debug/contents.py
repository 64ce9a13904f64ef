"""Filling and reading device memory. The caller must hold `device.locked()`.

Each device has a stream only for this, so waiting for it does not wait for the program's work.
"""

import ctypes
import functools
from collections.abc import Iterable

from .._cuda.driver import call
from .._cuda.libraries import bindings
from .._cuda.streams import handle_of, new_non_blocking
from . import sanitizer
from .damage import Change, Stretch, change_in

_BUFFER_BYTES = 1 << 20


@functools.cache
def _own_stream(device: int) -> int:
    return new_non_blocking()


@functools.cache
def _buffer(device: int) -> int:
    return int(call(bindings.cuMemHostAlloc, _BUFFER_BYTES, 0))


def queue_fill(stretches: Iterable[Stretch], stream: int) -> None:
    for address, size, byte in stretches:
        with sanitizer.allowing(address, size):
            call(bindings.cuMemsetD8Async, address, byte, size, handle_of(stream))


def fill(device: int, stretches: Iterable[Stretch]) -> None:
    try:
        queue_fill(stretches, _own_stream(device))
    finally:
        call(bindings.cuStreamSynchronize, _own_stream(device))


def find_change(device: int, stretch: Stretch) -> Change | None:
    found, end = None, stretch.address + stretch.size
    with sanitizer.allowing(stretch.address, stretch.size):
        for address in range(stretch.address, end, _BUFFER_BYTES):
            data = _read(device, address, min(_BUFFER_BYTES, end - address))
            if change := change_in(data, address, stretch.byte):
                found = found or change
                found = found._replace(size=change.address + change.size - found.address)
    return found


def _read(device: int, address: int, size: int) -> bytes:
    call(bindings.cuMemcpyDtoHAsync, _buffer(device), address, size, _own_stream(device))
    call(bindings.cuStreamSynchronize, _own_stream(device))
    return ctypes.string_at(_buffer(device), size)
