"""Copies between a device and pageable memory, through two small pinned buffers.

Pinning is far slower than copying, so the buffers are made once and kept. The device works on one
while the host works on the other. Each has its own stream, so a copy waits for no other work.
"""

import ctypes
import itertools
from collections.abc import Iterable, Iterator

from .. import _core
from .driver import call, relaxed
from .libraries import bindings
from .streams import new_non_blocking

_BUFFER_BYTES = 8 << 20

# A device address, and the host memory that it is copied to or from.
Piece = tuple[int, memoryview]
# The pieces in one buffer, each as (offset in the buffer, device address, host memory).
_Batch = list[tuple[int, int, memoryview]]


class _Buffer:
    def __init__(self) -> None:
        self.stream = new_non_blocking()
        self.address = int(call(bindings.cuMemHostAlloc, _BUFFER_BYTES, 0))
        self.view = memoryview((ctypes.c_char * _BUFFER_BYTES).from_address(self.address)).cast("B")

    def wait(self) -> None:
        call(bindings.cuStreamSynchronize, self.stream)


_buffers: dict[int, list[_Buffer]] = {}
lock = _core.Lock()  # A copy must not be re-entered.


def to_host(device: int, pieces: Iterable[Piece]) -> None:
    with lock, relaxed(device):
        arriving: _Batch = []
        previous = None
        for buffer, batch in _turns(device, [*_batches(pieces), []]):
            for offset, address, host in batch:
                target = buffer.address + offset
                call(bindings.cuMemcpyDtoHAsync, target, address, len(host), buffer.stream)
            if previous:
                previous.wait()
                for offset, _, host in arriving:
                    host[:] = previous.view[offset : offset + len(host)]
            previous, arriving = buffer, batch


def to_device(device: int, pieces: Iterable[Piece]) -> None:
    with lock, relaxed(device):
        for buffer, batch in _turns(device, _batches(pieces)):
            buffer.wait()
            for offset, address, host in batch:
                buffer.view[offset : offset + len(host)] = host
                source = buffer.address + offset
                call(bindings.cuMemcpyHtoDAsync, address, source, len(host), buffer.stream)
        finish(device)


def finish(device: int) -> None:
    """Wait for any copies that are still in flight, as they may be after a failure."""
    with relaxed(device):
        for buffer in _buffers.get(device, []):
            buffer.wait()


def _turns(device: int, batches: Iterable[_Batch]) -> Iterator[tuple[_Buffer, _Batch]]:
    buffers = _buffers.setdefault(device, [])
    while len(buffers) < 2:
        buffers.append(_Buffer())
    return zip(itertools.cycle(buffers), batches)


def _batches(pieces: Iterable[Piece]) -> list[_Batch]:
    batches: list[_Batch] = [[]]
    used = 0
    for address, host in pieces:
        done = 0
        while done < len(host):
            part = host[done : done + _BUFFER_BYTES - used]
            batches[-1].append((used, address + done, part))
            done, used = done + len(part), used + len(part)
            if used == _BUFFER_BYTES:
                batches.append([])
                used = 0
    return batches
