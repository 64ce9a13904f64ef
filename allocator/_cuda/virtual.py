"""Virtual memory: addresses and pages, which are obtained separately and then mapped."""

import ctypes
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import access
from .driver import OUT_OF_MEMORY, call, check, status_of
from .libraries import bindings

# Handle types
POSIX_FD, FABRIC = 1, 8
# Device attributes
_HAS_VIRTUAL_MEMORY, _HAS_POSIX_FD, _HAS_RDMA, _HAS_FABRIC = 102, 103, 110, 128
_INVALID_VALUE = 1


def _has(device: int, attribute: int) -> bool:
    status, value = bindings.cuDeviceGetAttribute(bindings.CUdevice_attribute(attribute), device)
    check(0 if status == _INVALID_VALUE else status)  # The driver is older than the attribute.
    return bool(value)


def is_supported(device: int) -> bool:
    return _has(device, _HAS_VIRTUAL_MEMORY)


def handle_types_of(properties: Any) -> ctypes.c_int:
    """Return a view of the `requestedHandleTypes` field. It is a set of flags, but cuda-bindings
    treats it as an enumeration."""
    return ctypes.c_int.from_address(properties.getPtr() + 4)


def _properties(device: int, handle_types: int, rdma: bool) -> Any:
    properties = bindings.CUmemAllocationProp()
    properties.type = bindings.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    handle_types_of(properties).value = handle_types
    properties.allocFlags.gpuDirectRDMACapable = rdma
    access.locate(properties.location, device)
    return properties


@functools.cache
def page_kinds(device: int) -> list[Any]:
    """Return the allocation properties to try, the most shareable first. A device may refuse a kind
    that it reports, so each refusal removes one. Once a page works, only its kind is left."""
    offered = POSIX_FD * _has(device, _HAS_POSIX_FD) | FABRIC * _has(device, _HAS_FABRIC)
    handle_types = dict.fromkeys((offered, offered & POSIX_FD, offered & FABRIC, 0))
    rdma = dict.fromkeys((_has(device, _HAS_RDMA), False))
    return [_properties(device, *kind) for kind in itertools.product(handle_types, rdma)]


def _fall_back(device: int, error: RuntimeError) -> bool:
    """Move on to the next kind of page, and return whether to retry. Drivers report a refusal in
    many ways, so any driver error but out-of-memory counts as one."""
    kinds = page_kinds(device)
    if len(kinds) == 1 or status_of(error) in (None, OUT_OF_MEMORY):
        return False
    del kinds[0]
    return True


def granularity(device: int) -> int:
    """Return the recommended granularity, since NCCL registers only multiples of that."""
    option = bindings.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    return int(call(bindings.cuMemGetAllocationGranularity, page_kinds(device)[0], option))


def reserve_addresses(size: int, alignment: int) -> int:
    return int(call(bindings.cuMemAddressReserve, size, alignment, 0, 0))


def free_addresses(address: int, size: int) -> None:
    call(bindings.cuMemAddressFree, address, size)


def has_addresses(size: int) -> bool:
    status, address = bindings.cuMemAddressReserve(size, 0, 0, 0)
    if status == OUT_OF_MEMORY:
        return False
    check(status)
    free_addresses(address, size)
    return True


@contextmanager
def _handle_at(address: int) -> Iterator[Any]:
    handle = call(bindings.cuMemRetainAllocationHandle, address)
    try:
        yield handle
    finally:
        call(bindings.cuMemRelease, handle)


def can_export_page(address: int) -> bool:
    with _handle_at(address) as handle:
        properties = call(bindings.cuMemGetAllocationPropertiesFromHandle, handle)
    return bool(handle_types_of(properties).value & POSIX_FD)


def export_page(address: int) -> int:
    """Return a file descriptor, which is the caller's to close."""
    as_file = bindings.CUmemAllocationHandleType(POSIX_FD)
    with _handle_at(address) as handle:
        return int(call(bindings.cuMemExportToShareableHandle, handle, as_file, 0))


def import_page(file: int, address: int, size: int) -> None:
    """Map another process's page. Unmapping it drops this process's reference to the memory."""
    as_file = bindings.CUmemAllocationHandleType(POSIX_FD)
    handle = call(bindings.cuMemImportFromShareableHandle, file, as_file)
    try:
        call(bindings.cuMemMap, address, size, 0, handle, 0)
    finally:
        call(bindings.cuMemRelease, handle)


class _Steps:
    """Driver calls that are remembered, so that a failed or interrupted step can be undone."""

    __slots__ = ("_outcomes",)

    def __init__(self, *steps: str) -> None:
        self._outcomes: dict[str, Any] = dict.fromkeys(steps)

    def _take(self, step: str, function: Any, *arguments: object) -> None:
        # Ctrl-C during a call is raised as it returns, before an assignment could store its
        # result. This calls and stores with no bytecode in between.
        self._outcomes.update(zip([step], itertools.starmap(function, [arguments]), strict=True))
        check(self._outcomes[step][0])

    def _took(self, step: str) -> bool:
        outcome = self._outcomes[step]
        return outcome is not None and not outcome[0]


class Handle(_Steps):
    """Physical memory, which may be mapped at several addresses."""

    __slots__ = ("addresses", "device", "size")

    def __init__(self, size: int) -> None:
        super().__init__("create", "release")
        self.size = size
        self.device = -1  # until it is created
        self.addresses: set[int] = set()

    @property
    def value(self) -> Any:
        return self._outcomes["create"][1]

    def create(self, device: int) -> None:
        self.device = device
        while not self._took("create"):
            try:
                self._take("create", bindings.cuMemCreate, self.size, page_kinds(device)[0], 0)
            except RuntimeError as error:
                if not _fall_back(device, error):
                    raise

    def release_if_unused(self) -> None:
        if not self.addresses and self._took("create") and not self._took("release"):
            self._take("release", bindings.cuMemRelease, self.value)


class Mapping(_Steps):
    """A handle mapped at one address. Discarding a handle's last mapping releases the handle."""

    __slots__ = ("address", "handle", "is_forgotten")

    def __init__(self, handle: Handle, address: int) -> None:
        super().__init__("map", "unmap")
        self.handle = handle
        self.address = address
        # If this is set, the address may belong to another mapping by now.
        self.is_forgotten = False

    @property
    def is_mapped(self) -> bool:
        return self._took("map") and not self._took("unmap")

    def map(self) -> None:
        handle = self.handle
        handle.addresses.add(self.address)
        self._take("map", bindings.cuMemMap, self.address, handle.size, 0, handle.value, 0)
        access.mapped[handle.device][self.address] = handle.size

    def renew(self, device: int) -> None:
        """Replace the handle with a new one of the same size, which is not yet mapped."""
        self.discard()
        self.handle, self._outcomes = Handle(self.handle.size), dict.fromkeys(self._outcomes)
        self.handle.create(device)

    def map_for_use(self, device: int) -> None:
        self.map()
        while not grant_access(device, self.address, self.handle.size):
            self.renew(device)
            self.map()

    def discard(self) -> None:
        if self.is_mapped:
            access.mapped[self.handle.device].pop(self.address, None)
            self._take("unmap", bindings.cuMemUnmap, self.address, self.handle.size)
        self.handle.addresses.discard(self.address)
        self.handle.release_if_unused()


def grant_access(device: int, address: int, size: int) -> bool:
    """Make mapped pages accessible. Return False if the device refuses their kind only at this
    step, in which case the caller must make new pages."""
    try:
        access.grant(device, address, size)
    except RuntimeError as error:
        if not _fall_back(device, error):
            raise
        return False
    del page_kinds(device)[1:]
    return True
