"""The out-of-memory error. It is apart from the others because defining it imports CuPy."""

from typing import Any

from ..._cuda.cupy import cupy
from ..._history.holders import Holders
from ..._history.reasons import to_show

_CuPyError: Any = cupy.cuda.memory.OutOfMemoryError


class OutOfMemoryError(_CuPyError):  # type: ignore[misc]
    """CuPy's error, with why each source could not serve the request and what would help."""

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
