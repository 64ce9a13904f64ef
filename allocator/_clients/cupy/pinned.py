"""CuPy's pinned host memory. It is imported late, because defining its class imports CuPy."""

from functools import partial
from typing import Any

from ... import _core
from ..._cuda import driver
from ..._cuda.cupy import cupy, runtime
from ..._device import captures
from ..._pools import registry
from ..._pools.device_pool import PinnedPool
from ..._slow_path import pinned
from . import copies, hooks, private, streams

_Pool: Any = cupy.cuda.PinnedMemoryPool


def _miss(pool: PinnedPool, request: object, is_staged: bool, is_apart: bool) -> _core.Block | None:
    if not (size := hooks.checked_size(request)):
        return None
    captures.at(streams.report_current())
    try:
        return pinned.serve(pool, size, is_staged, is_apart)
    except pinned.PinnedExhausted as exhausted:
        raise _as_cuda_error(exhausted) from None


def _as_cuda_error(exhausted: Exception) -> Exception:
    """Build the error on which `asarray` falls back to an unstaged copy. This is a function because
    a variable in the frame that raises the error would make a reference cycle."""
    error: Exception = runtime.CUDARuntimeError(driver.OUT_OF_MEMORY)
    error.args = (f"{error}: {exhausted}",)
    return error


def _is_current(malloc: Any) -> bool:
    """Return whether `malloc` is CuPy's pinned allocator, without calling that or starting CUDA."""
    reader = private.parts().pinned_reader
    return bool(reader and reader(malloc))


class CachingPinnedPool(_Pool):  # type: ignore[misc]
    """Stands in for CuPy's default pinned pool. Making one does not start CUDA."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        parts = private.parts()
        self._previous = previous = (
            cupy.get_default_pinned_memory_pool() if parts.set_pinned_pool else _Pool()
        )
        # Emptying one of CuPy's pools is the only public way to have it drop finished uploads.
        self.state = state = PinnedPool(limit, previous.free_all_blocks)
        registry.pinned_pools.append(state)
        kinds = cupy.cuda.PinnedMemoryPointer, cupy.cuda.PinnedMemory
        # A buffer that `uploaders` allocate stages an upload, and CuPy keeps it until the copy
        # ends.
        self.malloc = _core.bind_pinned(
            state.routes, parts.uploaders, *kinds, partial(_miss, state)
        )

    def make_default(self) -> None:
        """Replace CuPy's default pinned pool, unless the program has set its own allocator."""
        if _is_current(self._previous.malloc):
            self.state.client_has_cache = bool(self._previous.n_free_blocks())
            copies.watch()
            cupy.cuda.set_pinned_memory_allocator(self.malloc)
            private.parts().set_pinned_pool(self)

    def restore_previous(self) -> None:
        if _is_current(self.malloc):
            cupy.cuda.set_pinned_memory_allocator(self._previous.malloc)
        if (set_pool := private.parts().set_pinned_pool) and (
            cupy.get_default_pinned_memory_pool() is self
        ):
            set_pool(self._previous)
        copies.stop_watching()
        self.state.closed = True

    def free_all_blocks(self) -> None:
        pinned.empty(self.state)

    def n_free_blocks(self) -> int:
        return _core.measure(self.state.core, (self.state.core,))["free_blocks"]
