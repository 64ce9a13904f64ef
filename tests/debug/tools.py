"""Stray writes and reads, by bare addresses and handles so that the allocator learns nothing."""

import numpy
import pytest
from cupy.cuda import get_current_stream, runtime

import allocator


def write(address, size=1, stream=None):
    handle = stream if isinstance(stream, int) else vars(stream or get_current_stream())["ptr"]
    runtime.memsetAsync(address, 7, size, handle)


def read(address, size):
    host = numpy.empty(size, "uint8")
    runtime.deviceSynchronize()
    runtime.memcpy(host.ctypes.data, address, size, runtime.memcpyDefault)
    return set(host.tolist())


def damage():
    with pytest.raises(allocator.CorruptionError) as caught:
        allocator.verify()
    return caught.value
