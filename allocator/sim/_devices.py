"""Simulated devices: their attributes, peer connections and memory use."""

from collections import Counter
from dataclasses import dataclass, field

from allocator._sizes import parse_bytes
from allocator.sim._errors import Status, require

NAME = b"Simulated GPU (kernels are not executed)"

# CUDA's attribute number: the switch of `Device` that it reports.
_SWITCHES = {
    89: "supports_oversubscription",
    102: "supports_vmm",
    103: "supports_posix_fd",
    110: "supports_rdma",
    128: "supports_fabric",
}

# CUDA's attribute number: (the key in cudaGetDeviceProperties, the value).
_ATTRIBUTES = {
    1: ("maxThreadsPerBlock", 1024),
    8: ("sharedMemPerBlock", 48 << 10),
    9: ("totalConstMem", 64 << 10),
    10: ("warpSize", 32),
    12: ("regsPerBlock", 65536),
    13: ("clockRate", 1_000_000),
    14: ("textureAlignment", 512),
    15: ("deviceOverlap", 1),
    16: ("multiProcessorCount", 64),
    17: ("kernelExecTimeoutEnabled", 0),
    18: ("integrated", 0),
    19: ("canMapHostMemory", 1),
    20: ("computeMode", 0),
    31: ("concurrentKernels", 1),
    32: ("ECCEnabled", 0),
    34: ("pciDeviceID", 0),
    35: ("tccDriver", 0),
    36: ("memoryClockRate", 1_000_000),
    37: ("memoryBusWidth", 512),
    38: ("l2CacheSize", 32 << 20),
    39: ("maxThreadsPerMultiProcessor", 2048),
    40: ("asyncEngineCount", 2),
    41: ("unifiedAddressing", 1),
    50: ("pciDomainID", 0),
    75: ("major", 8),
    76: ("minor", 0),
    78: ("streamPrioritiesSupported", 1),
    81: ("sharedMemPerMultiprocessor", 164 << 10),
    82: ("regsPerMultiprocessor", 65536),
    83: ("managedMemory", 1),
    84: ("isMultiGpuBoard", 0),
    88: ("pageableMemoryAccess", 0),
    95: ("cooperativeLaunch", 1),
    97: ("sharedMemPerBlockOptin", 163 << 10),
    106: ("maxBlocksPerMultiProcessor", 32),
    125: ("ipcEventSupported", 1),
}
_BLOCK_LIMITS = (1024, 1024, 64)
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_PCI_BUS = 33


@dataclass(eq=False)
class Usage:
    """Bytes in use, and the most that ever were."""

    used_bytes: int = 0
    peak_bytes: int = 0

    def add(self, count: int) -> None:
        self.used_bytes += count
        if self.used_bytes > self.peak_bytes:
            self.peak_bytes = self.used_bytes


@dataclass(eq=False, kw_only=True)
class Device(Usage):
    """One simulated GPU."""

    index: int
    capacity: int
    total: Usage = field(repr=False)  # of all devices together
    # Features that the attributes report. Asking for a feature that is off gives NOT_SUPPORTED.
    supports_oversubscription: bool = True
    supports_vmm: bool = True
    supports_posix_fd: bool = True
    supports_fabric: bool = False
    supports_rdma: bool = True
    # Whether cuMemCreate grants a feature that is reported, or gives NOT_PERMITTED.
    permits_posix_fd: bool = True
    permits_fabric: bool = True
    permits_rdma: bool = True
    permits_rdma_access: bool = True  # whether cuMemSetAccess accepts RDMA-capable memory
    supports_peer_access: bool = True
    max_peers: int | None = None  # eight, on hardware without an NVSwitch
    recommended_granularity: int = 2 << 20
    # Whether a query of the legacy stream covers blocking streams, which CUDA does not promise.
    legacy_query_covers_others: bool = True
    # The primary context lives while the runtime or a caller of the driver holds it.
    held_by_runtime: bool = field(default=False, repr=False)
    retains: int = field(default=0, repr=False)
    peers: set[int] = field(default_factory=set, repr=False)
    # How many grants of access, in either direction, tie it to each other device
    connections: Counter[int] = field(default_factory=Counter, repr=False)
    _unreported_free_bytes: int = field(default=0, repr=False)

    @property
    def unreported_free_bytes(self) -> int:
        """How much less free memory cudaMemGetInfo reports than can be allocated."""
        return self._unreported_free_bytes

    @unreported_free_bytes.setter
    def unreported_free_bytes(self, size: int | str) -> None:
        self._unreported_free_bytes = parse_bytes(size, "unreported_free_bytes")

    @property
    def has_context(self) -> bool:
        return self.held_by_runtime or self.retains > 0

    def can_access(self, other: "Device") -> bool:
        return other is self or (self.supports_peer_access and other.supports_peer_access)

    def require_room_for(self, others: "set[Device]") -> None:
        """Raise if connecting this device to `others` would give any device too many peers."""
        for device, new in (self, others), *((other, {self}) for other in others):
            peers = {*+device.connections, *(each.index for each in new)} - {device.index}
            fits = device.max_peers is None or len(peers) <= device.max_peers
            require(fits, Status.TOO_MANY_PEERS)

    def connect(self, other: "Device", count: int) -> None:
        self.connections[other.index] += count
        other.connections[self.index] += count

    def charge(self, count: int) -> None:
        require(self.used_bytes + count <= self.capacity, Status.OUT_OF_MEMORY)
        self.add(count)
        self.total.add(count)

    def refund(self, count: int) -> None:
        self.add(-count)
        self.total.add(-count)

    def attribute(self, number: int) -> int:
        """Features that the table leaves out are reported as absent."""
        require(number > 0)
        if number in _SWITCHES:
            return int(getattr(self, _SWITCHES[number]))
        if number == _PCI_BUS:
            return self.index + 1
        if 2 <= number <= 7:
            return (_BLOCK_LIMITS + _GRID_LIMITS)[number - 2]
        return _ATTRIBUTES[number][1] if number in _ATTRIBUTES else 0

    @property
    def uuid(self) -> bytes:
        return b"simulated-gpu-%02d" % self.index

    def pci_address(self) -> str:
        return f"0000:{self.attribute(_PCI_BUS):02X}:00.0"

    def properties(self) -> dict[str, object]:
        return dict(_ATTRIBUTES.values()) | {
            "name": NAME,
            "concurrentManagedAccess": int(self.supports_oversubscription),
            "uuid": self.uuid,
            "totalGlobalMem": self.capacity,
            "maxThreadsDim": _BLOCK_LIMITS,
            "maxGridSize": _GRID_LIMITS,
            "pciBusID": self.attribute(_PCI_BUS),
        }
