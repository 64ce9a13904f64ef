"""Connecting the C extension to CuPy, once per process."""

import _thread
import gc
import importlib
import weakref
from collections.abc import Callable
from typing import Any

from ... import _core
from ..._cuda import access, driver
from ..._cuda.cupy import cupy, runtime
from ..._cuda.streams import PER_THREAD
from ..._device import captures
from ..._pools import registry
from . import fft, hooks, memory, peers, wrappers

_fast_path: bool | None = None


def fast_path_is_on() -> bool:
    """False if this CuPy's insides are not as expected, so its public interface is used."""
    bind()
    return bool(_fast_path)


def bind() -> None:
    """It does not start CUDA."""
    global _fast_path
    cuda = cupy.cuda
    with registry.lock:
        if _fast_path is not None:
            return
        driver.error_type = runtime.CUDARuntimeError
        captures.keep_sources.append(fft.cached_plans)
        access.listeners.append(peers.watch)
        registry.listeners.append(wrappers.set_active)
        description = (
            cuda.BaseMemory,
            cuda.MemoryPointer,
            _capsules(),
            runtime.getDevice,
            lambda device: cuda.get_current_stream(device).ptr,
            _stream_list_finder(),
            default_stream(),
        )
        memory_type, _fast_path = _core.bind_cupy(
            description,
            memory.miss,
            hooks.malloc,
            hooks.free,
            cuda.memory_hook.get_memory_hooks,
            cuda.memory.PooledMemory,
        )
        for name, getter in memory.PROPERTIES.items():
            setattr(memory_type, name, property(getter))


def default_stream() -> int:
    """The handle that CuPy works on while its null stream is current."""
    return PER_THREAD if _stream_backend().get_default_stream_ptr() == PER_THREAD else 0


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
