"""The CUDA driver as cuda-bindings and C callers see it."""

from collections.abc import Callable
from ctypes import addressof, c_char, c_int, c_uint64, create_string_buffer
from typing import Any, NamedTuple

from allocator.sim import _libcuda
from allocator.sim._captures import ACTIVE, NOT_CAPTURING
from allocator.sim._devices import NAME
from allocator.sim._errors import CudaError, SimulatorError, Status, not_modelled, require
from allocator.sim._machine import Machine
from allocator.sim._monitor import MIRRORED
from allocator.sim._streams import PER_THREAD

Function = Callable[..., Any]

# These need nothing: no cuInit, and no luck with injected failures.
_ALWAYS_WORK = frozenset({"cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString"})
# These go on working after a sticky error.
_SURVIVE_FAULTS = ("cuInit", "cuDevice", "cuThread", "cuCtxGet", "cuCtxSet", "cuCtxP", *MIRRORED)
_EXPORTED = ("cuInit", "cuDeviceGetCount", *_ALWAYS_WORK)
_PER_THREAD_FLAG = 2
_PINNED = _ON_DEVICE = 1


class Entry(NamedTuple):
    """A driver function.

    `parameters` has a word for each: `int`, `unsigned`, `word` or `stream` for what `function`
    takes, and `int*` or `word*` for what it returns. A `?` marks an output that may be NULL.
    """

    parameters: str
    function: Function


_LETTERS = {"int": "i", "unsigned": "I"}
_OUTPUTS: dict[str, Any] = {"int*": c_int, "word*": c_uint64, "word?": c_uint64}


