"""Streams' part in a capture, from its beginning to its end."""

from collections.abc import Iterable
from itertools import count

from allocator.sim import _libcuda
from allocator.sim._captures import (
    ACTIVE,
    GLOBAL,
    NOT_CAPTURING,
    RELAXED,
    THREAD_LOCAL,
    Capture,
    CaptureRules,
    break_captures,
)
from allocator.sim._contexts import Context, Contexts
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._graphs import Graphs
from allocator.sim._nodes import Node
from allocator.sim._stream_table import Stream, StreamTable

_ASK_THE_MODEL = -1


class Capturing:
    def __init__(
        self, contexts: Contexts, table: StreamTable, rules: CaptureRules, graphs: Graphs
    ) -> None:
        self._contexts = contexts
        self._table = table
        self._rules = rules
        self._graphs = graphs
        self._ids = count(1)

    def begin(self, stream: int, mode: int = RELAXED) -> None:
        origin = self._table.resolve(stream)
        require(mode in (GLOBAL, THREAD_LOCAL, RELAXED))
        require(not origin.is_legacy, Status.STREAM_CAPTURE_UNSUPPORTED)
        require(origin.capture is None, Status.ILLEGAL_STATE)
        capture = Capture(
            id=next(self._ids),
            mode=mode,
            thread=self._contexts.thread(),
            context=origin.lane.context,
            origin=origin.handle,
            graph=self._graphs.create(),
            on_change=self._mirror,
        )
        self._rules.open.append(capture)
        self.join(origin, capture)

    def join(self, stream: Stream, capture: Capture) -> None:
        stream.capture = capture
        capture.members.add(stream.handle)
        self._mirror(capture)

    def leave(self, stream: Stream, capture: Capture) -> None:
        """Remove a stream that is being destroyed. If it is the origin, the capture is lost."""
        if capture.origin == stream.handle:
            self._close(capture)
            self._graphs.discard(capture.graph)
        else:
            capture.members.remove(stream.handle)
            self._mirror(capture)

    def add_node(self, stream: Stream, capture: Capture, node: Node) -> None:
        capture.reached.add(self._graphs.add(capture.graph, node))
        stream.frontier = frozenset([node])

    def update_frontier(self, handle: int, nodes: Iterable[int], replace: bool) -> None:
        stream = self._table.resolve(handle)
        if (capture := stream.capture) is None:
            raise CudaError(Status.ILLEGAL_STATE)
        require(not capture.is_broken, Status.STREAM_CAPTURE_INVALIDATED)
        added = self._graphs.nodes_of(capture.graph, nodes)
        if replace:
            capture.reached -= stream.frontier
        capture.reached |= added
        stream.frontier = added if replace else stream.frontier | added

    def end(self, stream: int) -> int:
        origin = self._table.resolve(stream)
        capture = origin.capture
        if capture is None:
            raise CudaError(Status.ILLEGAL_STATE)
        if capture.origin != origin.handle:
            break_captures([capture], Status.STREAM_CAPTURE_UNMATCHED)
        if capture.mode != RELAXED and capture.thread is not self._contexts.thread():
            break_captures([capture], Status.STREAM_CAPTURE_WRONG_THREAD)
        valid, joined = capture.state == ACTIVE, capture.is_joined(origin.frontier)
        self._close(capture)
        if valid and joined:
            return capture.graph.handle
        self._graphs.discard(capture.graph)
        require(valid, Status.STREAM_CAPTURE_INVALIDATED)
        raise CudaError(Status.STREAM_CAPTURE_UNJOINED)

    def capture_of(self, handle: int) -> Capture | None:
        """Return the stream's capture, if any. A failed query does not invalidate a capture."""
        stream = self._table.resolve(handle)
        if stream.is_legacy:
            require(not self.blocking(stream.lane.context), Status.STREAM_CAPTURE_IMPLICIT)
        return stream.capture

    def blocking(self, context: Context) -> list[Capture]:
        """The captures that any use of the context's legacy stream would break."""
        return [
            capture
            for capture in self._rules.open
            for stream in map(self._table.live.__getitem__, capture.members)
            if stream.is_blocking and stream.lane.context is context
        ]

    def _close(self, capture: Capture) -> None:
        self._rules.open.remove(capture)
        capture.state = NOT_CAPTURING
        for handle in capture.members:
            stream = self._table.live[handle]
            stream.capture, stream.frontier = None, frozenset()
        self._mirror(capture)

    def _mirror(self, capture: Capture) -> None:
        graph = capture.graph.handle
        for handle in capture.members:
            stream = self._table.live[handle]
            _libcuda.mirror_stream(stream.slot, stream.id, capture.state, capture.id, graph)
        for context, legacy in self._table.legacy.items():
            state = _ASK_THE_MODEL if self.blocking(context) else NOT_CAPTURING
            _libcuda.mirror_stream(legacy.slot, legacy.id, state, 0, 0)
