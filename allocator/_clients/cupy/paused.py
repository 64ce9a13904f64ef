"""CuPy's part in a pause. A kernel that touched a paused array would break CUDA for the whole
process, so each paused array is given a subclass that raises instead."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from ..._core import instances
from ..._cuda.cupy import cupy
from ..._graphs import pausing
from .. import torch_graphs
from . import fft, rerouting

# These methods read no element. Indexing that does read runs a kernel, which `_HOOKS` refuses.
_HARMLESS = {
    *("__getitem__", "__len__", "__iter__", "__array_finalize__", "__dlpack_device__"),
    *("reshape", "view", "transpose", "swapaxes", "squeeze", "reduced_view"),
}
# CuPy's kernels call these methods of an argument before they run.
_HOOKS = "__cupy_override_elementwise_kernel__", "__cupy_override_reduction_kernel__"


class _Paused:
    __slots__ = ()


def drop_caches(is_pools: Callable[[int], bool]) -> None:
    fft.drop_plans(is_pools)
    torch_graphs.drop_workspaces()


def guard_arrays(name: str, is_pools: Callable[[int], bool], is_paused: bool) -> None:
    base = cupy.ndarray
    rerouting.start()  # A plain copy between two arrays calls no method of either.
    for array in instances(base):
        kind: Any = type(array)
        if issubclass(kind, _Paused) != is_paused and array.data and is_pools(array.data.mem.ptr):
            array.__class__ = _paused_class(kind, name) if is_paused else kind.__bases__[0]


@functools.lru_cache(maxsize=64)
def _paused_class(kind: type, pool: str) -> type:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise pausing.paused_array_error(pool)

    def describe(array: Any) -> str:
        return f"<{array.dtype} array of shape {array.shape} in the paused pool {pool!r}>"

    methods = {name for name in dir(cupy.ndarray) if callable(getattr(cupy.ndarray, name))}
    methods -= {name for name in methods if name[0] == "_" != name[1]}  # CuPy's private methods
    refused = methods - _HARMLESS - set(dir(object)) - {"__class_getitem__", "__module__"}
    compared = {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "reduce_ex")}
    members: dict[str, object] = dict.fromkeys({*refused, *compared, *_HOOKS}, refuse)
    members |= {"__repr__": describe, "__str__": describe, "__slots__": (), "__hash__": None}
    members["__cuda_array_interface__"] = property(refuse)
    return type(kind.__name__, (kind, _Paused), members)
