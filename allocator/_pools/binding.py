"""Connecting the C extension to CuPy and to the driver, once per process."""

import _thread
import gc
import importlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from .. import _core
from .._backing import driver
from .._backing.libraries import cupy, runtime
from . import cross_stream, hooks, release
from .pool import lock

_IDENTITIES = ("Memory", "ManagedMemory", "SystemMemory", "MemoryAsync", "UnownedMemory")

_fast_path: bool | None = None
_started = False


def fast_path_is_on() -> bool:
    """False if this CuPy's insides are not as expected, so its public interface is used."""
    bind()
    return bool(_fast_path)


def bind() -> None:
    """It does not start CUDA."""
    global _fast_path
    cuda = cupy.cuda
    with lock():
        if _fast_path is not None:
            return
        _core.set_callbacks(
            hooks.malloc,
            hooks.free,
            cross_stream.on_parked,
            lambda heap: release.keep_under_ceilings(heap.device),
            os.path.dirname(__file__),
        )
        default_stream = _stream_backend().get_default_stream_ptr()
        block_type, _fast_path = _core.bind_cupy(
            cuda.BaseMemory,
            cuda.MemoryPointer,
            _capsules(),
            runtime.getDevice,
            lambda device: cuda.get_current_stream(device).ptr,
            cuda.memory_hook.get_memory_hooks,
            _stream_list_finder(),
            driver.PER_THREAD_STREAM * (default_stream == driver.PER_THREAD_STREAM),
        )
        for name, getter in _BLOCK_PROPERTIES.items():
            setattr(block_type, name, property(getter))


def start() -> None:
    global _started
    if not _started:
        driver.start()
        _core.bind_driver(*driver.fast_path_entry_points())
        _started = True


def _stream_backend() -> Any:
    return importlib.import_module("cupy_backends.cuda.stream")


def _stream_list_finder() -> Callable[[], object]:
    """CuPy keeps each thread's current streams in a list that only the collector can see."""
    holder_type = getattr(_stream_backend(), "_ThreadLocal", None)
    candidates = [weakref.ref(found) for found in gc.get_objects() if type(found) is _thread._local]

    def find() -> object:
        for candidate in candidates:
            holder = getattr(candidate(), "tls", None)
            lists = [part for part in gc.get_referents(holder) if type(part) is list]
            if type(holder) is holder_type and len(lists) == 1:
                handles = [handle for handle in lists[0] if type(handle) is int]
                return lists[0] if len(handles) == len(lists[0]) == driver.device_count() else None
        return None

    return find


def _capsules() -> tuple[object, object, object]:
    def exported(module: str, name: str) -> object:
        return getattr(importlib.import_module(module), "__pyx_capi__", {}).get(name)

    return (
        exported("cupy_backends.cuda.api.runtime", "getDevice"),
        exported("cupy_backends.cuda.stream", "get_stream_ptr"),
        exported("cupy_backends.cuda.stream", "get_current_stream_ptr"),
    )


# What a block offers beyond BaseMemory. None of it is on the fast path.


def _identity(block: Any) -> str:
    pointer = block._segment and block._segment.memory
    if pointer is None:
        return "Memory"
    kinds = (kind.__name__ for kind in type(pointer.mem).__mro__)
    known = next((kind for kind in kinds if kind in _IDENTITIES), type(pointer.mem).__name__)
    return str(getattr(pointer.mem, "identity", known))


def _require_managed(block: Any, method: str) -> None:
    if _identity(block) not in ("ManagedMemory", "SystemMemory"):
        raise AttributeError(f"only managed memory has {method}()")


def _prefetch(block: Any) -> Any:
    def prefetch(stream: Any, *, device_id: int | None = None) -> None:
        target = block.device_id if device_id is None else device_id
        runtime.memPrefetchAsync(block.ptr, block.size, target, stream.ptr)

    _require_managed(block, "prefetch")
    return prefetch


def _advise(block: Any) -> Any:
    def advise(advise: int, dev: Any) -> None:
        runtime.memAdvise(block.ptr, block.size, advise, dev.id)

    _require_managed(block, "advise")
    return advise


def _base_ptr(block: Any) -> int:
    """The start of the allocation that the block is cut from, which is what IPC exports."""
    return int(block._segment.address) if block._segment else 0


_BLOCK_PROPERTIES = {
    "identity": _identity,
    "prefetch": _prefetch,
    "advise": _advise,
    "base_ptr": _base_ptr,
}
