"""Every undocumented part of CuPy that the allocator uses, looked up once."""

import functools
import importlib
import operator
import pkgutil
import warnings
from collections.abc import Callable
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any, NamedTuple

from ... import _core
from ..._cuda.cupy import cupy

_STREAMS = "cupy_backends.cuda.stream"
_PINNED = "cupy.cuda.pinned_memory"
_PROFILER = "cupy.cuda.memory_hooks:LineProfileHook"
_STREAM_METHODS = (
    *("__init__", "__del__", "__enter__", "__exit__", "use", "synchronize", "record"),
    *("wait_event", "begin_capture", "end_capture"),
)

_REQUIRED = None
_PUBLIC = "its public interface is used instead"
_NO_PINNED = "pinned host memory is left to CuPy"
_NO_REROUTING = "expandable memory needs peer access between devices"
_OUR_FRAMES = "the line profiler shows the allocator's frames too"


class Part(NamedTuple):
    name: str  # as `pkgutil.resolve_name` takes it
    without: str | None  # what happens if it is missing
    # Converts the object found into the value used. It returns None, or raises, if that is unfit.
    read: Callable[[Any], Any] = lambda found: found
    detail: str = ""
    # If this returns False, the part may be missing without a warning, as in older versions.
    is_expected: Callable[[], bool] = lambda: True


def _c_function(module: str, name: str, is_expected: Callable[[], bool] = lambda: True) -> Part:
    return Part(f"{module}:__pyx_capi__", _PUBLIC, operator.itemgetter(name), name, is_expected)


def _stream_field(name: str, is_expected: Callable[[], bool] = lambda: True) -> Part:
    def read(stream: Any) -> str | None:
        return name if name in vars(stream) else None

    return Part("cupy.cuda:Stream.null", _REQUIRED, read, f"the field {name}", is_expected)


def _stream_method(name: str) -> Part:
    return Part(f"cupy.cuda:Stream.{name}", _REQUIRED, lambda _: _definer(cupy.cuda.Stream, name))


def _variable(name: str, without: str) -> Part:
    """Describe a global of CuPy's. The part is a setter, if the public getter reads the global."""

    def read(_: object) -> Callable[[object], None] | None:
        is_read = name in getattr(cupy.load(), f"get{name}").__code__.co_names
        return functools.partial(setattr, cupy.load(), name) if is_read else None

    return Part(f"cupy:{name}", without, read)


def _definer(kind: type, name: str) -> type | None:
    """The class that defines the attribute, if it can be replaced there."""
    definer = next(base for base in kind.__mro__ if name in vars(base))
    return _if_mutable(definer)


def _if_mutable(kind: type) -> type | None:
    immutable = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
    return None if kind.__flags__ & immutable else kind


def _uploaders(asarray: Any) -> Any:
    return asarray.__globals__ if {"_core", "array"} <= {*asarray.__code__.co_names} else None


def _pinned_reader(setter: Any) -> Callable[[Any], bool] | None:
    """Return a function that says whether its argument is CuPy's pinned allocator, or None."""
    if getter := getattr(importlib.import_module(_PINNED), "get_pinned_memory_allocator", None):
        return lambda malloc: bool(getter() == malloc)
    if not isinstance(setter, BuiltinFunctionType):
        return None
    return lambda malloc: (
        isinstance(malloc, BuiltinFunctionType) and _core.is_kept_beside(malloc, setter)
    )


def _wraps_foreign_streams() -> bool:
    return hasattr(cupy.cuda.Stream, "from_external")


