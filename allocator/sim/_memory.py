"""cudaMalloc and its relatives."""

from collections.abc import Callable
from operator import index
from sys import is_finalizing

from allocator.sim._addresses import round_up
from allocator.sim._captures import CaptureRules
from allocator.sim._contexts import Context, Contexts
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._monitor import Monitor
from allocator.sim._regions import GRANULARITY, Kind, MemoryMap, Region
from allocator.sim._work import Scheduler

_SMALL_UNIT = 512
_LARGEST_SMALL = 1 << 20


def _footprint(size: int) -> int:
    return round_up(size, GRANULARITY if size > _LARGEST_SMALL else _SMALL_UNIT)


def slot_size(size: int) -> int:
    return max(_SMALL_UNIT, 1 << (size - 1).bit_length())


class Memory:
    unexport: Callable[[Region], None]

    def __init__(
        self,
        monitor: Monitor,
        contexts: Contexts,
        scheduler: Scheduler,
        rules: CaptureRules,
        memory_map: MemoryMap,
    ) -> None:
        self._monitor = monitor
        self._contexts = contexts
        self._scheduler = scheduler
        self._rules = rules
        self._map = memory_map
        self._owners: dict[Region, Context] = {}  # only for contexts that are not primary

    def malloc(self, size: int) -> int:
        return self._allocate(size, Kind.DEVICE)

    def malloc_managed(self, size: int, flags: int = 1) -> int:
        require(size and flags in (1, 2))
        return self._allocate(size, Kind.MANAGED)

    def malloc_pinned(self, size: int, flags: int) -> int:
        return self._allocate(size, Kind.PINNED)

    def free(self, ptr: int) -> None:
        if not ptr:
            return
        self._rules.unsafe_call()
        region = self.allocation_at(ptr, Kind.DEVICE, Kind.MANAGED)
        self._scheduler.wait_to_free([region.device])
        self._release(region)
        if region.kind is Kind.DEVICE:
            self._monitor.spend("cudaFree", region.size)
        self.check_removal("free", region)

    def free_pinned(self, ptr: int) -> None:
        if not ptr:
            return
        self._rules.unsafe_call()
        region = self.allocation_at(ptr, Kind.PINNED)
        self._scheduler.wait_to_free(self._contexts.devices)  # any of them may be using it
        self._release(region)
        self._monitor.spend("cudaFreeHost", region.size)
        self.check_removal("free", region)

    def close_context(self, context: Context) -> None:
        for region in [region for region, owner in self._owners.items() if owner is context]:
            self._release(region)

    def check_removal(self, verb: str, region: Region) -> None:
        """In strict mode, forbid a free or unmap with work still queued, or during a capture."""
        if not self._monitor.strict or is_finalizing():  # at exit, queued work no longer matters
            return
        if region.pending:
            self._monitor.forbid(f"{verb} of {region} with work on them still queued")
        if self._rules.open and region.kind is not Kind.PINNED and self._rules.on(region.device):
            self._monitor.forbid(f"{verb} of {region} during a capture on their device")

    def register(self, ptr: int, size: int, flags: int) -> None:
        require(ptr and size)
        self._rules.doubtful_call()
        require(self._map.kind(ptr) is Kind.PAGEABLE, Status.HOST_MEMORY_ALREADY_REGISTERED)
        self._map.registered[ptr] = Region(ptr, size, Kind.PINNED, self._contexts.current().device)
        self._monitor.spend("cudaHostAlloc", size)

    def unregister(self, ptr: int) -> None:
        require(ptr in self._map.registered, Status.HOST_MEMORY_NOT_REGISTERED)
        self._rules.doubtful_call()
        region = self._map.registered[ptr]
        self._scheduler.wait_for_region(region)
        region.freed = True
        self._map.registered.pop(ptr, None)
        self._monitor.spend("cudaFreeHost", region.size)

    def get_info(self) -> tuple[int, int]:
        device = self._contexts.current().device
        self._rules.doubtful_call()
        self._monitor.spend("cudaMemGetInfo")
        free = device.capacity - device.used_bytes - device.unreported_free_bytes
        return max(0, free), device.capacity

    def attributes(self, ptr: int) -> tuple[int, int, int, int]:
        """The device, the device pointer, the host pointer and the kind."""
        region = self._map.find(ptr)
        if region is None:
            return -2, 0, ptr, Kind.PAGEABLE.value
        host_pointer = 0 if region.kind is Kind.DEVICE else ptr
        return region.device.index, ptr, host_pointer, region.kind.value

    def _allocate(self, size: int, kind: Kind) -> int:
        size = index(size)
        if not 0 <= size < 2**64:
            raise OverflowError(f"{size} does not fit in size_t")
        context = self._contexts.current()
        device = context.device
        self._rules.unsafe_call()
        if size == 0:
            return 0
        charge = _footprint(size) if kind is Kind.DEVICE else 0
        require(not charge or device.used_bytes + charge <= device.capacity, Status.OUT_OF_MEMORY)
        address = self._map.allocations.take(slot_size(size))
        # The host can write pinned and managed memory unseen, so those count as written.
        region = Region(address, size, kind, device, written=kind is not Kind.DEVICE)
        self._map.allocations.assign(address, region)
        if not context.is_primary:
            self._owners[region] = context
        if charge:
            device.charge(charge)
            self._monitor.spend("cudaMalloc", size)
        elif kind is Kind.PINNED:
            self._monitor.spend("cudaHostAlloc", size)
        if self._monitor.strict:
            region.spoil()
        return address

    def allocation_at(self, ptr: int, *kinds: Kind) -> Region:
        region = self._map.allocations.owner(ptr)
        if region is None or region.address != ptr or region.kind not in kinds:
            raise CudaError(Status.INVALID_VALUE)
        require(not region.is_imported)
        return region

    def _release(self, region: Region) -> None:
        require(not region.freed)  # Another thread may have freed it while this one waited.
        region.freed = True
        self._owners.pop(region, None)
        self._map.allocations.give_back(region.address)
        if region.kind is Kind.DEVICE:
            region.device.refund(_footprint(region.size))
        self._map.computed.discard(region.address, region.size)
        if region.written:
            region.zero(region.address, region.size)
        if region.file >= 0:
            self.unexport(region)
