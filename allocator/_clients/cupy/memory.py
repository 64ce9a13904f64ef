"""The Python side of CuPy's `malloc`: serving a miss, and the memory object's attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ... import _core
from ..._cuda.cupy import runtime
from ..._slow_path.explanation import Exhausted
from . import hooks, streams


def miss(pool: _core.Routes, request: object) -> Any:
    size = hooks.checked_size(request)
    place = streams.report_current()
    try:
        return _core.cupy_wrap(pool.serve(size, place, hooks.device_allocation), place)
    except Exhausted as exhausted:
        raise as_cupys(vars(exhausted)) from exhausted.__cause__


@contextmanager
def cupys_errors() -> Iterator[None]:
    try:
        yield
    except Exhausted as exhausted:
        raise as_cupys(vars(exhausted)) from exhausted.__cause__


def as_cupys(facts: dict[str, Any], subclass: Any = None) -> MemoryError:
    from .error import OutOfMemoryError

    error: MemoryError = (subclass or OutOfMemoryError)(
        facts["requested_bytes"], facts["reserved_bytes"], facts["limit"]
    )
    vars(error).update(facts)
    return error


def _identity(block: Any) -> str:
    return str(block._segment.memory.identity) if block._segment else "Memory"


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
    """Return the start of the block's segment, which is the address that IPC exports."""
    return int(block._segment.address) if block._segment else 0


PROPERTIES = {
    "identity": _identity,
    "prefetch": _prefetch,
    "advise": _advise,
    "base_ptr": _base_ptr,
}
