"""cuFFT's plans. A plan's work area is estimated as the size of its complex data."""

import threading
from collections.abc import Sequence
from math import prod
from typing import Any, Self

from allocator.sim._errors import not_modelled
from allocator.sim._libraries.stand_in import cupy, launch

_TYPES = {"C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C}
_DTYPES = {"R": "float32", "C": "complex64", "D": "float64", "Z": "complex128"}
_VERSION = 12_000

_thread = threading.local()


def _dtypes(fft_type: int) -> tuple[Any, Any]:
    """Return the dtypes of a transform's source and result."""
    name = next(name for name, number in _TYPES.items() if number == fft_type)
    return cupy.dtype(_DTYPES[name[0]]), cupy.dtype(_DTYPES[name[2]])


def _describe_result(
    a: Any, fft_type: int, last_axis: int, last_size: int | None
) -> tuple[tuple[int, ...], Any]:
    shape, (source, result) = list(a.shape), _dtypes(fft_type)
    if source != result:
        shape[last_axis] = last_size
    return tuple(shape), result


def _check_result(a: Any, out: Any, fft_type: int, last_axis: int, last_size: int | None) -> None:
    shape, dtype = _describe_result(a, fft_type, last_axis, last_size)
    if out is not a and (out.shape, out.dtype) != (shape, dtype):
        raise ValueError(f"out must have the shape {shape} and the dtype {dtype}")


class _Plan:
    gpus = None
    last_axis = -1
    last_size: int | None = None

    def __init__(self, shape: Sequence[int], fft_type: int, batch: int) -> None:
        self.fft_type = fft_type
        source, result = _dtypes(fft_type)
        points = batch * prod(shape[:-1]) * (shape[-1] if source == result else shape[-1] // 2 + 1)
        self.work_area = cupy.cuda.alloc(points * max(source.itemsize, result.itemsize))

    @classmethod
    def _create(cls, *arguments: Any, **keywords: Any) -> Self:
        """CuPy 14.3 and later make plans through this method."""
        return cls(*arguments, **keywords)

    def __enter__(self) -> Self:
        _thread.plan = self
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.plan = None

    def fft(self, a: Any, out: Any, direction: int) -> None:
        launch("cuFFT", self.work_area.ptr, a, out, writes_only_last=True)

    def get_output_array(self, a: Any, order: str = "C") -> Any:
        shape, dtype = _describe_result(a, self.fft_type, self.last_axis, self.last_size)
        return cupy.empty(shape, dtype, order)

    def check_output_array(self, a: Any, out: Any) -> None:
        _check_result(a, out, self.fft_type, self.last_axis, self.last_size)


class Plan1d(_Plan):
    def __init__(
        self, nx: int, fft_type: int, batch: int, *, devices: object = None, out: object = None
    ) -> None:
        if devices is not None:
            raise not_modelled("cuFFT on several devices")
        super().__init__([nx], fft_type, batch)
        self.nx, self.batch = nx, batch
        self.last_size = nx // 2 + 1 if _dtypes(fft_type)[1].kind == "c" else nx


class PlanNd(_Plan):
    def __init__(self, shape: Sequence[int], *layout: Any) -> None:
        fft_type, batch, *output = layout[6:]  # after the strides of the source and the result
        super().__init__(shape, fft_type, batch)
        self.shape = tuple(shape)
        self._plan_key = (self.shape, *layout[:8])
        if output:  # CuPy passes these only before 14.3.
            self.order, self.last_axis, self.last_size = output


MEMBERS = {
    **{f"CUFFT_{name}": number for name, number in _TYPES.items()},
    "CUFFT_FORWARD": -1,
    "CUFFT_INVERSE": 1,
    "Plan1d": Plan1d,
    "PlanNd": PlanNd,
    "_check_output_array": _check_result,
    "_get_output_shape_and_dtype": _describe_result,
    "getVersion": lambda: _VERSION,
    "get_current_plan": lambda: getattr(_thread, "plan", None),
}
