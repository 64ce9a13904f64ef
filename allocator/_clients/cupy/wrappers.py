"""Wrappers around those methods of CuPy's streams, arrays and hooks that the allocator follows."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any

from ... import _core
from ..._core import instances
from ..._cuda.cupy import cupy
from ..._device.device import get_device
from ..._policy.release import PAUSE_AFTER_EXPORT
from . import graphs, private, streams

_PACKAGE = os.path.dirname(_core.__file__) + os.sep

_Method = Callable[..., Any]


class _Patch:
    def __init__(self, subclass: type, name: str, around: _Method | tuple[_Method, ...]) -> None:
        self._owner = next(kind for kind in subclass.__mro__ if name in vars(kind))
        self._name = name
        self._original = original = vars(self._owner)[name]
        self._active = True

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if self._active and callable(around):
                return around(original, *arguments, **keywords)
            return original(*arguments, **keywords)

        self._wrapper: _Method = wrapper
        if not callable(around):
            self._wrapper = functools.update_wrapper(
                _core.StreamMethod(name, original, *around), original
            )
        setattr(self._owner, name, self._wrapper)

    def undo(self) -> None:
        """Restore the original, or only deactivate the wrapper if other code has wrapped it."""
        self._active = False
        if isinstance(self._wrapper, _core.StreamMethod):
            self._wrapper.active = False
        if vars(self._owner)[self._name] is self._wrapper:
            setattr(self._owner, self._name, self._original)


_patches: list[_Patch] = []


def set_active(active: bool) -> None:
    """Install or remove the wrappers. This does not start CUDA."""
    if active and not _patches:
        _start()
    elif not active:
        while _patches:
            _patches.pop().undo()
        if isinstance(vars(_stream_base()).get("ptr"), _core.Watcher):
            del _stream_base().ptr
        for name, export in _EXPORTS.items():
            if vars(cupy.ndarray).get(name) is export:
                delattr(cupy.ndarray, name)
        streams.forget_all()


def _stream_base() -> Any:
    return private.parts().stream_base


def _start() -> None:
    stream, hook = cupy.cuda.Stream, cupy.cuda.MemoryHook
    captures = {"begin_capture": graphs.begin_capture, "end_capture": graphs.end_capture}
    for name, around in (streams.IN_C | captures).items():
        _patches.append(_Patch(stream, name, around))
    _stream_base().ptr = _core.Watcher()
    for name in _EXPORTS.keys() - vars(cupy.ndarray).keys():
        setattr(cupy.ndarray, name, _EXPORTS[name])
    _patches.append(_Patch(hook, "__enter__", _enter_hook))
    if extract := private.parts().extract_frames:
        _patches.append(_Patch(private.parts().line_profiler, extract.__name__, _without_ours))
    # CuPy keeps no list of the streams and hooks that exist already.
    for found in instances(stream):
        streams.adopt(found)
    if instances(hook):
        _core.expect_hooks()


def _exported(array: Any) -> Any:
    """Mark the array as exported, since another library may use it on a stream that the allocator
    cannot see. Return the `super` object that has CuPy's own export methods."""
    if export := getattr(array.data.mem, "_export", None):
        export()
        get_device(array.data.device_id).exported_until = time.monotonic() + PAUSE_AFTER_EXPORT
    return super(cupy.ndarray, array)


# CuPy defines these on a base class of `ndarray`, which cannot be changed.
_EXPORTS = {
    "__cuda_array_interface__": property(lambda array: _exported(array).__cuda_array_interface__),
    "__dlpack__": lambda array, *given, **named: _exported(array).__dlpack__(*given, **named),
    "toDlpack": lambda array: _exported(array).toDlpack(),
}


def _enter_hook(original: _Method, hook: Any) -> Any:
    _core.expect_hooks()
    return original(hook)


def _without_ours(original: _Method, hook: Any) -> Any:
    """Drop the allocator's frames from the profiler's stack, since CuPy's pool would show none."""
    frames = original(hook)
    while frames and (frames[-1].filename.startswith(_PACKAGE) or _is_contextlib(frames[-1])):
        frames.pop()
    return frames


def _is_contextlib(frame: Any) -> bool:
    return bool(frame.filename == contextlib.__file__)
