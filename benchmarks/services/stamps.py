"""Telling whether an array still held its bytes when the device came to read it."""

import itertools

import numpy

from allocator._cuda.cupy import cupy, runtime
from allocator._sizes import MiB

_STRIDE = 2 * MiB
_MOST_SAMPLES = 512
_LOG_BYTES = 4 * MiB


def _samples(address: int, size: int) -> list[tuple[int, int]]:
    """Return the bytes of an array to stamp, as pairs of a first address and a count.

    They are both ends and each multiple of the stride, which an overlapping array stamps too.
    """
    first = address + -address % _STRIDE
    between = len(range(first, address + size, _STRIDE))
    return [(address, 1), (address + size - 1, 1), (first, between)]


class Stamps:
    """Writes and checks stamps, with bare handles and unpooled memory to hide from the pools."""

    def __init__(self) -> None:
        values = numpy.repeat(numpy.arange(256, dtype="uint8"), _MOST_SAMPLES)
        self._values, self._log = cupy.cuda.Memory(values.nbytes), cupy.cuda.Memory(_LOG_BYTES)
        runtime.memcpy(self._values.ptr, values.ctypes.data, values.nbytes, runtime.memcpyDefault)
        runtime.deviceSynchronize()
        self._next_values = itertools.cycle(range(1, 256))
        self._expected: list[int] = []

    def next_value(self) -> int:
        return next(self._next_values)

    def write(self, address: int, size: int, stream: int) -> int:
        source = self._values.ptr + (value := self.next_value()) * _MOST_SAMPLES
        for start, count in _samples(address, size):
            runtime.memcpy2DAsync(
                start, _STRIDE, source, 1, 1, count, runtime.memcpyDefault, stream
            )
        return value

    def check(self, address: int, size: int, value: int, stream: int) -> None:
        for start, count in _samples(address, size):
            target = self._log.ptr + len(self._expected)
            runtime.memcpy2DAsync(
                target, 1, start, _STRIDE, 1, count, runtime.memcpyDefault, stream
            )
            self._expected += [value] * count

    def wrong_bytes(self) -> int:
        """Count the checked bytes that were wrong. The device must be idle."""
        found = numpy.empty(len(self._expected), "uint8")
        runtime.memcpy(found.ctypes.data, self._log.ptr, found.nbytes, runtime.memcpyDefault)
        return int((found != self._expected).sum())
