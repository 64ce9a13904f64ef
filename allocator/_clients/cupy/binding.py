"""Connecting the C extension to CuPy, once per process."""

import _thread
import gc
import weakref
from collections.abc import Callable

from ... import _core
from ..._cuda import access, driver
from ..._cuda.cupy import cupy, runtime
from ..._device import captures
from ..._graphs import pausing
from ..._pools import registry
from . import fft, graphs, hooks, memory, paused, private, rerouting, streams, wrappers

_fast_path: bool | None = None


def fast_path_is_on() -> bool:
    """Return False if CuPy's internals are not as expected, so its public interface is used."""
    bind()
    return bool(_fast_path)


def bind() -> None:
    """Connect the C extension and the lower layers to CuPy, once. This does not start CUDA."""
    global _fast_path
    cuda = cupy.cuda
    with registry.lock:
        if _fast_path is not None:
            return
        parts = private.parts()
        driver.error_type = runtime.CUDARuntimeError
        captures.keepers.append(fft.keep_plans)
        captures.on_reap.append(fft.free_unused_work_areas)
        registry.client_caches.append(fft)
        pausing.clients.append(paused)
        access.listeners.append(rerouting.watch_peers)
        registry.listeners += wrappers.set_active, graphs.set_active
        description = (
            cuda.BaseMemory,
            cuda.MemoryPointer,
            cuda.Memory,
            _capsules(),
            runtime.getDevice,
            cuda.get_current_stream,
            _stream_list_finder(),
            streams.default_stream(),
        )
        memory_type, _fast_path = _core.bind_cupy(
            description,
            memory.miss,
            hooks.malloc,
            hooks.free,
            parts.get_memory_hooks,
            parts.pooled_memory or cuda.BaseMemory,
        )
        for name, getter in memory.PROPERTIES.items():
            setattr(memory_type, name, property(getter))
        device, _, stream = _capsules()
        if device and stream and not _fast_path:
            private.report_other_layout()


def _stream_list_finder() -> Callable[[], object]:
    """Return a function that finds CuPy's list of the calling thread's current streams. Only the
    garbage collector can see that list."""
    holder_type = private.parts().stream_holder
    candidates = [
        weakref.ref(each)
        for each in _core.instances(_thread._local)
        if type(each) is _thread._local
    ]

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
    parts = private.parts()
    return parts.c_get_device, parts.c_stream_on, parts.c_current_stream
