"""Ranges and marks for a profiler such as Nsight Systems, if the `nvtx` extra is installed.

NVTX keeps every message for good, so a mark's message is fixed and its size is the payload.
"""

import functools
from typing import Any

from .._text import printable

_DOMAIN = "allocator"
_LARGEST_PAYLOAD = 2**63 - 1


@functools.cache
def load() -> Any:
    """Import nvtx, and so NumPy. Call it before any mark, which is made under a pool's lock."""
    try:
        import nvtx
    except ImportError:
        return None
    return nvtx


def start_range(name: str) -> object:
    """Start a range which, unlike a pushed one, may overlap others and end on any thread."""
    return nvtx.start_range(printable(name), domain=_DOMAIN) if (nvtx := load()) else None


def end_range(started: object) -> None:
    if started is not None:
        load().end_range(started)


def mark(event: str, size: int, device: int | None) -> None:
    """A device of None stands for pinned memory. An event of no bytes is left out."""
    if size and (nvtx := load()):
        place = "pinned" if device is None else f"device {device}"
        nvtx.mark(event, domain=_DOMAIN, category=place, payload=min(size, _LARGEST_PAYLOAD))
