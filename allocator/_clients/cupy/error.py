"""The out-of-memory error. It has a module of its own because defining it imports CuPy."""

from typing import Any

from ..._cuda.cupy import cupy
from ..._history.holders import Holders
from ..._history.reasons import to_show

_CuPyError: Any = cupy.cuda.memory.OutOfMemoryError


class OutOfMemoryError(_CuPyError):  # type: ignore[misc]
    """Raised when a request cannot be served. It is a subclass of CuPy's `OutOfMemoryError`.

    `reasons` says why each source of memory could not serve the request, and `advice` lists what
    would help. With `record_history()` on, `holders` lists the lines that hold the most memory.
    Other attributes, such as `requested_bytes`, `pool` and `device`, describe the request and the
    state of memory when it failed.
    """

    __module__ = "allocator"

    requested_bytes: int
    pool: str
    device: int
    limit: int
    pool_limit: int
    reserved_bytes: int
    allocated_bytes: int
    cached_bytes: int
    pending_bytes: int
    graph_bytes: int
    fragmented_bytes: int
    largest_free_bytes: int
    pool_bytes: dict[str, int]
    device_free_bytes: int
    device_total_bytes: int
    capture_open: bool
    reasons: dict[str, str]
    ruled_out: list[str]
    advice: list[str]
    holders: Holders

    def __init__(self, size: int, total: int, limit: int = 0) -> None:
        super().__init__(size, total, limit)
        self.requested_bytes, self.reserved_bytes, self.limit = size, total, limit
        self.reasons, self.ruled_out, self.advice, self.holders = {}, [], [], Holders()

    def __str__(self) -> str:
        lines = [str(self.args[0])]
        if self.reasons:
            lines.append(f"Why pool {self.pool!r} on device {self.device} could not serve it:")
            lines += [f"  - {s}: {why}" for s, why in to_show(self.reasons, self.ruled_out)]
            lines += ["What would help:", *(f"  - {advice}" for advice in self.advice)]
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.requested_bytes, self.reserved_bytes, self.limit), vars(self)
