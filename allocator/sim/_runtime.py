"""The CUDA runtime as CuPy sees it: the functions of `cupy_backends.cuda.api.runtime`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from allocator.sim._captures import break_captures
from allocator.sim._errors import CudaError, Status
from allocator.sim._machine import Machine

Function = Callable[..., Any]

_IPC_HANDLE = 64  # bytes
# These start CUDA but create no context, and still work after a sticky error.
_CONTEXT_FREE = frozenset(
    {
        "deviceCanAccessPeer",
        "deviceGetAttribute",
        "deviceGetByPCIBusId",
        "deviceGetPCIBusId",
        "getDevice",
        "getDeviceCount",
        "getDeviceProperties",
        "setDevice",
    }
)
# CuPy hands back the status of these two instead of raising.
_RETURN_STATUS = frozenset({"eventQuery", "streamQuery"})
# Calls are counted under one name however they are spelled.
_CUDA_NAMES = {
    "_deviceEnsurePeerAccess": "cudaDeviceEnablePeerAccess",
    "_launchHostFuncUnmanaged": "cudaLaunchHostFunc",
    "eventCreateWithFlags": "cudaEventCreate",
    "pointerGetMemoryType": "cudaPointerGetAttributes",
    "streamCreateWithFlags": "cudaStreamCreate",
    "streamCreateWithPriority": "cudaStreamCreate",
}


def runtime_functions(machine: Machine, runtime: ModuleType, version: int) -> dict[str, Function]:
    """Replacements for the functions of `runtime`, by CuPy's names."""
    functions = {
        name: _as_runtime_call(machine, name, function, runtime.CUDARuntimeError)
        for name, function in _modelled(machine, runtime.PointerAttributes).items()
    }
    return functions | {
        "_ensure_context": _context_maker(machine, functions["memGetInfo"]),
        "_getCUDAMajorVersion": lambda: version // 1000,
        "_getLocalRuntimeVersion": lambda: version,
        "driverGetVersion": lambda: machine.driver_version,
        "runtimeGetVersion": lambda: version,
    }


