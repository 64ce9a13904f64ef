"""How a driver function is declared, and how it reaches its caller's memory."""

from collections.abc import Callable
from ctypes import addressof, c_uint64, memmove, sizeof
from typing import Any, NamedTuple

from allocator.sim._errors import require


class Entry(NamedTuple):
    """One revision of a driver function.

    `parameters` lists the kind of each C parameter. `function` takes the inputs: `int`, `unsigned`,
    `word`, `stream`, and `pointer`, which must not be NULL. It returns the outputs: `int*` and
    `word*`, or `int?` and `word?` where the caller may pass NULL.
    """

    name: str
    parameters: str
    function: Callable[..., Any]
    since: int = 0  # the CUDA version that brought this revision
    symbol: str | None = None  # the native library's faster version of it


def read_words(address: int, count: int) -> list[int]:
    require(address or not count)
    return list((c_uint64 * count).from_address(address)) if count else []


def write(address: int, value: Any) -> None:
    """Copy a ctypes structure or array."""
    memmove(address, addressof(value), sizeof(value))
