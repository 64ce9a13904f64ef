"""How CuPy passes each kind of object to a kernel."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from allocator.sim._regions import READ, Span

_WORD = 8


class ArgumentReader:
    def __init__(self, cupy: ModuleType) -> None:
        self._ndarray, self._pointer = cupy.ndarray, cupy.cuda.MemoryPointer
        self._indexer, self._scalar = cupy._core._carray.Indexer, cupy._core._scalar.CScalar
        self._numpy = import_module("numpy")

    def sizes(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(self._size, arguments))

    def classify(
        self, arguments: Sequence[Any], packed: list[bytes], constant: frozenset[int]
    ) -> tuple[list[Span], list[bytes], list[Span]]:
        """Return the arrays' spans, the arguments that may hide pointers, and the writable spans.

        A bare pointer's span is its first byte. Indexers in `packed` get their index zeroed.
        """
        arrays, untyped, outputs = [], [], []
        for index, argument in enumerate(arguments):
            if isinstance(argument, self._ndarray):
                if argument.size:
                    arrays.append(span := _extent(argument))
                    if index not in constant:
                        outputs.append(span)
            elif isinstance(argument, self._pointer):
                if argument.mem.size:
                    arrays.append(span := Span(argument.ptr, 1, READ))
                    if index not in constant:
                        outputs.append(span)
            elif isinstance(argument, self._indexer):
                # CuPy leaves the index for the kernel to set. Junk there would vary between runs.
                known = packed[index][: _WORD * (1 + argument.ndim)]
                packed[index] = known.ljust(len(packed[index]), b"\0")
            else:
                untyped.append(packed[index])
                if type(argument) is self._numpy.uint64 and index not in constant:
                    outputs.append(Span(int(argument), 1, READ))
        return arrays, untyped, outputs

    def _size(self, argument: Any) -> int:
        if isinstance(argument, self._ndarray):
            return int(_WORD * (2 + 2 * argument.ndim))  # the pointer, size, shape and strides
        if isinstance(argument, self._indexer):
            return int(_WORD * (1 + 2 * argument.ndim))  # the size, shape and index
        if isinstance(argument, self._scalar):
            if hasattr(argument, "descr"):  # from CuPy 14
                return int(argument.descr.itemsize)
            return int(self._numpy.dtype(argument.get_numpy_type()).itemsize)
        if isinstance(argument, self._numpy.generic | self._numpy.ndarray):
            return int(argument.itemsize)
        if isinstance(argument, bool):
            return 1
        # CuPy's other wrappers do not tell their size, but each begins with its pointer.
        return 2 * _WORD if isinstance(argument, complex) else _WORD


def _extent(array: Any) -> Span:
    """Return the span from an array's lowest byte to its highest."""
    if array._c_contiguous:
        return Span(array.data.ptr, array.nbytes, READ)
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return Span(array.data.ptr + below, sum(map(abs, reaches)) + array.itemsize, READ)