TABLE = {
    "c_get_device": _c_function("cupy_backends.cuda.api.runtime", "getDevice"),
    "c_current_stream": _c_function(_STREAMS, "get_current_stream_ptr"),
    "c_stream_on": _c_function(_STREAMS, "get_stream_ptr", lambda: False),
    "c_runtime": Part("cupy_backends.cuda.api.runtime:__pyx_capi__", _PUBLIC),
    "enable_peer": Part("cupy_backends.cuda.api.runtime:_deviceEnsurePeerAccess", _NO_REROUTING),
    "stream_holder": Part(f"{_STREAMS}:_ThreadLocal", "each request asks CuPy for its stream"),
    "default_stream_ptr": Part(f"{_STREAMS}:get_default_stream_ptr", _PUBLIC),
    "get_override": Part("cupy.cuda.memory:_get_thread_local_allocator", _PUBLIC),
    "set_override": Part("cupy.cuda.memory:_set_thread_local_allocator", _PUBLIC),
    "set_pool": _variable("_default_memory_pool", "get_default_memory_pool() is replaced instead"),
    "set_pinned_pool": _variable("_default_pinned_memory_pool", _NO_PINNED),
    "pinned_reader": Part(f"{_PINNED}:set_pinned_memory_allocator", _NO_PINNED, _pinned_reader),
    "uploaders": Part(
        "cupy:asarray",
        "staging buffers wait as the program's own pinned arrays do",
        _uploaders,
        "its call of _core.array",
    ),
    "pooled_memory": Part("cupy.cuda.memory:PooledMemory", "memory is a plain BaseMemory"),
    "get_memory_hooks": Part("cupy.cuda.memory_hook:get_memory_hooks", _REQUIRED),
    "enter_hook": Part("cupy.cuda:MemoryHook.__enter__", _REQUIRED),
    "line_profiler": Part(_PROFILER, _OUR_FRAMES),
    "extract_frames": Part(f"{_PROFILER}._extract_stackframes", _OUR_FRAMES),
    "get_plan_cache": Part("cupy.fft._cache:get_plan_cache", _PUBLIC),
    **{name: Part(f"cupy.cuda:Graph.{name}", _REQUIRED) for name in ("graph", "graphExec")},
    "array_type": Part("cupy:ndarray", _REQUIRED, _if_mutable, "as a class that can be changed"),
    **{
        f"memory {name}": Part(f"cupy.cuda:BaseMemory.{name}", _REQUIRED)
        for name in ("ptr", "size", "device_id")
    },
    "stream_base": _stream_method("__enter__"),
    **{f"stream {name}": _stream_method(name) for name in _STREAM_METHODS if name != "__enter__"},
    "handle_field": _stream_field("ptr"),
    "device_field": _stream_field("device_id"),
    "foreign_field": _stream_field("_foreign_stream_ref", _wraps_foreign_streams),
}


@functools.cache
def parts() -> SimpleNamespace:
    """Return the parts in `TABLE`, with None for any that is missing. This does not start CUDA."""
    cupy.load()  # for its own error, if there is no CuPy at all
    found = {key: _find(part) for key, part in TABLE.items()}
    missing = [part for key, part in TABLE.items() if found[key] is None and part.is_expected()]
    if required := [_title(part) for part in missing if part.without is _REQUIRED]:
        raise RuntimeError(
            f"CuPy {cupy.__version__} lacks {' and '.join(required)}, without which the allocator "
            "cannot be safe. Use a version of CuPy that this package supports."
        )
    if missing:
        _warn("; ".join(f"lacks {_title(part)}, so {part.without}" for part in missing))
    return SimpleNamespace(**found)


def report_other_layout() -> None:
    """Warn that the layout checks in csrc/clients/cupy_insides.c have failed."""
    _warn(f"has other C signatures, or another layout of BaseMemory or MemoryPointer, so {_PUBLIC}")


def _find(part: Part) -> Any:
    try:
        return part.read(pkgutil.resolve_name(part.name))
    except (ImportError, AttributeError, KeyError, TypeError):
        return None


def _title(part: Part) -> str:
    name = part.name.replace(":", ".")
    return f"{name} ({part.detail})" if part.detail else name


def _warn(finding: str) -> None:
    warnings.warn(f"CuPy {cupy.__version__} {finding}", RuntimeWarning, stacklevel=2)
