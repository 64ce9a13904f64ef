"""CuPy's pinned host memory. It is apart from the others because defining it imports CuPy."""

import sys
from functools import partial
from typing import Any

from ... import _core
from ..._cuda import driver
from ..._cuda.cupy import cupy, runtime
from ..._device import captures
from ..._pools import registry
from ..._pools.device_pool import PinnedPool
from ..._slow_path import pinned
from . import hooks, streams

_Pool: Any = cupy.cuda.PinnedMemoryPool
# What its functions allocate stages an upload, and CuPy keeps that until the copy is done.
_UPLOADERS = vars(sys.modules[cupy.asarray.__module__])


def _miss(pool: PinnedPool, request: object, is_staged: bool) -> _core.Block | None:
    if not (size := hooks.checked_size(request)):
        return None
    captures.at(streams.report_current())
    try:
        return pinned.serve(pool, size, is_staged)
    except pinned.PinnedExhausted as exhausted:
        raise _as_cuda_error(exhausted) from None


def _as_cuda_error(exhausted: Exception) -> Exception:
    """`asarray` falls back on it. A variable in the frame that raises it would make a cycle."""
    error: Exception = runtime.CUDARuntimeError(driver.OUT_OF_MEMORY)
    error.args = (f"{error}: {exhausted}",)
    return error


class CachingPinnedPool(_Pool):  # type: ignore[misc]
    """Stands in for CuPy's default pinned pool. Making one does not start CUDA."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._previous = previous = cupy.get_default_pinned_memory_pool()
        # CuPy 14.2 cannot say what its allocator is.
        getter = getattr(cupy.cuda.pinned_memory, "get_pinned_memory_allocator", None)
        self._previous_malloc = getter() if getter else previous.malloc
        # Emptying one of CuPy's pools is the only public way to have it drop finished uploads.
        self.state = state = PinnedPool(limit, previous.free_all_blocks)
        state.client_has_cache = bool(previous.n_free_blocks())
        registry.pinned_pools.append(state)
        kinds = cupy.cuda.PinnedMemoryPointer, cupy.cuda.PinnedMemory
        self.malloc = _core.bind_pinned(state.routes, _UPLOADERS, *kinds, partial(_miss, state))

    def make_default(self) -> None:
        cupy.cuda.set_pinned_memory_allocator(self.malloc)
        cupy.load()._default_pinned_memory_pool = self

    def restore_previous(self) -> None:
        cupy.cuda.set_pinned_memory_allocator(self._previous_malloc)
        cupy.load()._default_pinned_memory_pool = self._previous
        self.state.closed = True

    def free_all_blocks(self) -> None:
        pinned.empty(self.state)

    def n_free_blocks(self) -> int:
        return _core.measure(self.state.core, (self.state.core,))["free_blocks"]
