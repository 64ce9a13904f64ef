"""The memory of one graph, or of all the graphs that were captured into the same pool."""

import threading
from functools import partial
from typing import Any

from .. import _core
from .._backing import driver
from .._backing.events import Event
from .._backing.libraries import runtime
from .captures import Capture
from .heap import Heap
from .reach import NO_STREAM
from .streams import Lane


class GraphMemory:
    """Needs the gate, except to launch.

    While a capture is open, each of its streams reuses its own temporaries. When it closes they
    become spare, which any later capture here may use. When the last graph is gone, the spare
    memory becomes ordinary cache again.
    """

    def __init__(self) -> None:
        self._members: set[Capture] = set()
        self._spare: dict[Heap, _core.Arena] = {}
        self._lanes: set[Lane] = set()  # all that matters is whether there is more than one
        self._any_foreign = self._any_unfenced = False
        self._launching = threading.RLock()
        self._last_launch: Event | None = None

    def admit(self, capture: Capture) -> None:
        capture.on_gone.append(partial(self._leave, capture))
        self._members.add(capture)
        capture.memory = self

    def spare(self, heap: Heap) -> _core.Arena:
        if heap not in self._spare:
            self._spare[heap] = _core.Arena(heap.account, _core.ARENA_GRAPH, NO_STREAM)
        return self._spare[heap]

    def arena(self, heap: Heap, lane: Lane, capture: Capture) -> _core.Arena:
        place = heap.device.index, lane.key, capture.key
        routes = heap.pool.routes
        if place not in routes:
            arena = _core.Arena(heap.account, _core.ARENA_GRAPH, lane.key, capture.key)
            spare = self.spare(heap)

            def close() -> None:
                arena.retire_into(spare)
                routes.pop(place, None)

            if len(self._lanes) < 2:
                self._lanes.add(lane)
            self._any_foreign |= lane.foreign
            self._any_unfenced |= not capture.begun_here
            capture.on_close.append(close)
            routes[place] = arena
        return routes[place]

    def launch_in_turn(self, graph: Any, stream: Any, device: int) -> None:
        """Graphs that share temporaries must not run at the same time."""
        with self._launching:
            if self._last_launch:
                runtime.streamWaitEvent(stream.ptr, self._last_launch.handle)
            graph.launch(stream)
            with driver.On(device):
                self._last_launch = Event(device, stream.ptr)

    def _leave(self, capture: Capture) -> None:
        self._members.discard(capture)
        if self._members:
            return
        for heap, spare in self._spare.items():
            spare.retire_into(self._heir(heap))
        self._spare.clear()
        self._lanes.clear()
        self._any_foreign = self._any_unfenced = False

    def _heir(self, heap: Heap) -> _core.Arena:
        """Eager work may still be reading an output, so what covered its streams must go on."""
        if len(self._lanes) == 1 and (self._any_foreign or self._any_unfenced):
            return heap.leftovers(*self._lanes)
        return heap.strays if self._any_foreign else heap.orphans
