"""Getting whole allocations of device memory from CuPy's raw allocator."""

from collections.abc import Callable
from typing import Any

from . import driver
from .libraries import cupy, runtime

RawAllocator = Callable[[int], Any]


def is_out_of_memory(error: Exception) -> bool:
    """Whether a backing is saying that it has no room, rather than that something is broken."""
    if isinstance(error, runtime.CUDARuntimeError):
        return bool(error.status == driver.OUT_OF_MEMORY)
    return isinstance(error, MemoryError)


def allocate_whole(raw: RawAllocator | None, size: int) -> Any:
    """A MemoryPointer that frees its memory when it is dropped."""
    if raw is None:
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
    pointer = raw(size)
    if not isinstance(pointer, cupy.cuda.MemoryPointer):
        raise TypeError(f"the pool's allocator must return a MemoryPointer, not {pointer!r}")
    if not pointer.ptr:
        raise MemoryError("the pool's allocator returned a null pointer")
    return pointer


def free_whole(raw: RawAllocator | None, pointer: Any) -> None:
    """Free it now if it is surely ours alone. Anything else is freed by dropping it.

    Without a GIL, dropping may leave the destructor for the allocating thread to run later.
    """
    if raw is None or raw is cupy.cuda.malloc_managed:
        address, pointer.mem.ptr = pointer.mem.ptr, 0
        runtime.free(address)


def free_bytes() -> int:
    """The current device's estimate."""
    return int(runtime.memGetInfo()[0])
