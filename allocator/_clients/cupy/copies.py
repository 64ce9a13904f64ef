"""Following the copies that `ndarray.set` and `ndarray.get` queue to and from pinned buffers."""

from functools import partial, update_wrapper
from typing import Any

from ... import _core
from ..._cuda.cupy import cupy, runtime

# Maps a method's name to its wrapper and to what `ndarray` itself defined before, if anything.
_wrapped: dict[str, tuple[Any, Any]] = {}


def watch() -> None:
    for name, after in ("set", _after_set), ("get", _after_get):
        if name not in _wrapped:
            original = getattr(cupy.ndarray, name)
            call = update_wrapper(partial(_core.call_then, original, after), original)
            _wrapped[name] = _core.as_method(call), vars(cupy.ndarray).get(name)
            setattr(cupy.ndarray, name, _wrapped[name][0])


def stop_watching() -> None:
    """Remove the wrappers, except any that other code has wrapped since."""
    while _wrapped:
        name, (wrapper, replaced) = _wrapped.popitem()
        if vars(cupy.ndarray).get(name) is wrapper:
            setattr(cupy.ndarray, name, replaced) if replaced else delattr(cupy.ndarray, name)


def _after_set(result: None, array: Any, arr: Any, stream: Any = None, *_: Any, **__: Any) -> None:
    _note(arr, array, stream)


def _after_get(
    result: Any,
    array: Any,
    stream: Any = None,
    order: Any = None,
    out: Any = None,
    blocking: bool = True,
    *_: Any,
    **__: Any,
) -> None:
    if not blocking:
        _note(result, array, stream)


def _note(host: Any, array: Any, stream: Any) -> None:
    while host is not None and not isinstance(host, cupy.cuda.PinnedMemoryPointer):
        host = host.obj if isinstance(host, memoryview) else getattr(host, "base", None)
    if host is not None and type(host.mem) is _core.PinnedMemory:
        # CuPy may use the current stream of the array's device or of the current device.
        devices = {array.data.device_id, runtime.getDevice()}
        for each in map(cupy.cuda.get_current_stream, devices) if stream is None else [stream]:
            device = getattr(each, "device_id", -1)
            host.mem._note_copy(array.data.device_id if device < 0 else device, each.ptr)
