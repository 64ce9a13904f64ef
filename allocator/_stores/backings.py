"""Functions that allocate a whole segment. Dropping an allocation frees it, unless noted."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._cuda import virtual
from .._cuda.cupy import cupy, runtime
from .._device.device import Device, get_device

RawAllocator = Callable[[int], Any]

_IDENTITIES = ("Memory", "ManagedMemory", "SystemMemory", "MemoryAsync", "UnownedMemory")


class Allocation(NamedTuple):
    address: int
    identity: str  # what kind of memory it is, in CuPy's words
    free: Callable[[], object]
    mapping: virtual.Mapping | None = None  # set if it can be unmapped while its addresses stay


def from_driver(size: int) -> Allocation:
    memory = cupy.cuda.Memory(size)
    try:
        return _owned(memory, "Memory", runtime.free)
    except BaseException:
        get_device(memory.device_id).discarded.append(memory)  # A capture may be open.
        del memory
        raise


def managed(size: int) -> Allocation:
    return from_function(cupy.cuda.malloc_managed, size)


def from_function(raw: RawAllocator, size: int) -> Allocation:
    pointer = raw(size)
    if not isinstance(pointer, cupy.cuda.MemoryPointer):
        raise TypeError(f"the pool's allocator must return a MemoryPointer, not {pointer!r}")
    if not pointer.ptr:
        raise MemoryError("the pool's allocator returned a null pointer")
    if raw is cupy.cuda.malloc_managed:
        return _owned(pointer.mem, "ManagedMemory", runtime.free)
    kinds = [kind.__name__ for kind in type(pointer.mem).__mro__]
    known = next((kind for kind in kinds if kind in _IDENTITIES), kinds[0])
    return Allocation(pointer.ptr, getattr(pointer.mem, "identity", known), [pointer].clear)


def pinned(size: int) -> Allocation:
    memory = cupy.cuda.PinnedMemory.__new__(cupy.cuda.PinnedMemory)
    memory.ptr = 0  # Its destructor reads this, even if Ctrl-C comes before the constructor runs.
    memory.__init__(size, runtime.hostAllocPortable)
    return _owned(memory, "PinnedMemory", runtime.freeHost)


def _owned(memory: Any, identity: str, free_at: Callable[[int], object]) -> Allocation:
    """Wrap CuPy's memory so that `free` calls the driver directly. Without the GIL, merely dropping
    the object may leave the free to the thread that allocated it."""

    def free() -> None:
        address, memory.ptr = memory.ptr, 0
        free_at(address)

    return Allocation(memory.ptr, identity, free)


def addresses(size: int, granule: int) -> Allocation:
    """Reserve an address range with no memory behind it. Only `free` gives it back."""
    address = virtual.reserve_addresses(size, granule)
    return Allocation(address, "Memory", lambda: virtual.free_addresses(address, size))


def mapped(device: Device, granule: int, size: int) -> Allocation:
    """Allocate a segment of virtual memory, which can be paused, unlike one from cudaMalloc."""
    whole = addresses(size := size + -size % granule, granule)
    mapping = virtual.Mapping(virtual.Handle(size), whole.address)
    owner = _MappingOwner(whole, mapping)
    try:
        mapping.renew(device.index)
        mapping.map_for_use(device.index)
        return whole._replace(free=owner.free, mapping=mapping)
    except BaseException:
        device.discarded.append(owner)  # A capture may be open.
        del owner
        raise


class _MappingOwner:
    def __init__(self, whole: Allocation, mapping: virtual.Mapping) -> None:
        self._left = [(whole, mapping)]

    def free(self) -> None:
        for whole, mapping in self._left[:]:
            mapping.discard()
            self._left.clear()
            whole.free()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if vars(self) and not is_finalizing():
            self.free()
