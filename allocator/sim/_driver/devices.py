"""The driver's functions for starting up, errors, devices and contexts."""

from ctypes import addressof, c_char, create_string_buffer
from typing import Any

from allocator.sim._devices import NAME
from allocator.sim._driver.entry import Entry
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._machine import Machine

_PRIORITIES = 0, -5  # the least and the greatest
_texts: dict[str, Any] = {}


def entries(machine: Machine) -> list[Entry]:
    contexts, device = machine.contexts, machine.contexts.device

    def initialize(flags: int) -> None:
        require(flags == 0)
        machine.monitor.start()

    def write_name(buffer: int, length: int, index: int) -> None:
        device(index)
        require(length > 0)
        (c_char * length).from_address(buffer).value = NAME[: length - 1]

    def write_uuid(buffer: int, index: int) -> None:
        (c_char * 16).from_address(buffer).raw = device(index).uuid

    def priority_range() -> tuple[int, int]:
        contexts.current()
        return _PRIORITIES

    def device_of(context: int = 0) -> int:
        return (contexts.resolve(context) if context else contexts.current()).device.index

    def enable_peer(context: int, flags: int) -> None:
        require(context and flags == 0)
        contexts.enable_peer(device_of(context))

    def create_context(*arguments: int) -> int:
        return machine.create_context(arguments[-1])  # the options before the device are ignored

    return [
        Entry("cuInit", "unsigned", initialize),
        Entry("cuDriverGetVersion", "int*", lambda: machine.driver_version),
        Entry("cuGetErrorName", "int word*", _error_name),
        Entry("cuGetErrorString", "int word*", _error_text),
        Entry("cuDeviceGetCount", "int*", lambda: len(machine.devices)),
        Entry("cuDeviceGet", "int* int", lambda index: device(index).index),
        Entry("cuDeviceGetAttribute", "int* int int", lambda n, index: device(index).attribute(n)),
        Entry("cuDeviceGetName", "pointer int int", write_name),
        Entry("cuDeviceGetUuid", "pointer int", write_uuid),
        Entry("cuDeviceTotalMem", "word* int", lambda index: device(index).capacity),
        Entry("cuDeviceCanAccessPeer", "int* int int", contexts.can_access_peer),
        Entry("cuDevicePrimaryCtxGetState", "int int* int*", lambda i: (0, device(i).has_context)),
        Entry("cuDevicePrimaryCtxRetain", "word* int", contexts.retain),
        Entry("cuDevicePrimaryCtxRelease", "int", contexts.release),
        Entry("cuCtxEnablePeerAccess", "word unsigned", enable_peer),
        Entry("cuCtxGetCurrent", "word*", contexts.get_current),
        Entry("cuCtxSetCurrent", "word", contexts.set_current),
        Entry("cuCtxPushCurrent", "word", contexts.push),
        Entry("cuCtxPopCurrent", "word?", contexts.pop),
        Entry("cuCtxGetDevice", "int*", device_of),
        Entry("cuCtxGetDevice", "int* word", device_of, since=13000),
        Entry("cuCtxGetStreamPriorityRange", "int? int?", priority_range),
        Entry("cuCtxSynchronize", "", machine.streams.synchronize_context),
        Entry("cuCtxSynchronize", "word", machine.streams.synchronize_context, since=13000),
        Entry("cuCtxCreate", "word* unsigned int", create_context),
        Entry("cuCtxCreate", "word* word int unsigned int", create_context, since=11040),
        Entry("cuCtxCreate", "word* word unsigned int", create_context, since=12050),
        Entry("cuCtxDestroy", "word", machine.destroy_context),
    ]


def _error_name(code: int) -> int:
    return _c_string("CUDA_SUCCESS" if code == 0 else f"CUDA_ERROR_{_status(code).name}")


def _error_text(code: int) -> int:
    return _c_string("no error" if code == 0 else _status(code).name.lower().replace("_", " "))


def _status(code: int) -> Status:
    try:
        return Status(code)
    except ValueError:
        raise CudaError(Status.INVALID_VALUE) from None


def _c_string(text: str) -> int:
    """Return the address of a C copy of `text`, which is never freed."""
    return addressof(_texts.setdefault(text, create_string_buffer(text.encode())))
