"""As much of PyTorch as the tests use. It calls the allocator from C++, as the real one does."""

import ctypes
from types import SimpleNamespace

from . import _C, cuda
from . import accelerator as accelerator

__version__ = "stand-in"
version = SimpleNamespace(cuda="13.0")
OutOfMemoryError = _C.OutOfMemoryError
uint8 = "uint8"


class Tensor:
    is_cuda = True

    def __init__(self, size, device):
        _C.is_initialized = True
        self.nbytes, self._address = size, ctypes.c_void_p()
        self._request = size, device, cuda.current_stream(device).cuda_stream
        _C.call("allocate", ctypes.byref(self._address), *self._request)

    def data_ptr(self):
        return self._address.value or 0

    def record_stream(self, stream):
        _C.call("record_stream", self._address, stream.cuda_stream)

    def __del__(self, deallocate=_C.library.deallocate):
        if self._address:
            deallocate(self._address, *self._request)


def empty(size, *, dtype, device):
    return Tensor(size, int(device.partition(":")[2] or 0))
