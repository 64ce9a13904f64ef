"""Reporting CuPy's captures, and intercepting the launches of its graphs."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ... import _core
from ..._cuda import driver
from ..._cuda.cupy import cupy
from ..._cuda.streams import LEGACY, Place, key_of
from ..._device import captures
from ..._device.ordering import Launch
from ..._graphs import capturing, launching
from .. import torch_graphs
from . import streams

_Method = Callable[..., Any]

_originals: dict[str, Any] = {}


class _ThisThread(threading.local):
    follows: int | None = None


_this_thread = _ThisThread()


@contextmanager
def following(key: int | None) -> Iterator[None]:
    """Make a capture that begins inside this context follow the work of the stream with `key`."""
    try:
        _this_thread.follows = key
        yield
    finally:
        _this_thread.follows = None


def begin_capture(original: _Method, stream: Any, *arguments: Any, **keywords: Any) -> None:
    begin = partial(original, stream, *arguments, **keywords)
    if (handle := stream.ptr) <= LEGACY:
        begin()  # Let CuPy raise its own error.
        return
    driver.start()
    _core.cupy_place()
    key, follows = key_of(handle), _this_thread.follows
    device = streams.device_of(stream)
    capture = capturing.begin(device, key, begin, key if follows is None else follows)
    if capture and "torch" in sys.modules:
        torch_graphs.protect_temporaries(capture)


def end_capture(original: _Method, stream: Any, *arguments: Any, **keywords: Any) -> Any:
    end = partial(original, stream, *arguments, **keywords)
    if (handle := stream.ptr) <= LEGACY:
        return end()  # Let CuPy raise its own error.
    driver.start()
    graph, capture = capturing.end(streams.device_of(stream), key_of(handle), end)
    if capture and _originals:
        capture.executable = _originals["graphExec"].__get__(graph)
        captures.by_executable[capture.executable] = capture
    return graph


def set_active(active: bool) -> None:
    kind = cupy.cuda.Graph
    if active and not _originals:
        _originals.update({name: vars(kind)[name] for name in ("launch", "graph", "graphExec")})
        _core.replace_attribute(kind, "launch", _intercepted(_originals["launch"]))
        for name in "graph", "graphExec":
            _core.replace_attribute(kind, name, property(partial(_take_handle, _originals[name])))
    elif not active:
        for name, original in _originals.items():
            _core.replace_attribute(kind, name, original)
        _originals.clear()


def _take_handle(original: Any, graph: Any) -> Any:
    if capture := captures.by_executable.get(_originals["graphExec"].__get__(graph)):
        launching.stop_ordering(capture)
    return original.__get__(graph)


def _intercepted(original: _Method) -> _Method:
    executable_of = _originals["graphExec"].__get__

    @functools.wraps(original)
    def launch(graph: Any, stream: Any = None) -> None:
        capture = captures.by_executable.get(executable_of(graph))
        if not (capture and (memory := launching.needs_order(capture))):
            original(graph, stream)
            return
        on = cupy.cuda.get_current_stream() if stream is None else stream
        at = Launch(Place(capture.device, key_of(on.ptr or streams.default_stream())), on)
        launching.launch(memory, partial(original, graph, on), at, cupy.cuda.alloc_pinned_memory)

    return launch
