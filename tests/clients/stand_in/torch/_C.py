import ctypes
import os
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_void_p

__file__ = os.environ["STAND_IN_LIBRARY"]  # built from caller.cpp

_ARGUMENTS = {
    "allocate": (c_void_p, c_size_t, c_int, c_void_p),
    "deallocate": (c_void_p, c_size_t, c_int, c_void_p),
    "record_stream": (c_void_p, c_void_p),
    "set_memory_fraction": (c_double, c_int),
    "begin_pool": (c_int, c_size_t, c_size_t),
    "end_pool": (c_int, c_size_t, c_size_t),
    "churn": (c_void_p, c_int, c_int, c_size_t, c_bool),
}
# The first lets go of the GIL, as PyTorch does.
library, holding_gil = ctypes.CDLL(__file__), ctypes.PyDLL(__file__)
library.message.restype = c_char_p
for name, types in _ARGUMENTS.items():
    getattr(library, name).argtypes = getattr(holding_gil, name).argtypes = types
backend = "native"
is_initialized = False


class OutOfMemoryError(RuntimeError):
    pass


def call(name, *arguments):
    if backend == "native":
        return
    if status := getattr(library, name)(*arguments):
        raise (RuntimeError, OutOfMemoryError)[status - 1](library.message().decode())


class _cuda_customAllocator:
    def __init__(self, allocate, free):
        self.allocate_fn(allocate)
        self.free_fn(free)

    def __getattr__(self, name):
        return lambda address: setattr(c_void_p.in_dll(library, name), "value", address)


def _cuda_changeCurrentAllocator(allocator):
    global backend
    backend = "pluggable"


def _cuda_clearCublasWorkspaces():
    """The stand-in runs no products, so it has none."""
