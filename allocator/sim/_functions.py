"""Kernels' handles and parameter layouts, and the argument bytes of a launch."""

from collections.abc import Iterable, Sequence
from ctypes import c_uint64, string_at
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from allocator.sim import _libcuda
from allocator.sim._addresses import round_up
from allocator.sim._errors import Status, require
from allocator.sim._monitor import Monitor

# The keys in cuLaunchKernel's `extra`
END, BUFFER_POINTER, BUFFER_SIZE = range(3)
_WORD = 8


@dataclass(frozen=True, eq=False, slots=True)
class KernelFunction:
    handle: int
    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    is_library_kernel: bool  # a CUkernel, not a CUfunction


class Launch(NamedTuple):
    function: KernelFunction
    shape: Sequence[int]  # the grid, the block and the shared memory
    arguments: list[bytes]
    buffer: bytes | None = None  # the packed arguments, if they came through `extra`


class Functions:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._handles = count(0xF0_0000_0000, 16)
        self._known: dict[int, KernelFunction] = {}

    def create(
        self, name: str, sizes: tuple[int, ...], is_library_kernel: bool = False
    ) -> KernelFunction:
        """Each parameter is aligned to the largest power of two, up to 8, that divides its size."""
        offsets, end = [], 0
        for size in sizes:
            offsets.append(round_up(end, min(size & -size, _WORD) or 1))
            end = offsets[-1] + size
        function = KernelFunction(
            next(self._handles), name, tuple(offsets), sizes, is_library_kernel
        )
        self._known[function.handle] = function
        return function

    def resolve(self, handle: int) -> KernelFunction:
        return self._monitor.look_up(self._known, handle, "kernel")

    def parameter(self, handle: int, index: int, is_library_kernel: bool) -> tuple[int, int]:
        """Return the offset and size of a kernel's parameter."""
        require(handle, Status.INVALID_HANDLE)
        function = self.resolve(handle)
        require(function.is_library_kernel == is_library_kernel, Status.INVALID_HANDLE)
        require(index < len(function.sizes))
        return function.offsets[index], function.sizes[index]


def read_launch(
    function: KernelFunction, shape: Sequence[int], parameters: int, extra: int
) -> Launch:
    """Copy the arguments out of the caller's `kernelParams` or `extra`."""
    sizes = function.sizes
    require(not (parameters and extra))
    if not sizes:
        return Launch(function, shape, [])
    if parameters:
        return Launch(function, shape, _libcuda.gather(parameters, sizes))
    require(extra)
    buffer = _read_buffer(extra)
    require(len(buffer) >= function.offsets[-1] + sizes[-1])
    arguments = [buffer[at : at + n] for at, n in zip(function.offsets, sizes, strict=True)]
    return Launch(function, shape, arguments, buffer)


def words_in(arguments: Iterable[bytes]) -> list[int]:
    """Return each aligned 8-byte word of the arguments, since any may be a pointer."""
    whole = b"".join(argument[: len(argument) // _WORD * _WORD] for argument in arguments)
    return memoryview(whole).cast("Q").tolist()


def _read_buffer(extra: int) -> bytes:
    values = {}
    while (key := c_uint64.from_address(extra).value) != END:
        require(key in (BUFFER_POINTER, BUFFER_SIZE) and key not in values)
        values[key] = c_uint64.from_address(extra + _WORD).value
        extra += 2 * _WORD
    require(values.get(BUFFER_POINTER) and values.get(BUFFER_SIZE))
    return string_at(values[BUFFER_POINTER], c_uint64.from_address(values[BUFFER_SIZE]).value)
