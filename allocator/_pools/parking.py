"""Blocks that the program has dropped while a stream or a graph may still use them."""

from collections import deque
from dataclasses import dataclass

from .. import _core
from .._backing.events import Event
from .captures import Capture

_MORE_TO_COME = object()


@dataclass(frozen=True)
class StreamUse:
    """One call of `record_stream`."""

    device: int
    key: int
    stream: object  # keeps the handle valid
    capture: Capture | None  # the one that the stream was part of


class Waiting:
    """A parked block, and all that must end before it is free."""

    def __init__(self, parked: _core.Parked) -> None:
        self._parked = parked
        self._graphs: set[int] = set()
        self._reasons: set[object] = {_MORE_TO_COME}

    def wait_for(self, reason: object) -> None:
        self._reasons.add(reason)

    def hold_for(self, capture: Capture) -> None:
        if capture.key in self._graphs or capture.gone:
            return
        self._graphs.add(capture.key)
        self._parked.set_held(True)
        self.wait_for(capture)

        def let_go() -> None:
            self._graphs.discard(capture.key)
            self._parked.set_held(bool(self._graphs))
            self.done_with(capture)

        capture.on_gone.append(let_go)

    def start(self) -> None:
        """All the reasons have been given."""
        self.done_with(_MORE_TO_COME)

    def done_with(self, reason: object) -> None:
        self._reasons.discard(reason)
        if not self._reasons:
            self._parked.release()


class Pending:
    """One device's blocks that wait for streams. Only `poll` and its kin need the gate."""

    def __init__(self) -> None:
        self._arrivals: deque[tuple[int, Event, Waiting]] = deque()
        self._by_stream: dict[int, deque[tuple[Event, Waiting]]] = {}
        # No event could be recorded when these were freed, so they wait for everything.
        self._until_fence: deque[tuple[int, Waiting]] = deque()
        self._until_sync: deque[tuple[int, Waiting]] = deque()

    @property
    def needs_fence(self) -> bool:
        return bool(self._until_fence)

    @property
    def needs_sync(self) -> bool:
        return bool(self._until_sync)

    @property
    def awaits_events(self) -> bool:
        return bool(self._arrivals or self._by_stream)

    def add(self, stream: int, event: Event, waiting: Waiting) -> None:
        waiting.wait_for(event)
        self._arrivals.append((stream, event, waiting))

    def add_without_event(self, waiting: Waiting, foreign: bool) -> None:
        stamp = _core.tick()
        waiting.wait_for(stamp)
        (self._until_sync if foreign else self._until_fence).append((stamp, waiting))

    def poll(self, fenced: int, synced: int) -> None:
        while self._arrivals:
            stream, event, waiting = self._arrivals.popleft()
            self._by_stream.setdefault(stream, deque()).append((event, waiting))
        for stream, queue in list(self._by_stream.items()):
            # A stream finishes its work in order, so the first unfinished event ends the search.
            while queue and queue[0][0].done():
                event, waiting = queue.popleft()
                waiting.done_with(event)
            if not queue:
                del self._by_stream[stream]
        for stamped, passed in (self._until_fence, fenced), (self._until_sync, synced):
            while stamped and stamped[0][0] <= passed:
                stamp, waiting = stamped.popleft()
                waiting.done_with(stamp)
