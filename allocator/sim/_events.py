"""Events: snapshots of a stream's work, or of a point in a capture."""

from dataclasses import dataclass
from itertools import count
from time import monotonic

from allocator.sim._captures import (
    ACTIVE,
    NOT_CAPTURING,
    Capture,
    CaptureRules,
    break_captures,
)
from allocator.sim._contexts import Context, Contexts
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._ipc_events import IpcEvents, SharedEvent
from allocator.sim._monitor import Monitor
from allocator.sim._nodes import Node
from allocator.sim._stream_table import Stream
from allocator.sim._streams import Streams
from allocator.sim._work import MARKER, Operation, Scheduler

_DISABLE_TIMING, _INTERPROCESS = 2, 4
_ALL_FLAGS = 7
_WAIT_EXTERNAL = 1


@dataclass(eq=False, slots=True)
class Event:
    context: Context
    flags: int
    recorded_at: float | None = None
    operation: Operation | None = None
    capture: Capture | None = None
    frontier: frozenset[Node] = frozenset()
    shared: SharedEvent | None = None


class Events:
    def __init__(
        self,
        monitor: Monitor,
        contexts: Contexts,
        scheduler: Scheduler,
        rules: CaptureRules,
        streams: Streams,
    ) -> None:
        self._monitor = monitor
        self._contexts = contexts
        self._scheduler = scheduler
        self._rules = rules
        self._streams = streams
        self._capturing = streams.capturing
        self._handles = count(0xE0_0000_0000, 16)
        self._live: dict[int, Event] = {}
        self._ipc = IpcEvents(monitor, scheduler)

    def create(self, flags: int = 0) -> int:
        require(0 <= flags <= _ALL_FLAGS)
        require(flags & _DISABLE_TIMING or not flags & _INTERPROCESS)
        self._rules.doubtful_call()
        handle = next(self._handles)
        self._live[handle] = Event(self._contexts.current(), flags)
        if flags & _INTERPROCESS:
            self._live[handle].shared = self._ipc.create()
        return handle

    def export(self, event: int) -> bytes:
        shared = self._resolve(event).shared
        if not shared or shared.is_imported:
            raise CudaError(Status.INVALID_VALUE)
        return shared.reference.pack()

    def open(self, exported: bytes) -> int:
        shared = self._ipc.open(exported)
        self._live[handle := self.create(_DISABLE_TIMING)].shared = shared
        return handle

    def destroy(self, event: int) -> None:
        found = self._monitor.look_up(self._live, event, "event")
        self._rules.doubtful_call()
        if found.shared:
            self._ipc.destroy(found.shared)
        del self._live[event]

    def close_context(self, context: Context) -> None:
        self._live = {
            key: event for key, event in self._live.items() if event.context is not context
        }

    def record(self, event: int, stream: int) -> None:
        found, source = self._resolve(event), self._streams.use(stream)
        require(found.context is source.lane.context, Status.INVALID_HANDLE)
        self._monitor.spend("cudaEventRecord")
        found.recorded_at = monotonic()
        found.capture, found.frontier = source.capture, source.frontier
        found.operation = None if source.capture else self._streams.mark(source)
        if found.shared:
            found.operation = found.operation and self._streams.enqueue(source, MARKER)
            self._ipc.record(found.shared, found.operation)

    def query(self, event: int) -> int:
        found = self._resolve_uncaptured(event)
        self._rules.unsafe_call()
        self._monitor.spend("cudaEventQuery")
        return 0 if self._scheduler.poll([found.operation]) else Status.NOT_READY.value

    def synchronize(self, event: int) -> None:
        found = self._resolve_uncaptured(event)
        self._rules.unsafe_call()
        self._scheduler.wait([found.operation])

    def elapsed_time(self, start: int, end: int) -> float:
        """Return the host's milliseconds between seeing one event complete and the other."""
        return 1000 * (self._completed_at(end) - self._completed_at(start))

    def make_stream_wait(self, stream: int, event: int, flags: int = 0) -> None:
        require(flags in (0, _WAIT_EXTERNAL))
        waiter, found = self._streams.use(stream), self._resolve(event)
        self._monitor.spend("cudaStreamWaitEvent")
        if found.capture is not None:
            self._follow_captured(waiter, found, found.capture)
        elif waiter.capture is None:
            if found.operation is not None and found.operation.finished_at is None:
                self._streams.enqueue(waiter, MARKER, found.operation)
        elif flags == _WAIT_EXTERNAL:
            node = Node(MARKER, waiter.frontier, external=lambda: found.operation)
            self._capturing.add_node(waiter, waiter.capture, node)
        elif found.recorded_at is not None:
            break_captures([waiter.capture], Status.STREAM_CAPTURE_ISOLATION)

    def _follow_captured(self, waiter: Stream, event: Event, capture: Capture) -> None:
        require(capture.state != NOT_CAPTURING, Status.CAPTURED_EVENT)
        require(capture.state == ACTIVE, Status.STREAM_CAPTURE_INVALIDATED)
        if waiter.is_legacy:
            break_captures([capture], Status.STREAM_CAPTURE_IMPLICIT)
        if waiter.capture is None:
            self._capturing.join(waiter, capture)
            # The marker obliges even a fork that does no work to rejoin the origin.
            self._capturing.add_node(waiter, capture, Node(MARKER, event.frontier, is_fork=True))
        elif waiter.capture is capture:
            waiter.frontier |= event.frontier
        else:
            break_captures([capture, waiter.capture], Status.STREAM_CAPTURE_MERGE)

    def _completed_at(self, handle: int) -> float:
        event = self._resolve_uncaptured(handle)
        if event.recorded_at is None or event.flags & _DISABLE_TIMING:
            raise CudaError(Status.INVALID_HANDLE)
        if event.operation is None:
            return event.recorded_at
        if event.operation.finished_at is None:
            raise CudaError(Status.NOT_READY)
        return event.operation.finished_at

    def _resolve(self, handle: int) -> Event:
        event = self._monitor.look_up(self._live, handle, "event")
        if event.shared:
            event.operation = self._ipc.latest(event.shared, event.context, event.operation)
        return event

    def _resolve_uncaptured(self, handle: int) -> Event:
        event = self._resolve(handle)
        if event.capture is not None:
            break_captures([event.capture], Status.CAPTURED_EVENT)
        return event
