"""Capturing CUDA graphs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from .. import _core
from .._clients import torch_graphs
from .._clients.cupy import graphs, streams
from .._cuda import driver
from .._cuda.cupy import cupy
from .._cuda.streams import capture_on, key_of
from .._device import captures
from .._device.captures import Capture
from .._device.device import get_device
from .installation import installed, warn_if_displaced
from .named_pools import Pool, mempool

_MODES = ("global", "thread_local", "relaxed")  # in the order of CUDA's numbers


class Graph:
    """A captured graph, from `capture()`. Its memory is safe until it and its launches are gone."""

    __module__ = "allocator"

    _capture: Capture | None = None  # for the destructor, should the constructor be interrupted

    def __init__(self, capture: Capture) -> None:
        self._graph: Any = None
        self._capture = capture
        self._unusable = "the graph is still being captured"

    def launch(self, stream: Any = None) -> None:
        """Queue it on a stream, by default the current one."""
        self._require_ready().launch(stream)

    def upload(self, stream: Any = None) -> None:
        self._require_ready().upload(stream)

    def debug_dot_str(self, flags: int = 0) -> str:
        graph = self._require_ready()
        if not hasattr(graph, "debug_dot_str"):
            raise NotImplementedError("debug_dot_str() needs CuPy 14 or later")
        return str(graph.debug_dot_str(flags))

    def keep(self, *objects: object) -> None:
        """Keep objects alive until the graph and its launches are gone.

        It is needed only for an array that no node points at, such as one whose address is stored
        in device memory. If one of them refers back to the graph, only `close()` ends that.
        """
        self._require_capture().keep(*objects)

    def close(self) -> None:
        """Destroy it. Its memory comes back when its last launch has finished."""
        if self._graph is None and self._capture is not None:
            raise RuntimeError(self._unusable)
        self._destroy("the graph is closed")

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._destroy("the graph is gone")

    def _destroy(self, reason: str) -> None:
        capture, self._capture = self._capture, None
        if capture is None:
            return
        self._unusable = reason
        # Destroying a graph would break any capture that is open, so the device picks the moment.
        device = get_device(capture.device)
        device.discarded.append(self._graph)
        self._graph = None
        _core.notify(device.index)

    def _require_ready(self) -> Any:
        graph = self._graph
        if graph is None:
            raise RuntimeError(self._unusable)
        return graph

    def _require_capture(self) -> Capture:
        capture = self._capture
        if capture is None:
            raise RuntimeError(self._unusable)
        return capture


def capture(
    stream: Any = None, pool: str | Pool | None = None, mode: int | str | None = None
) -> AbstractContextManager[Graph]:
    """Capture the work of a `with` block as a CUDA graph.

    `stream` is current inside; by default it is a new non-blocking one. Graphs captured into the
    same `pool` share their temporaries, so each one's outputs last until the pool's next launch.
    `mode` is "relaxed" (the default), "thread_local", "global", or CuPy's constant for one.
    """
    installed("capture()")
    if stream is not None and not hasattr(stream, "begin_capture"):
        raise TypeError(f"stream must be a CuPy stream, not {stream!r}")
    if not (pool is None or isinstance(pool, str | Pool)):
        raise TypeError(f"pool must be a name or a Pool, not {pool!r}")
    mode_number = _mode_number(mode)
    warn_if_displaced()
    return _capturing(stream, mempool(pool) if isinstance(pool, str) else pool, mode_number)


def _mode_number(mode: object) -> int:
    name = "relaxed" if mode is None else mode
    if isinstance(name, str) and (name := name.lower().replace("-", "_")) in _MODES:
        return _MODES.index(name)
    if isinstance(name, int) and not isinstance(name, bool) and 0 <= name < len(_MODES):
        return int(name)
    raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")


@contextmanager
def _capturing(stream: Any, pool: Pool | None, mode: int) -> Iterator[Graph]:
    installed("capture()")
    stream, follows = _new_stream() if stream is None else (stream, None)
    in_torch = torch_graphs.stream_context(
        streams.device_of(stream).index, stream.ptr or streams.default_stream()
    )
    with stream, pool or nullcontext(), in_torch:
        someone_elses = capture_on(key_of(stream.ptr))  # which makes beginning fail, and must go on
        graph = None
        try:
            with graphs.following(follows):
                stream.begin_capture(mode)
            graph = _new_graph(stream, pool)
            if "torch" in sys.modules:
                graph.keep(stream)  # Autograd remembers the handle.
            yield graph
            with driver.relaxed():
                graph._graph = stream.end_capture()
        except BaseException:
            with suppress(RuntimeError), driver.relaxed():  # the program's own error comes first
                if capture_on(key_of(stream.ptr)) and not someone_elses:
                    stream.end_capture()
            if graph:
                graph._destroy("the capture failed, so there is no graph")
            raise


def _new_stream() -> tuple[Any, int]:
    """Return it with the key of the stream that it is to follow."""
    place = streams.report_current()
    with get_device(place.device).locked():
        return cupy.cuda.Stream(non_blocking=True), place.stream


def _new_graph(stream: Any, pool: Pool | None) -> Graph:
    device = streams.device_of(stream)
    with device.lock:
        capture = captures.on_stream(device.index, key_of(stream.ptr))
        if capture is None:
            raise RuntimeError("the capture was invalidated as it began")
        if pool:
            pool._state.share_memory_with(capture)
        return Graph(capture)
