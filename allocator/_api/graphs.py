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
    """A CUDA graph, made by `capture()`.

    The memory that it uses is kept for it until it is closed or dropped, and its launches have
    finished.
    """

    __module__ = "allocator"

    _capture: Capture | None = None  # for the destructor, should the constructor be interrupted

    def __init__(self, capture: Capture) -> None:
        self._graph: Any = None
        self._capture = capture
        self._unusable = "the graph is still being captured"

    def launch(self, stream: Any = None) -> None:
        """Launch the graph on `stream`, by default the current one, without waiting for it."""
        self._require_ready().launch(stream)

    def upload(self, stream: Any = None) -> None:
        """Upload the graph to the device without running it, by default on the current stream."""
        self._require_ready().upload(stream)

    def debug_dot_str(self, flags: int = 0) -> str:
        """Describe the graph in Graphviz's DOT language. This needs CuPy 14 or later.

        `flags` is a combination of CUDA's `cudaGraphDebugDotFlags`.
        """
        graph = self._require_ready()
        if not hasattr(graph, "debug_dot_str"):
            raise NotImplementedError("debug_dot_str() needs CuPy 14 or later")
        return str(graph.debug_dot_str(flags))

    def keep(self, *objects: object) -> None:
        """Keep objects alive until the graph is gone and its launches have finished.

        This is needed only for an array that no node points at, such as one whose address is stored
        in device memory. If a kept object refers back to the graph, the graph lives until `close()`
        is called.
        """
        self._require_capture().keep(*objects)

    def close(self) -> None:
        """Destroy the graph. Its memory can be reused once its last launch has finished."""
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
    """Capture the GPU work of a `with` block as a CUDA graph, and yield the `Graph`.

    `stream` is the stream to capture, and is current inside the block. By default it is a new
    non-blocking stream.

    `pool` is a `Pool` or a name for one, and serves the block's allocations. Graphs that are
    captured into the same pool share their memory, so a graph's outputs are valid only until the
    next launch of any of them.

    `mode` is "relaxed" (the default), "thread_local", "global", or CuPy's constant for one of them.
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
        # If the stream is already capturing, `begin_capture` fails, and that capture must go on.
        someone_elses = capture_on(key_of(stream.ptr))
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
    """Return a new stream, and the key of the current stream, whose work it is to follow."""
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
