"""The CUDA driver as cuda-bindings and C callers see it: lookup, and the calling convention."""

from collections.abc import Callable
from ctypes import CDLL, c_int, c_uint64, c_void_p, cast
from typing import Any

from allocator.sim import _libcuda
from allocator.sim._driver import devices, graphs, memory, nodes, streams
from allocator.sim._driver.entry import Entry
from allocator.sim._driver.unmodelled import REFUSING
from allocator.sim._errors import CudaError, SimulatorError, Status, refusal, require
from allocator.sim._machine import Machine
from allocator.sim._monitor import MIRRORED
from allocator.sim._stream_table import PER_THREAD

# These calls work before cuInit, and injected failures do not affect them.
_ALWAYS_WORK = frozenset({"cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString"})
# Calls whose names start with one of these go on working after a sticky error.
_SURVIVE_FAULTS = ("cuInit", "cuDevice", "cuThread", "cuCtxGet", "cuCtxSet", "cuCtxP", *MIRRORED)
_EXPORTED = ("cuInit", "cuDeviceGetCount", "cuDevicePrimaryCtxGetState", *_ALWAYS_WORK, *MIRRORED)
_PER_THREAD_FLAG = 2
_FOUND, _SYMBOL_NOT_FOUND, _VERSION_NOT_SUFFICIENT = range(3)
_LETTERS = {"int": "i", "unsigned": "I"}
_OUTPUTS: dict[str, Any] = {"int*": c_int, "int?": c_int, "word*": c_uint64, "word?": c_uint64}


class Driver:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._pointers: dict[tuple[Entry, bool, bool], int] = {}
        self._revisions: dict[str, list[Entry]] = {}  # oldest first
        for group in (devices, streams, graphs, nodes, memory):
            for entry in group.entries(machine):
                self._revisions.setdefault(entry.name, []).append(entry)
        machine.monitor.known_calls.update(self._revisions.keys() - _ALWAYS_WORK)

    def exports(self) -> dict[str, Callable[..., int]]:
        """The model's side of the symbols that the native library exports."""
        newest = [self._revisions[name][-1] for name in _EXPORTED if name in self._revisions]
        functions = {entry.name: self._for_c(entry, per_thread=False) for entry in newest}
        return functions | {"cuGetProcAddress": self._get_proc_address}

    def _get_proc_address(
        self, name: str, out: int, version: int, flags: int, found: int, for_bindings: int
    ) -> int:
        """Look up a function. An unmodelled one is not found; cuda-bindings' error names it."""
        # cuda-bindings may ask for a newer version, so that it works with any `driver_version`.
        if not out or (version > self._machine.driver_version and not for_bindings):
            return Status.INVALID_VALUE
        pointer, outcome = 0, _SYMBOL_NOT_FOUND
        if name in self._revisions and self._driver_has(name):
            outcome = _VERSION_NOT_SUFFICIENT
            if old_enough := [entry for entry in self._revisions[name] if entry.since <= version]:
                entry = old_enough[-1]
                per_thread = bool(flags & _PER_THREAD_FLAG) and "stream" in entry.parameters
                key = (entry, per_thread, bool(for_bindings))
                if key not in self._pointers:
                    self._pointers[key] = self._make_pointer(*key)
                pointer, outcome = self._pointers[key], _FOUND
        elif for_bindings and name in REFUSING:
            pointer, outcome = (
                _libcuda.make_pointer(refusal(name), "", "n", Status.NOT_FOUND),
                _FOUND,
            )
        c_uint64.from_address(out).value = pointer
        if found:
            c_int.from_address(found).value = outcome
        return 0

    def _driver_has(self, name: str) -> bool:
        return self._revisions[name][0].since <= self._machine.driver_version

    def _make_pointer(self, entry: Entry, per_thread: bool, for_bindings: bool) -> int:
        letters = "".join(_LETTERS.get(kind, "K") for kind in entry.parameters.split())
        if for_bindings:
            # cuda-bindings looks for a Python exception when it sees NOT_FOUND.
            function = self._as_driver_call(entry, per_thread)
            return _libcuda.make_pointer(function, letters, "n", Status.NOT_FOUND)
        if entry.symbol and not per_thread:
            return cast(CDLL(_libcuda.__file__)[entry.symbol], c_void_p).value or 0
        return _libcuda.make_pointer(self._for_c(entry, per_thread), letters, "s", 0)

    def _for_c(self, entry: Entry, per_thread: bool) -> Callable[..., int]:
        function = self._as_driver_call(entry, per_thread)
        violations = self._machine.monitor.violations

        def call(*words: int) -> int:
            try:
                return function(*words)
            except SimulatorError as error:
                if [str(error)] != violations[-1:]:
                    raise
                return Status.INVALID_HANDLE  # C cannot be interrupted; the violation is on record

        return call

    def _as_driver_call(self, entry: Entry, per_thread: bool) -> Callable[..., int]:
        machine, monitor = self._machine, self._machine.monitor
        name, function = entry.name, entry.function
        kinds = list(enumerate(entry.parameters.split()))
        inputs = [(i, per_thread and kind == "stream") for i, kind in kinds if kind not in _OUTPUTS]
        outputs = [(i, _OUTPUTS[kind]) for i, kind in kinds if kind in _OUTPUTS]
        mandatory = [i for i, kind in kinds if kind.endswith("*") or kind == "pointer"]
        needs_health = not name.startswith(_SURVIVE_FAULTS)
        introduced = self._revisions[name][0].since

        def call(*words: int) -> int:
            try:
                if name not in _ALWAYS_WORK:
                    machine.enter(name)
                    require(monitor.started or name == "cuInit", Status.NOT_INITIALIZED)
                    if needs_health:
                        monitor.check_health()
                if introduced > machine.driver_version:  # It was lowered after the lookup.
                    return Status.NOT_SUPPORTED
                for i in mandatory:
                    require(words[i])
                result = function(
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
