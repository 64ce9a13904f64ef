"""The numbers that CuPy reads back from its own kernels, to check an argument or size a result.

No kernel runs, so they would be whatever the memory held before: a check would fail at random,
and `x[mask]` could ask for exabytes. Instead checks pass, a mask's count is its size, and the rest
are 0.
"""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import wraps
from types import FrameType
from typing import Any

from allocator.sim._notes import SHAPES, note

# How the names of CuPy's kernels begin
_SCANS = "cupy_bsum", "cupy_scan"
_COUNTS = "cupy_sum", *_SCANS
_SELECTIONS = "cupy_getitem_mask", "cupy_nonzero"
_TRUE_IF_VALID = "cupy_all", "cupy_isfinite"
_CHECKS = "cupy_count_nonzero", *_TRUE_IF_VALID
_SAMPLING = "cupy.random._generator"


class ReadBack(threading.local):
    """Remembers each thread's last kernel, to fill in a scalar that is read from its output."""

    _kernel = ""
    _output: Callable[[], object] | None = None
    _mask_size = 0  # of the mask that the last kernels counted

    def __init__(self, ndarray: Any) -> None:
        self._ndarray = ndarray

    def after_launch(self, kernel: str, arguments: Sequence[Any]) -> None:
        arrays = [argument for argument in arguments if isinstance(argument, self._ndarray)]
        masks = (array.size for array in arrays if array.dtype.kind == "b")
        self._kernel = kernel
        self._output = weakref.ref(_owner(arrays[-1])) if arrays else None
        earlier = self._mask_size * kernel.startswith(_SCANS)  # A scan takes several kernels.
        self._mask_size = next(masks, earlier) if kernel.startswith(_COUNTS) else 0
        if kernel.startswith(_SELECTIONS):
            _warn_once()

    def wrap_get(self) -> None:
        """`int()`, `bool()` and `item()` all go through `get`, in Cython too."""
        original = self._ndarray.get

        @wraps(original)
        def get(array: Any, *arguments: Any, **keywords: Any) -> Any:
            host = original(array, *arguments, **keywords)
            if not array.ndim and self._output and self._output() is _owner(array):
                self._settle(host, sys._getframe(1))
            return host

        self._ndarray.get = get

    def _settle(self, host: Any, caller: FrameType) -> None:
        module = caller.f_globals.get("__name__")
        if self._mask_size:
            host[...] = self._mask_size
        elif module == _SAMPLING and host.dtype.kind != "b":
            host[...] = host.dtype.kind == "f"  # Probabilities sum to 1, and no sample is rejected.
        elif _is_within(caller, "cupy", "cupyx") and module != "cupy":  # not `asnumpy`
            host[...] = self._kernel.startswith(_TRUE_IF_VALID)
            if host.dtype.kind in "iu" and not self._kernel.startswith(_CHECKS):
                _warn_once()


def _warn_once() -> None:
    if note(SHAPES):
        frame, level = sys._getframe(), 1
        while _is_within(frame, "allocator", "cupy", "cupyx") and frame.f_back:
            frame, level = frame.f_back, level + 1
        warnings.warn(SHAPES, RuntimeWarning, stacklevel=level)


def _owner(array: Any) -> Any:
    return array if array.base is None else array.base


def _is_within(frame: FrameType, *packages: str) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in packages