class Driver:
    def __init__(self, machine: Machine, version: int) -> None:
        self._machine = machine
        self._version = version
        self._texts: dict[str, Any] = {}
        self._pointers: dict[tuple[str, str, bool], int] = {}
        self._entries = self._basics() | self._streams_and_graphs() | self._memory()
        # Functions whose parameters changed: (name, since which version): the entry.
        self._revisions = {
            ("cuCtxGetDevice", 13000): Entry("int* word", self._device_of_context),
            ("cuCtxSynchronize", 13000): None,
            ("cuStreamGetCtx", 12050): Entry(
                "stream word* word?", lambda stream: (self._context_of_stream(stream), 0)
            ),
            ("cuStreamGetCaptureInfo", 11030): Entry(
                "stream int* word? word? word? word?", lambda s: self._capture_info(s)[:5]
            ),
            ("cuStreamGetCaptureInfo", 12030): Entry(
                "stream int* word? word? word? word? word?", self._capture_info
            ),
        }
        machine.monitor.known_calls.update(self._entries.keys() - _ALWAYS_WORK)

    def exports(self) -> dict[str, Function]:
        """The model's side of the symbols that the native library exports."""
        names = [name for name in (*_EXPORTED, *MIRRORED) if name in self._entries]
        functions = {name: self._for_c_callers(name) for name in names}
        return functions | {"cuGetProcAddress": self._get_proc_address}

    def _entry(self, name: str, version: int) -> Entry | None:
        entry = self._entries.get(name)
        for (revised, since), revision in self._revisions.items():
            if revised == name and since <= version:
                entry = revision
        return entry

    def _get_proc_address(self, name: str, out: int, version: int, flags: int, found: int) -> int:
        """What is not modelled is not found, and cuda-bindings names it to whoever calls it."""
        pointer = 0
        if entry := self._entry(name, version):
            per_thread = bool(flags & _PER_THREAD_FLAG) and "stream" in entry.parameters
            key = (name, entry.parameters, per_thread)
            if key not in self._pointers:
                letters = "".join(_LETTERS.get(kind, "K") for kind in entry.parameters.split())
                # cuda-bindings looks for a Python exception when it sees NOT_FOUND.
                self._pointers[key] = _libcuda.make_pointer(
                    self._as_driver_call(name, entry, per_thread), letters, "n", Status.NOT_FOUND
                )
            pointer = self._pointers[key]
        c_uint64.from_address(out).value = pointer
        if found:
            c_int.from_address(found).value = 0 if pointer else 1
        return 0

    def _for_c_callers(self, name: str) -> Function:
        entry = self._entry(name, self._version)
        assert entry is not None
        function = self._as_driver_call(name, entry, per_thread=False)

        def call(*words: int) -> int:
            try:
                return function(*words)
            except SimulatorError:
                return Status.INVALID_HANDLE  # C cannot be interrupted; the violation is on record

        return call

    def _as_driver_call(self, name: str, entry: Entry, per_thread: bool) -> Callable[..., int]:
        machine, monitor = self._machine, self._machine.monitor
        kinds = list(enumerate(entry.parameters.split()))
        inputs = [(i, per_thread and kind == "stream") for i, kind in kinds if kind not in _OUTPUTS]
        outputs = [(i, _OUTPUTS[kind]) for i, kind in kinds if kind in _OUTPUTS]
        mandatory = [i for i, kind in kinds if kind.endswith("*")]
        needs_health = not name.startswith(_SURVIVE_FAULTS)

        def call(*words: int) -> int:
            try:
                if name not in _ALWAYS_WORK:
                    machine.enter(name)
                    require(monitor.started or name == "cuInit", Status.NOT_INITIALIZED)
                    if needs_health:
                        monitor.check_health()
                for i in mandatory:
                    require(words[i])
                result = entry.function(
                    *[words[i] or PER_THREAD if remap else words[i] for i, remap in inputs]
                )
            except CudaError as error:
                return error.status
            if not outputs:
                return result or 0
            for (i, c_type), value in zip(
                outputs, result if len(outputs) > 1 else [result], strict=True
            ):
                if words[i] and value is not None:
                    c_type.from_address(words[i]).value = value
            return 0

        return call

    def _basics(self) -> dict[str, Entry]:
        machine, contexts = self._machine, self._machine.contexts
        device = contexts.device
        return {
            "cuInit": Entry("unsigned", self._initialize),
            "cuDriverGetVersion": Entry("int*", lambda: self._version),
            "cuGetErrorName": Entry("int word*", lambda code: self._text(_error_name(code))),
            "cuGetErrorString": Entry("int word*", lambda code: self._text(_error_text(code))),
            "cuDeviceGetCount": Entry("int*", lambda: len(machine.devices)),
            "cuDeviceGet": Entry("int* int", lambda index: device(index).index),
            "cuDeviceGetAttribute": Entry("int* int int", lambda n, i: device(i).attribute(n)),
            "cuDeviceGetName": Entry("word int int", self._write_name),
            "cuDeviceTotalMem": Entry("word* int", lambda index: device(index).capacity),
            "cuDeviceCanAccessPeer": Entry("int* int int", contexts.can_access_peer),
            "cuDevicePrimaryCtxGetState": Entry(
                "int int* int*", lambda index: (0, device(index).has_context)
            ),
            "cuDevicePrimaryCtxRetain": Entry("word* int", contexts.retain),
            "cuDevicePrimaryCtxRelease": Entry("int", contexts.release),
            "cuCtxGetCurrent": Entry("word*", contexts.get_current),
            "cuCtxSetCurrent": Entry("word", contexts.set_current),
            "cuCtxPushCurrent": Entry("word", contexts.push),
            "cuCtxPopCurrent": Entry("word?", contexts.pop),
            "cuCtxGetDevice": Entry("int*", self._device_of_context),
            "cuCtxSynchronize": Entry("", machine.streams.synchronize_device),
        }

    def _streams_and_graphs(self) -> dict[str, Entry]:
        streams, events, graphs = self._machine.streams, self._machine.events, self._machine.graphs
        return {
            "cuStreamCreate": Entry("word* unsigned", streams.create),
            "cuStreamDestroy": Entry("word", streams.destroy),
            "cuStreamQuery": Entry("stream", streams.query),
            "cuStreamSynchronize": Entry("stream", streams.synchronize),
            "cuStreamWaitEvent": Entry("stream word unsigned", events.make_stream_wait),
            "cuStreamGetId": Entry("stream word*", streams.get_id),
            "cuStreamGetCtx": Entry("stream word*", self._context_of_stream),
            "cuStreamGetFlags": Entry("stream int*", lambda stream: streams.resolve(stream).flags),
            "cuEventCreate": Entry("word* unsigned", events.create),
            "cuEventDestroy": Entry("word", events.destroy),
            "cuEventRecord": Entry("word stream", events.record),
            "cuEventQuery": Entry("word", events.query),
            "cuEventSynchronize": Entry("word", events.synchronize),
            "cuThreadExchangeStreamCaptureMode": Entry("word", self._exchange_mode),
            "cuStreamBeginCapture": Entry("stream int", streams.begin_capture),
            "cuStreamEndCapture": Entry("stream word", self._end_capture),
            "cuStreamIsCapturing": Entry("stream int*", lambda s: self._capture_info(s)[0]),
            "cuStreamGetCaptureInfo": Entry(
                "stream int* word?", lambda stream: self._capture_info(stream)[:2]
            ),
            "cuGraphInstantiateWithFlags": Entry(
                "word* word word", lambda graph, flags: graphs.instantiate(graph)
            ),
            "cuGraphLaunch": Entry("word stream", streams.launch_graph),
            "cuGraphDestroy": Entry("word", graphs.destroy),
            "cuGraphExecDestroy": Entry("word", graphs.destroy_executable),
            "cuUserObjectCreate": Entry("word* word word unsigned unsigned", graphs.create_object),
            "cuUserObjectRetain": Entry("word unsigned", graphs.retain_object),
            "cuUserObjectRelease": Entry("word unsigned", graphs.release_object),
            "cuGraphRetainUserObject": Entry("word word unsigned unsigned", graphs.attach_object),
        }

    def _memory(self) -> dict[str, Entry]:
        memory, virtual = self._machine.memory, self._machine.virtual
        return {
            "cuMemAlloc": Entry("word* word", self._allocate),
            "cuMemFree": Entry("word", memory.free),
            "cuMemGetInfo": Entry("word? word?", memory.get_info),
            "cuMemGetAllocationGranularity": Entry(
                "word* word int", lambda prop, option: virtual.granularity(_read_device(prop))
            ),
            "cuMemAddressReserve": Entry("word* word word word word", virtual.reserve),
            "cuMemAddressFree": Entry("word word", virtual.free_addresses),
            "cuMemCreate": Entry(
                "word* word word word",
                lambda size, prop, flags: virtual.create(size, _read_device(prop)),
            ),
            "cuMemRelease": Entry("word", virtual.release),
            "cuMemMap": Entry("word word word word word", virtual.map),
            "cuMemUnmap": Entry("word word", virtual.unmap),
            "cuMemSetAccess": Entry(
                "word word word word",
                lambda at, size, descs, n: virtual.set_access(at, size, _read_grants(descs, n)),
            ),
        }

    def _initialize(self, flags: int) -> None:
        require(flags == 0)
        self._machine.monitor.start()

    def _text(self, text: str) -> int:
        """The address of a C string that lives for good."""
        return addressof(self._texts.setdefault(text, create_string_buffer(text.encode())))

    def _write_name(self, buffer: int, length: int, index: int) -> None:
        self._machine.contexts.device(index)
        require(buffer and length > 0)
        (c_char * length).from_address(buffer).value = NAME[: length - 1]

    def _device_of_context(self, context: int = 0) -> int:
        contexts = self._machine.contexts
        return (contexts.resolve(context) if context else contexts.current()).index

    def _context_of_stream(self, stream: int) -> int:
        return self._machine.contexts.handle(self._machine.streams.resolve(stream).lane.device)

    def _exchange_mode(self, pointer: int) -> None:
        require(pointer)
        mode = c_int.from_address(pointer)
        mode.value = self._machine.rules.exchange_mode(mode.value)

    def _end_capture(self, stream: int, pointer: int) -> None:
        require(pointer)
        graph = c_uint64.from_address(pointer)
        graph.value = 0  # which is what a failed capture leaves
        graph.value = self._machine.streams.end_capture(stream)

    def _capture_info(self, stream: int) -> tuple[int | None, ...]:
        """The status, id and graph. Nodes have no handles, so no dependencies are listed."""
        capture = self._machine.streams.capture_of(stream)
        if capture is not None and capture.state == ACTIVE:
            return ACTIVE, capture.id, capture.graph, 0, 0, 0
        return capture.state if capture else NOT_CAPTURING, None, None, 0, 0, 0

    def _allocate(self, size: int) -> int:
        require(size)
        return self._machine.memory.malloc(size)


def _error_name(code: int) -> str:
    return "CUDA_SUCCESS" if code == 0 else f"CUDA_ERROR_{_status(code).name}"


def _error_text(code: int) -> str:
    return "no error" if code == 0 else _status(code).name.lower().replace("_", " ")


def _status(code: int) -> Status:
    try:
        return Status(code)
    except ValueError:
        raise CudaError(Status.INVALID_VALUE) from None


def _read_device(properties: int) -> int:
    """The device that a CUmemAllocationProp names."""
    require(properties)
    kind, _handle_types, location, device = (c_int * 4).from_address(properties)
    require(kind == _PINNED)
    return _device_at(location, device)


def _read_grants(descriptors: int, count: int) -> list[tuple[int, int]]:
    """The devices and flags of an array of CUmemAccessDesc."""
    require(descriptors)
    rows = (c_int * 3 * count).from_address(descriptors)
    return [(_device_at(location, device), flags) for location, device, flags in rows]


def _device_at(location: int, device: int) -> int:
    require(location)
    if location != _ON_DEVICE:
        raise not_modelled("virtual memory located on the host")
    return device
