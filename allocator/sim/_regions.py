"""The map of memory: what lies at an address, and who may touch it."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

from allocator.sim import _libcuda
from allocator.sim._addresses import AddressSpace, zero
from allocator.sim._computed import Computed
from allocator.sim._devices import Device

GRANULARITY = 2 << 20
READ, READ_WRITE = 1, 3

_LOWEST_ADDRESS = 1 << 20
_JUNK = 0xA5
_JUNK_BYTES = 8 << 10
_address = attrgetter("address")


class Kind(IntEnum):
    """cudaMemoryType."""

    PAGEABLE = 0
    PINNED = 1
    DEVICE = 2
    MANAGED = 3


class Span(NamedTuple):
    """Bytes that a piece of work touches."""

    address: int
    size: int
    access: int
    device: Device | None = None  # the device that touches them, if not the stream's


@dataclass(eq=False, slots=True)
class Region:
    """An allocation from cudaMalloc or one of its relatives."""

    address: int
    size: int
    kind: Kind
    device: Device
    pending: int = 0  # queued operations that touch it
    written: bool = False
    freed: bool = False
    is_imported: bool = False
    file: int = -1  # If other processes can see the region, this file holds it from `offset` on.
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.size} bytes at {self.address:#x}"

    def denies(self, device: Device, access: int, by_kernel: bool) -> str | None:
        if by_kernel and self.kind is Kind.DEVICE and device is not self.device:
            return None if self.device.index in device.peers else "peer access is not enabled"
        return None

    def zero(self, address: int, size: int) -> None:
        if self.file < 0:
            zero(address, size)
        elif not _libcuda.punch_hole(self.file, self.offset + address - self.address, size):
            _libcuda.fill(address, 0, size)

    def spoil(self) -> None:
        """Fill with junk, but only the ends of a big block, so that it costs no real memory."""
        size = min(self.size, _JUNK_BYTES)
        _libcuda.fill(self.address, _JUNK, size)
        _libcuda.fill(self.address + self.size - size, _JUNK, size)
        self.written = True


@dataclass(eq=False, slots=True)
class Physical:
    """Memory from cuMemCreate: a range of a sparse file, so that it can be mapped anywhere."""

    handle: int
    file: int
    offset: int
    size: int
    device: Device
    handle_types: int  # a mask of the ways in which it can be exported
    is_rdma_capable: bool
    retains: int = 1  # how many times the handle has yet to be released
    addresses: set[int] = field(default_factory=set)  # where it is mapped
    fresh: bool = True
    has_own_file: bool = False  # true once it is exported or imported
    is_imported: bool = False


@dataclass(eq=False, slots=True, kw_only=True)
class Mapping(Region):
    """The result of one cuMemMap."""

    physical: Physical
    access: dict[Device, int] = field(default_factory=dict)

    def denies(self, device: Device, access: int, by_kernel: bool) -> str | None:
        if self.access.get(device, 0) & access == access:
            return None
        return f"cuMemSetAccess has not given device {device.index} that access"

    def zero(self, address: int, size: int) -> None:
        offset = self.physical.offset + address - self.address
        if not _libcuda.punch_hole(self.physical.file, offset, size):
            _libcuda.fill(address, 0, size)


@dataclass(eq=False, slots=True)
class Reservation:
    slot: int  # below `address`, if that needed aligning
    address: int
    size: int
    mappings: list[Mapping] = field(default_factory=list)  # by address
    unmapped: set[int] = field(default_factory=set)  # where mappings once began

    def index_after(self, address: int) -> int:
        return bisect_right(self.mappings, address, key=_address)

    def mapping_at(self, address: int) -> Mapping | None:
        index = self.index_after(address)
        return self.mappings[index - 1] if index else None


class MemoryMap:
    def __init__(self, strict: bool) -> None:
        # CUDA promises 256-byte alignment, so strict mode gives exactly that.
        self.allocations: AddressSpace[Region] = AddressSpace(True, skew=256 if strict else 0)
        self.reservations: AddressSpace[Reservation] = AddressSpace(False, GRANULARITY)
        self.registered: dict[int, Region] = {}  # host memory pinned by cudaHostRegister
        self.computed = Computed()

    def find(self, address: int) -> Region | None:
        region = self.allocations.owner(address)
        if region is None and (reservation := self.reservations.owner(address)):
            region = reservation.mapping_at(address)
        if region is not None:
            return region if address < region.address + region.size else None
        for region in self.registered.values():
            if region.address <= address < region.address + region.size:
                return region
        return None

    def kind(self, address: int) -> Kind:
        """A stale pointer still counts as device memory, so that using it faults."""
        if region := self.find(address):
            return region.kind
        stale = address in self.allocations or address in self.reservations
        return Kind.DEVICE if stale else Kind.PAGEABLE

    def pointee(self, word: int) -> Span | None:
        """The byte that a kernel is taken to touch, if a word of its arguments is a pointer."""
        if word < _LOWEST_ADDRESS:
            return None
        if self.find(word) is None:
            if self.find(word - 1) is not None and not self._once_began(word):
                return Span(word - 1, 1, READ)  # it points just past the end
            if self.kind(word) is Kind.PAGEABLE:
                return None
        return Span(word, 1, READ)

    def _once_began(self, address: int) -> bool:
        """Whether an allocation or a mapping that is now gone began there."""
        if reservation := self.reservations.owner(address):
            return address in reservation.unmapped
        return self.allocations.was_handed_out(address)

    def cover(self, address: int, size: int) -> Iterator[Region]:
        """The regions under a range, up to the first gap. Only mappings can be spanned."""
        end = address + size
        region = self.find(address)
        while region is not None:
            yield region
            address = region.address + region.size
            if address >= end or not isinstance(region, Mapping):
                return
            region = self.find(address)

    def objection(self, span: Span, device: Device, by_kernel: bool) -> str | None:
        """Return why `device` may not touch `span` now, or None if it may."""
        reached = span.address
        for region in self.cover(span.address, span.size):
            if denial := region.denies(span.device or device, span.access, by_kernel):
                return denial
            reached = region.address + region.size
        if reached < span.address + span.size:
            return f"{reached:#x} is freed, unmapped or out of bounds"
        return None
