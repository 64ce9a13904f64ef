"""Wrappers around the few methods of CuPy's streams and hooks that the allocator must hear of."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any

from .. import _core
from .._backing import driver
from .._backing.libraries import cupy
from . import captures, capturing, release, switching
from .device import devices, get_device, is_dormant

_Method = Callable[..., Any]


class _Patch:
    def __init__(self, subclass: type, name: str, around: _Method) -> None:
        self._owner = next(kind for kind in subclass.__mro__ if name in vars(kind))
        self._name = name
        self._original = original = vars(self._owner)[name]
        self._active = True

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if self._active:
                return around(original, *arguments, **keywords)
            return original(*arguments, **keywords)

        self._wrapper = wrapper
        setattr(self._owner, name, wrapper)

    def undo(self) -> None:
        """If other code has wrapped the wrapper since, it stays, and does nothing."""
        self._active = False
        if vars(self._owner)[self._name] is self._wrapper:
            setattr(self._owner, self._name, self._original)


_patches: list[_Patch] = []


def start() -> None:
    """It does not start CUDA."""
    if _patches:
        return
    stream, hook = cupy.cuda.Stream, cupy.cuda.MemoryHook
    _patches.extend(
        _Patch(owner, name, around)
        for owner, name, around in (
            (stream, "__init__", _create_stream),
            (stream, "__del__", _drop_stream),
            (stream, "__enter__", _enter_stream),
            (stream, "__exit__", _exit_stream),
            (stream, "use", _use_stream),
            (stream, "begin_capture", _begin_capture),
            (stream, "end_capture", _end_capture),
            (hook, "__enter__", _enter_hook),
        )
    )
    # CuPy keeps no list of the streams and hooks that exist already.
    for found in gc.get_objects():
        if issubclass(type(found), stream):
            _adopt(found)
        elif issubclass(type(found), hook):
            _core.expect_hooks()


def stop() -> None:
    while _patches:
        _patches.pop().undo()
    for capture in captures.open_now():
        capture.close()
    for device in list(devices.values()):
        # From now on streams are destroyed unseen, except those that are waiting for it.
        device.streams.owned.intersection_update(device.streams.dropped.copy())
        release.tidy_if_free(device)


def _is_owner(stream: Any) -> bool:
    """Whether dropping it destroys a stream."""
    fields = vars(stream)
    made_here = fields.get("device_id", -1) >= 0 and fields.get("_foreign_stream_ref") is None
    return made_here and isinstance(stream, cupy.cuda.Stream)


def _adopt(stream: Any) -> None:
    if _is_owner(stream):
        get_device(stream.device_id).streams.owned.add(stream.ptr)


def _create_stream(original: _Method, stream: Any, *arguments: Any, **keywords: Any) -> None:
    original(stream, *arguments, **keywords)
    _adopt(stream)


def _drop_stream(
    original: _Method, stream: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    if is_finalizing() or is_dormant():
        return
    device = devices.get(stream.device_id) if _is_owner(stream) else None
    if device is None or stream.ptr not in device.streams.owned:
        original(stream)
    else:
        switching.after_drop(device, stream.ptr)


def _use_stream(original: _Method, stream: Any) -> Any:
    _adopt(stream)  # The search at the start misses what gc.freeze() has hidden.
    result = original(stream)
    switching.after_switch()
    return result


def _enter_stream(original: _Method, stream: Any) -> Any:
    _adopt(stream)
    result = original(stream)
    try:
        switching.after_switch()
    except BaseException:
        inspect.unwrap(type(stream).__exit__)(stream, None, None, None)
        raise
    return result


def _exit_stream(original: _Method, stream: Any, *arguments: Any) -> Any:
    try:
        if stream.ptr > driver.PER_THREAD_STREAM and not _is_owner(stream):
            switching.before_leaving_external(stream.ptr)
    finally:
        result = original(stream, *arguments)
    switching.after_switch()
    return result


def _begin_capture(original: _Method, stream: Any, *arguments: Any, **keywords: Any) -> Any:
    begin = functools.partial(original, stream, *arguments, **keywords)
    return begin() if stream.ptr <= driver.LEGACY_STREAM else capturing.begin(stream, begin)


def _end_capture(original: _Method, stream: Any) -> Any:
    end = functools.partial(original, stream)
    return end() if stream.ptr <= driver.LEGACY_STREAM else capturing.end(stream, end)


def _enter_hook(original: _Method, hook: Any) -> Any:
    _core.expect_hooks()
    return original(hook)