def _modelled(machine: Machine, pointer_attributes: Function) -> dict[str, Function]:
    contexts, memory, commands = machine.contexts, machine.memory, machine.commands
    streams, events, graphs = machine.streams, machine.events, machine.graphs
    capturing = streams.capturing

    def find_by_pci_address(pci_bus_id: str) -> int:
        for device in machine.devices:
            if device.pci_address() == pci_bus_id.upper():
                return device.index
        raise CudaError(Status.INVALID_DEVICE)

    def is_capturing(stream: int) -> bool:
        capture = capturing.capture_of(stream)
        if capture is not None and capture.is_broken:
            raise RuntimeError("an error has invalidated the capture on this stream")
        return capture is not None

    def add_callback(stream: int, callback: Function, arg: int, flags: int = 0) -> None:
        if capture := streams.use(stream).capture:
            break_captures([capture], Status.STREAM_CAPTURE_UNSUPPORTED)
        commands.call_host(stream, callback, stream, 0, arg)

    return {
        "getDevice": contexts.get_device,
        "setDevice": contexts.set_device,
        "getDeviceCount": lambda: len(machine.devices),
        "getDeviceProperties": lambda device: contexts.device(device).properties(),
        "deviceGetAttribute": lambda attrib, device: contexts.device(device).attribute(attrib),
        "deviceGetPCIBusId": lambda device: contexts.device(device).pci_address(),
        "deviceGetByPCIBusId": find_by_pci_address,
        "deviceSynchronize": streams.synchronize_context,
        "deviceCanAccessPeer": contexts.can_access_peer,
        "deviceEnablePeerAccess": contexts.enable_peer,
        "deviceDisablePeerAccess": contexts.disable_peer,
        "_deviceEnsurePeerAccess": contexts.ensure_peer,
        # Memory
        "malloc": memory.malloc,
        "mallocManaged": memory.malloc_managed,
        "free": memory.free,
        "hostAlloc": memory.malloc_pinned,
        "freeHost": memory.free_pinned,
        "hostRegister": memory.register,
        "hostUnregister": memory.unregister,
        "memGetInfo": memory.get_info,
        "pointerGetAttributes": lambda ptr: pointer_attributes(*memory.attributes(ptr)),
        "pointerGetMemoryType": lambda ptr: memory.attributes(ptr)[-1],
        # Other processes
        "ipcGetMemHandle": lambda ptr: machine.ipc_memory.export(ptr).ljust(_IPC_HANDLE, b"\0"),
        "ipcOpenMemHandle": machine.ipc_memory.open,
        "ipcCloseMemHandle": machine.ipc_memory.close,
        "ipcGetEventHandle": lambda event: events.export(event).ljust(_IPC_HANDLE, b"\0"),
        "ipcOpenEventHandle": events.open,
        # Work
        "memcpy": commands.copy,
        "memcpyAsync": commands.copy_async,
        "memcpyPeer": commands.copy_peer,
        "memcpyPeerAsync": commands.copy_peer_async,
        "memcpy2D": commands.copy_2d,
        "memcpy2DAsync": commands.copy_2d_async,
        "memset": commands.fill,
        "memsetAsync": commands.fill_async,
        "memPrefetchAsync": commands.prefetch,
        "memAdvise": commands.advise,
        "launchHostFunc": commands.call_host,
        "_launchHostFuncUnmanaged": lambda stream, call: commands.call_host(stream, *call),
        "streamAddCallback": add_callback,
        # Streams and events
        "streamCreate": streams.create,
        "streamCreateWithFlags": streams.create,
        "streamCreateWithPriority": streams.create,
        "streamDestroy": streams.destroy,
        "streamGetFlags": lambda stream: streams.resolve(stream).flags,
        "streamGetPriority": lambda stream: streams.resolve(stream).priority,
        "streamQuery": streams.query,
        "streamSynchronize": streams.synchronize,
        "streamWaitEvent": events.make_stream_wait,
        "eventCreate": events.create,
        "eventCreateWithFlags": events.create,
        "eventDestroy": events.destroy,
        "eventRecord": events.record,
        "eventQuery": events.query,
        "eventSynchronize": events.synchronize,
        "eventElapsedTime": events.elapsed_time,
        # Graphs
        "streamBeginCapture": capturing.begin,
        "streamEndCapture": capturing.end,
        "streamIsCapturing": is_capturing,
        "graphInstantiate": graphs.instantiate,
        "graphLaunch": streams.launch_graph,
        "graphUpload": streams.upload_graph,
        "graphDestroy": graphs.destroy,
        "graphExecDestroy": graphs.destroy_executable,
        "graphDebugDotPrint": graphs.write_dot,
    }


def _as_runtime_call(
    machine: Machine, name: str, function: Function, error_type: Callable[[int], Exception]
) -> Function:
    cuda_name = _CUDA_NAMES.get(name, f"cuda{name[0].upper()}{name[1:]}")
    needs_context = name not in _CONTEXT_FREE
    returns_status = name in _RETURN_STATUS
    monitor, contexts = machine.monitor, machine.contexts
    monitor.known_calls.add(cuda_name)

    def call(*args: object, **kwargs: object) -> object:
        try:
            if not monitor.started:
                monitor.start()
            thread = machine.enter(cuda_name)
            if needs_context:
                monitor.check_health()
                contexts.bind(thread)
            return function(*args, **kwargs)
        except CudaError as error:
            if returns_status:
                return error.status
            raise error_type(error.status) from None

    return call


def _context_maker(machine: Machine, get_memory_info: Function) -> Function:
    """Before its first kernel on each thread and device, CuPy makes a call to get a context."""

    def ensure_context() -> None:
        thread, device = machine.contexts.thread(), machine.contexts.get_device()
        if device not in thread.prepared_devices:
            get_memory_info()
            thread.prepared_devices.add(device)

    return ensure_context
