"""Open captures, and the calls that they forbid."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from allocator.sim._contexts import Context, Contexts, Thread
from allocator.sim._devices import Device
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._monitor import Monitor
from allocator.sim._nodes import Graph, Node

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
NOT_CAPTURING, ACTIVE, INVALIDATED = range(3)


@dataclass(eq=False)
class Capture:
    id: int
    mode: int
    thread: Thread
    context: Context
    origin: int  # the handle of the stream that began it
    graph: Graph
    on_change: Callable[["Capture"], None]
    state: int = ACTIVE
    members: set[int] = field(default_factory=set)  # the handles of its streams
    reached: set[Node] = field(default_factory=set)  # nodes that have been in a stream's frontier

    @property
    def is_broken(self) -> bool:
        return self.state == INVALIDATED

    def is_joined(self, frontier: frozenset[Node]) -> bool:
        """Whether every stream's work leads to `frontier`."""
        return all(node.has_dependents or node in frontier for node in self.reached)


def break_captures(captures: Iterable[Capture], status: Status) -> NoReturn:
    """Invalidate the captures, and fail the current call with `status`."""
    for capture in captures:
        if capture.state == ACTIVE:
            capture.state = INVALIDATED
            capture.on_change(capture)
    raise CudaError(status)


class CaptureRules:
    def __init__(self, monitor: Monitor, contexts: Contexts) -> None:
        self.open: list[Capture] = []
        self._monitor = monitor
        self._contexts = contexts

    def on(self, device: Device) -> list[Capture]:
        return [capture for capture in self.open if capture.context.device is device]

    def exchange_mode(self, mode: int) -> int:
        require(mode in (GLOBAL, THREAD_LOCAL, RELAXED))
        thread = self._contexts.thread()
        previous, thread.capture_mode = thread.capture_mode, mode
        return previous

    def unsafe_call(self) -> None:
        """Refuse a call like cudaMalloc unless the thread's mode and the captures' allow it."""
        if not self.open:
            return
        thread = self._contexts.thread()
        if thread.capture_mode == RELAXED:
            return
        offended = [
            capture
            for capture in self.open
            if (capture.thread is thread and capture.mode != RELAXED)
            or capture.mode == thread.capture_mode == GLOBAL
        ]
        if offended:
            break_captures(offended, Status.STREAM_CAPTURE_UNSUPPORTED)

    def doubtful_call(self) -> None:
        """In strict mode, treat as unsafe a call that hardware allows but NVIDIA does not list."""
        if self.open and self._monitor.strict:
            self.unsafe_call()
