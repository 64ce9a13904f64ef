"""Legacy IPC: an allocation from cudaMalloc, opened in another process."""

import fcntl
import struct
from ctypes import string_at
from dataclasses import dataclass
from mmap import PAGESIZE

from allocator.sim import _ledger, _libcuda
from allocator.sim._addresses import round_up
from allocator.sim._captures import CaptureRules
from allocator.sim._contexts import Contexts
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._ledger import Ledger, Reference
from allocator.sim._memory import Memory, slot_size
from allocator.sim._monitor import Monitor
from allocator.sim._regions import Kind, MemoryMap, Region
from allocator.sim._work import Scheduler

_LAZY_ENABLE_PEER_ACCESS = 1
_TAG = b"memory"
_RECORD = struct.Struct("6s3Q")  # the tag, address, size and device


@dataclass(eq=False)
class _Import:
    ledger: Ledger
    reference: Reference
    region: Region
    slot: int
    pages: range
    opens: int = 1


def _pages_under(address: int, size: int) -> range:
    return range(address - address % PAGESIZE, round_up(address + size, PAGESIZE))


class IpcMemory:
    def __init__(
        self,
        monitor: Monitor,
        contexts: Contexts,
        scheduler: Scheduler,
        rules: CaptureRules,
        memory_map: MemoryMap,
        memory: Memory,
    ) -> None:
        self._monitor = monitor
        self._contexts = contexts
        self._scheduler = scheduler
        self._rules = rules
        self._map = memory_map
        self._memory = memory
        self._exports: dict[Region, Reference] = {}
        self._imports: dict[Reference, _Import] = {}
        self._by_address: dict[int, _Import] = {}
        # Pages that straddle two slots stay in the file for good.
        self._straddling: set[int] = set()
        memory.unexport = self._unexport

    def export(self, ptr: int) -> bytes:
        region = self._memory.allocation_at(ptr, Kind.DEVICE)
        self._rules.doubtful_call()
        if region not in self._exports:
            self._move_into_file(region)
            record = _RECORD.pack(_TAG, ptr, region.size, region.device.index)
            self._exports[region] = _ledger.own().add(record)
        return self._exports[region].pack()

    def _move_into_file(self, region: Region) -> None:
        file, inner = _ledger.own().file, self._inner_pages(region)
        pages = _pages_under(region.address, region.size)
        for page in {pages.start, pages.stop - PAGESIZE} - self._straddling:
            if page not in inner:
                _ledger.copy_sparsely(string_at, page, PAGESIZE, file, page)
                _libcuda.map_pages(page, PAGESIZE, True, file, page)
                self._straddling.add(page)
        if inner:
            used = min(inner.stop, pages.stop) - inner.start
            _ledger.copy_sparsely(string_at, inner.start, used * region.written, file, inner.start)
            _libcuda.map_pages(inner.start, len(inner), True, file, inner.start)
        region.file, region.offset, region.written = file, region.address, True

    @staticmethod
    def _inner_pages(region: Region) -> range:
        end = region.address + slot_size(region.size)
        return range(round_up(region.address, PAGESIZE), end - end % PAGESIZE)

    def _unexport(self, region: Region) -> None:
        ledger, offset = _ledger.own(), self._exports.pop(region).offset
        ledger.write(offset, bytes(_RECORD.size))
        if inner := self._inner_pages(region):
            _libcuda.map_pages(inner.start, len(inner), True)
            _libcuda.punch_hole(ledger.file, inner.start, len(inner))
        if ledger.is_locked_by_another(offset):
            self._monitor.forbid(f"free of {region}, which another process has open")

    def open(self, handle: bytes, flags: int = _LAZY_ENABLE_PEER_ACCESS) -> int:
        require(flags == _LAZY_ENABLE_PEER_ACCESS)
        self._rules.unsafe_call()
        user = self._contexts.current().device
        ledger = _ledger.find(reference := Reference.unpack(handle))
        require(reference not in self._exports.values(), Status.INVALID_CONTEXT)
        tag, address, size, index = _RECORD.unpack_from(ledger.read(reference.offset))
        require(tag == _TAG, Status.INVALID_HANDLE)
        owner = self._contexts.device(index)
        require(user.can_access(owner), Status.PEER_ACCESS_UNSUPPORTED)
        if user is not owner:
            self._contexts.ensure_peer(index)
        if known := self._imports.get(reference):
            known.opens += 1
            return known.region.address
        source = _pages_under(address, size)
        slot = self._map.allocations.take(slot_size(len(source) + PAGESIZE))
        pages = range(start := round_up(slot, PAGESIZE), start + len(source))
        _libcuda.map_pages(start, len(pages), True, ledger.file, source.start)
        region = Region(start + address % PAGESIZE, size, Kind.DEVICE, owner, is_imported=True)
        region.file, region.offset = ledger.file, address
        self._map.allocations.assign(slot, region)
        ledger.lock(reference.offset, fcntl.LOCK_SH)
        opened = _Import(ledger, reference, region, slot, pages)
        self._imports[reference] = self._by_address[region.address] = opened
        return region.address

    def close(self, ptr: int) -> None:
        """Close an imported allocation. The last close is assumed to behave like cudaFree."""
        if not (opened := self._by_address.get(ptr)):
            raise CudaError(Status.INVALID_VALUE)
        self._rules.unsafe_call()
        if opened.opens == 1:
            self._scheduler.wait_to_free([opened.region.device])
        opened.opens -= 1
        if opened.opens:
            return
        del self._by_address[ptr], self._imports[opened.reference]
        opened.region.freed = True
        self._map.computed.discard(ptr, opened.region.size)
        _libcuda.map_pages(opened.pages.start, len(opened.pages), True)
        self._map.allocations.give_back(opened.slot)
        opened.ledger.unlock(opened.reference.offset)
        self._memory.check_removal("close", opened.region)
