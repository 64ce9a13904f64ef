"""What CuPy does not offer, from NVIDIA's cuda-bindings."""

import ctypes
import functools
import itertools
from typing import Any

from .. import _core
from .libraries import NoDeviceError, bindings, libcuda, runtime

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2

OUT_OF_MEMORY = 2
_NO_CONTEXT = 201
_BLOCKING_STREAM_CAPTURES = 906
_ACTIVE = 1
_VIRTUAL_MEMORY_SUPPORTED = 102


def _call(function: Any, *arguments: object) -> Any:
    """Call the driver, and fail as CuPy would: the two number their errors alike."""
    status, *results = function(*arguments)
    if status:
        raise runtime.CUDARuntimeError(int(status))
    return results[0] if len(results) == 1 else results


# Devices and contexts


def start() -> None:
    libcuda()
    (status,) = bindings.cuInit(0)
    if status:
        raise NoDeviceError(f"starting the driver gave {status.name}")


def device_count() -> int:
    """How many devices there are, or 0 if CUDA has not been started. It never starts it."""
    status, count = bindings.cuDeviceGetCount()
    return 0 if status else int(count)


def current_device() -> int:
    """The calling thread's device, without starting CUDA or making a context."""
    status, device = bindings.cuCtxGetDevice()
    return 0 if status else int(device)


def has_context(device: int) -> bool:
    return bool(_call(bindings.cuDevicePrimaryCtxGetState, device)[1])


def total_bytes(device: int) -> int:
    start()
    return int(_call(bindings.cuDeviceTotalMem, device))


def fast_path_entry_points() -> tuple[int, int]:
    functions = libcuda().cuStreamGetCaptureInfo_v2, libcuda().cuStreamGetId
    first, second = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return first, second


@functools.cache
def _primary_context(device: int) -> Any:
    return _call(bindings.cuDevicePrimaryCtxRetain, device)


class Relaxed:
    """A context in which this thread's calls spare every capture, even one that cannot be seen."""

    _mode: Any = None

    def __enter__(self) -> None:
        relaxed = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._mode = _call(bindings.cuThreadExchangeStreamCaptureMode, relaxed)

    def __exit__(self, *_: object) -> None:
        _call(bindings.cuThreadExchangeStreamCaptureMode, self._mode)


class On(Relaxed):
    """Relaxed, and with a device current.

    It pushes a context, because switching back with cudaSetDevice would create one on a device
    that the program may never have used.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._pushed = False

    def __enter__(self) -> None:
        status, current = bindings.cuCtxGetDevice()
        if status or int(current) != self._device:
            _call(bindings.cuCtxPushCurrent, _primary_context(self._device))
            self._pushed = True
        try:
            super().__enter__()
        except BaseException:
            self._pop()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            super().__exit__()
        finally:
            self._pop()

    def _pop(self) -> None:
        if self._pushed:
            _call(bindings.cuCtxPopCurrent)


# Streams and captures


def stream_id(stream: int) -> int:
    """Never 0, and never repeated. Asking a capturing stream would break its capture."""
    return int(_call(bindings.cuStreamGetId, stream)) + 1


def stream_device(stream: int) -> int:
    _call(bindings.cuCtxPushCurrent, _call(bindings.cuStreamGetCtx, stream))
    try:
        return int(_call(bindings.cuCtxGetDevice))
    finally:
        _call(bindings.cuCtxPopCurrent)


def capture_on(stream: int) -> int:
    """The stream's capture as the fast path numbers it: 0 for none, or CAPTURE_BROKEN."""
    status, state, capture_id, *_ = bindings.cuStreamGetCaptureInfo(stream)
    if status and status != _NO_CONTEXT:
        raise runtime.CUDARuntimeError(int(status))
    if status or not state:
        return 0
    return int(capture_id) + 1 if state == _ACTIVE else _core.CAPTURE_BROKEN


def blocking_stream_captures() -> bool:
    """Whether any use of the current device's legacy stream would break a capture."""
    status, _ = bindings.cuStreamIsCapturing(LEGACY_STREAM)
    return bool(status == _BLOCKING_STREAM_CAPTURES)


def watch_graph(stream: int) -> _core.Life:
    """A flag that rises when the graph being captured, its copies and its launches are gone."""
    graph = _call(bindings.cuStreamGetCaptureInfo, stream)[2]
    life = _core.Life()
    no_destructor_sync = 1
    destructor = bindings.CUhostFn(life.destructor)
    user_object = _call(
        bindings.cuUserObjectCreate, life.address, destructor, 1, no_destructor_sync
    )
    try:
        _call(bindings.cuGraphRetainUserObject, graph, user_object, 1, 0)
    finally:
        _call(bindings.cuUserObjectRelease, user_object, 1)
    return life


# Virtual memory


def supports_virtual_memory(device: int) -> bool:
    attribute = bindings.CUdevice_attribute(_VIRTUAL_MEMORY_SUPPORTED)
    return bool(_call(bindings.cuDeviceGetAttribute, attribute, device))


def _locate(location: Any, device: int) -> None:
    location.type = bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = device


@functools.cache
def _page_properties(device: int) -> Any:
    properties = bindings.CUmemAllocationProp()
    properties.type = bindings.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    _locate(properties.location, device)
    return properties


@functools.cache
def _access(device: int) -> list[Any]:
    """For every possible peer, since CuPy turns on peer access by a call that misses pages."""
    grants = []
    for user in range(device_count()):
        if user == device or _call(bindings.cuDeviceCanAccessPeer, user, device):
            grant = bindings.CUmemAccessDesc()
            grant.flags = bindings.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            _locate(grant.location, user)
            grants.append(grant)
    return grants


def page_granularity(device: int) -> int:
    minimum = bindings.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(_call(bindings.cuMemGetAllocationGranularity, _page_properties(device), minimum))


def reserve_addresses(size: int, alignment: int) -> int:
    return int(_call(bindings.cuMemAddressReserve, size, alignment, 0, 0))


def free_addresses(address: int, size: int) -> None:
    _call(bindings.cuMemAddressFree, address, size)


class Page:
    """One handle of virtual memory. Each step is remembered, so that a failed one can be undone."""

    __slots__ = ("_outcomes", "address", "size")

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size
        self._outcomes: dict[str, Any] = dict.fromkeys(("create", "map", "unmap", "release"))

    def create(self, device: int) -> None:
        self._take("create", bindings.cuMemCreate, self.size, _page_properties(device), 0)

    def map(self) -> None:
        self._take("map", bindings.cuMemMap, self.address, self.size, 0, self._handle, 0)

    def discard(self) -> None:
        if self._took("map") and not self._took("unmap"):
            self._take("unmap", bindings.cuMemUnmap, self.address, self.size)
        if self._took("create") and not self._took("release"):
            self._take("release", bindings.cuMemRelease, self._handle)

    @property
    def _handle(self) -> Any:
        return self._outcomes["create"][1]

    def _take(self, step: str, function: Any, *arguments: object) -> None:
        # Ctrl-C during a call is raised as it returns, before an assignment could store its
        # result. This calls and stores with no bytecode in between.
        self._outcomes.update(zip([step], itertools.starmap(function, [arguments]), strict=True))
        if not self._took(step):
            raise runtime.CUDARuntimeError(int(self._outcomes[step][0]))

    def _took(self, step: str) -> bool:
        outcome = self._outcomes[step]
        return outcome is not None and not outcome[0]


def grant_access(device: int, address: int, size: int) -> None:
    grants = _access(device)
    _call(bindings.cuMemSetAccess, address, size, grants, len(grants))
