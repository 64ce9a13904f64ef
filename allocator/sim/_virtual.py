"""Virtual memory management: addresses and physical memory, obtained separately and mapped."""

import os
import struct
from itertools import count
from mmap import PAGESIZE

from allocator.sim import _libcuda
from allocator.sim._addresses import round_up
from allocator.sim._captures import CaptureRules
from allocator.sim._contexts import Contexts
from allocator.sim._devices import Device
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._ledger import copy_sparsely
from allocator.sim._memory import Memory
from allocator.sim._monitor import Monitor
from allocator.sim._regions import (
    GRANULARITY,
    READ,
    READ_WRITE,
    Kind,
    Mapping,
    MemoryMap,
    Physical,
    Reservation,
)

POSIX_FD, FABRIC = 1, 8
# What follows the memory in an exported file: the tag, device, handle types and RDMA flag
_TAG = b"physical"
_TRAILER = struct.Struct("8s2I?")


class VirtualMemory:
    def __init__(
        self,
        monitor: Monitor,
        contexts: Contexts,
        rules: CaptureRules,
        memory_map: MemoryMap,
        memory: Memory,
    ) -> None:
        self._monitor = monitor
        self._contexts = contexts
        self._rules = rules
        self._map = memory_map
        self._memory = memory
        self._handles = count(0x70_0000_0000, 16)
        self._physical: dict[int, Physical] = {}
        self._file = -1
        self._file_size = 0
        self.address_limit: int | None = None
        self.reserved_addresses = 0

    def granularity(self, device: int, recommended: int) -> int:
        owner = self._capable(device)
        require(recommended in (0, 1))
        return owner.recommended_granularity if recommended else GRANULARITY

    def reserve(self, size: int, alignment: int, hint: int, flags: int) -> int:
        require(any(d.supports_vmm for d in self._contexts.devices), Status.NOT_SUPPORTED)
        require(size and size % PAGESIZE == hint % PAGESIZE == flags == 0)
        require(alignment & (alignment - 1) == 0)
        self._rules.doubtful_call()
        fits = self.address_limit is None or self.reserved_addresses + size <= self.address_limit
        require(fits, Status.OUT_OF_MEMORY)
        slack = max(0, alignment - GRANULARITY)
        slot = self._map.reservations.take(round_up(size, GRANULARITY) + slack)
        reservation = Reservation(slot, round_up(slot, alignment or 1), size)
        self._map.reservations.assign(slot, reservation)
        self.reserved_addresses += size
        return reservation.address

    def free_addresses(self, address: int, size: int) -> None:
        self._rules.doubtful_call()
        reservation = self._reservation_around(address, size)
        require(size == reservation.size and not reservation.mappings)
        self._map.reservations.give_back(reservation.slot)
        self.reserved_addresses -= size

    def create(self, size: int, device: int, handle_types: int, rdma: bool) -> int:
        owner = self._capable(device)
        require(size and size % GRANULARITY == 0)
        if handle_types or rdma:
            _check_features(owner, handle_types, rdma)
        self._rules.doubtful_call()
        require(owner.used_bytes + size <= owner.capacity, Status.OUT_OF_MEMORY)
        offset = self._extend_file(size)
        owner.charge(size)
        self._monitor.spend("cuMemCreate", size)
        handle = next(self._handles)
        self._physical[handle] = Physical(
            handle, self._file, offset, size, owner, handle_types, rdma
        )
        return handle

    def retain(self, address: int) -> int:
        """The handle that is mapped at an address, even if it has been released since."""
        self._rules.doubtful_call()
        mapping = self._map.find(address)
        if not isinstance(mapping, Mapping):
            raise CudaError(Status.INVALID_VALUE)
        physical = self._physical[mapping.physical.handle] = mapping.physical
        physical.retains += 1
        return physical.handle

    def release(self, handle: int) -> None:
        physical = self.resolve(handle)
        self._rules.doubtful_call()
        physical.retains -= 1
        if not physical.retains:
            del self._physical[handle]
            self._monitor.spend("cuMemRelease", physical.size)
            self._free_if_unused(physical)

    def check_export(self, handle: int, handle_type: int) -> None:
        physical = self.resolve(handle)
        self._rules.doubtful_call()
        require(handle_type in (POSIX_FD, FABRIC) and handle_type & physical.handle_types)

    def export_file(self, handle: int) -> int:
        """Move the memory to its own file, which lasts while any process holds it open."""
        physical = self.resolve(handle)
        if not physical.has_own_file:
            old, file, size = physical.file, _libcuda.memory_file(), physical.size
            kind = physical.device.index, physical.handle_types, physical.is_rdma_capable
            os.pwrite(file, _TRAILER.pack(_TAG, *kind), size)
            copy_sparsely(lambda at, n: os.pread(old, n, at), physical.offset, size, file, 0)
            for address in physical.addresses:
                _libcuda.map_pages(address, size, True, file, 0)
            _libcuda.punch_hole(old, physical.offset, size)
            physical.file, physical.offset, physical.has_own_file = file, 0, True
        return os.dup(physical.file)

    def import_file(self, file: int) -> int:
        self._rules.doubtful_call()
        try:
            size = os.fstat(file).st_size - _TRAILER.size
            tag, device, types, rdma = _TRAILER.unpack(os.pread(file, _TRAILER.size, size))
        except (OSError, OverflowError):
            raise CudaError(Status.INVALID_VALUE) from None
        require(tag == _TAG)
        owner, handle = self._capable(device), next(self._handles)
        physical = Physical(handle, os.dup(file), 0, size, owner, types, rdma, fresh=False)
        physical.has_own_file = physical.is_imported = True
        self._physical[handle] = physical
        return handle

    def map(self, address: int, size: int, offset: int, handle: int, flags: int) -> None:
        physical = self.resolve(handle)
        require(0 < size <= physical.size)
        require(address % GRANULARITY == size % GRANULARITY == flags == 0)
        require(offset == 0 and size == physical.size, Status.NOT_SUPPORTED)
        self._rules.doubtful_call()
        reservation = self._reservation_around(address, size)
        below = reservation.mapping_at(address + size - 1)
        require(below is None or below.address + below.size <= address)
        try:
            _libcuda.map_pages(address, size, True, physical.file, physical.offset)
        except OSError:
            raise CudaError(Status.OUT_OF_MEMORY) from None
        mapping = Mapping(address, size, Kind.DEVICE, physical.device, physical=physical)
        reservation.mappings.insert(reservation.index_after(address), mapping)
        physical.addresses.add(address)
        self._monitor.spend("cuMemMap", size)
        if physical.fresh and self._monitor.strict:
            mapping.spoil()
        physical.fresh = False

    def unmap(self, address: int, size: int) -> None:
        """Unmap without waiting. Work that is still queued on these addresses faults."""
        self._rules.doubtful_call()
        mappings = self._whole_mappings(address, size)
        reservation = self._reservation_around(address, size)
        first = reservation.index_after(address) - 1
        del reservation.mappings[first : first + len(mappings)]
        _libcuda.map_pages(address, size, False)
        self._map.computed.discard(address, size)
        for mapping in mappings:
            mapping.freed = True
            for user in mapping.access:
                mapping.device.connect(user, -1)
            reservation.unmapped.add(mapping.address)
            mapping.physical.addresses.remove(mapping.address)
            self._free_if_unused(mapping.physical)
            self._monitor.spend("cuMemUnmap", mapping.size)
        if self._monitor.strict and len(mappings) > 1:
            self._monitor.forbid(f"one unmap of {len(mappings)} mappings at {address:#x}")
        self._memory.check_removal("unmap", mappings[0])

    def set_access(self, address: int, size: int, grants: list[tuple[int, int]]) -> None:
        """`grants` pairs devices with access flags."""
        require(grants and all(access in (0, READ, READ_WRITE) for _, access in grants))
        access = {self._capable(device): access for device, access in grants}
        self._rules.doubtful_call()
        mappings = self._whole_mappings(address, size)
        if not all(device.permits_rdma_access for device in access):
            require(not any(m.physical.is_rdma_capable for m in mappings), Status.NOT_PERMITTED)
        for owner in {mapping.device for mapping in mappings}:
            require(all(user.can_access(owner) for user in access), Status.INVALID_DEVICE)
            owner.require_room_for(set(access))
        for mapping in mappings:
            for user in access.keys() - mapping.access.keys():
                mapping.device.connect(user, 1)
            mapping.access.update(access)
            self._monitor.spend("cuMemSetAccess", mapping.size)

    def resolve(self, handle: int) -> Physical:
        return self._monitor.look_up(self._physical, handle, "memory handle")

    def _capable(self, index: int) -> Device:
        device = self._contexts.device(index)
        require(device.supports_vmm, Status.NOT_SUPPORTED)
        return device

    def _reservation_around(self, address: int, size: int) -> Reservation:
        found = self._map.reservations.owner(address)
        if found is None or not found.address <= address <= found.address + found.size - size:
            raise CudaError(Status.INVALID_VALUE)
        return found

    def _whole_mappings(self, address: int, size: int) -> list[Mapping]:
        """The mappings that tile a range exactly."""
        found = [each for each in self._map.cover(address, size) if isinstance(each, Mapping)]
        require(found and found[0].address == address and sum(m.size for m in found) == size)
        return found

    def _extend_file(self, size: int) -> int:
        """Return the offset of new space. The file is sparse, so offsets need never be reused."""
        try:
            if self._file < 0:
                self._file = _libcuda.memory_file()
            os.ftruncate(self._file, self._file_size + size)
        except (OSError, OverflowError):
            raise CudaError(Status.OUT_OF_MEMORY) from None
        self._file_size += size
        return self._file_size - size

    def _free_if_unused(self, physical: Physical) -> None:
        if physical.retains or physical.addresses:
            return
        if not physical.is_imported:
            physical.device.refund(physical.size)
        if physical.has_own_file:
            os.close(physical.file)
        else:
            _libcuda.punch_hole(physical.file, physical.offset, physical.size)


def _check_features(device: Device, handle_types: int, rdma: bool) -> None:
    require(not handle_types & ~(POSIX_FD | FABRIC), Status.NOT_SUPPORTED)
    for asked, supported, permitted in (
        (handle_types & POSIX_FD, device.supports_posix_fd, device.permits_posix_fd),
        (handle_types & FABRIC, device.supports_fabric, device.permits_fabric),
        (rdma, device.supports_rdma, device.permits_rdma),
    ):
        if asked:
            require(supported, Status.NOT_SUPPORTED)
            require(permitted, Status.NOT_PERMITTED)
