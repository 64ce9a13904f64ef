"""The memory of one graph, or of all the graphs that were captured into the same pool."""

import threading
from collections.abc import Callable
from functools import partial

from .. import _core
from .._cuda import driver
from .._cuda.events import Event
from .._cuda.streams import Place
from .._device.captures import Capture
from .device_pool import DevicePool


class GraphMemory:
    """Needs the device's lock, except to launch.

    While a capture is open, each of its streams reuses its own temporaries. When it closes they
    become spare, which any later capture here may use. When the last graph is gone, the spare
    memory becomes ordinary cache again.
    """

    def __init__(self) -> None:
        self._members: set[Capture] = set()
        self._open: dict[tuple[DevicePool, Place], _core.Arena] = {}
        self._spare: dict[DevicePool, _core.Arena] = {}
        # Where the spare memory goes in the end, if not to the pool's unowned cache
        self._heirs: dict[DevicePool, _core.Arena] = {}
        self._streams: set[int] = set()
        self._any_untracked = False
        self._launching = threading.RLock()
        self._last_launch: Event | None = None

    def admit(self, capture: Capture) -> "GraphMemory":
        capture.on_gone.append(partial(self._leave, capture))
        self._members.add(capture)
        return _memories.setdefault(capture, self)

    def spare(self, pool: DevicePool) -> _core.Arena:
        if pool not in self._spare:
            self._spare[pool] = _core.Arena(pool.core, _core.ARENA_GRAPH)
        return self._spare[pool]

    def arena(self, pool: DevicePool, place: Place, capture: Capture) -> _core.Arena:
        if (pool, place) not in self._open:
            arena, spare = _core.Arena(pool.core, _core.ARENA_GRAPH, place), self.spare(pool)

            def close() -> None:
                arena.retire_into(spare)
                pool.routes.route_capture(arena, False)
                self._open.pop((pool, place), None)

            self._choose_heir(pool, place, capture)
            capture.allocated_in.add(pool.core.pool_id)
            capture.on_close.append(close)
            self._open.setdefault((pool, place), arena)
        pool.routes.route_capture(self._open[pool, place], True)
        return self._open[pool, place]

    def _choose_heir(self, pool: DevicePool, place: Place, capture: Capture) -> None:
        """Eager work on an untracked stream may still be reading an output, so the memory must go
        on waiting for that stream. No fence comes before an external capture, so the stream's next
        one could use no other cache."""
        self._streams.add(place.stream)
        self._any_untracked |= not _core.is_tracked(place.stream)
        if len(self._streams) > 1:
            self._heirs.clear()
        elif self._any_untracked or capture.external:
            self._heirs[pool] = pool.routes.arena(pool.core, place, True)

    def launch_in_turn(self, launch: Callable[[], object], place: Place) -> None:
        """Graphs that share temporaries must not run at the same time."""
        with self._launching, driver.relaxed(place.device):
            if self._last_launch:
                self._last_launch.precede(place.stream)
            launch()
            self._last_launch = Event(place.device, place.stream)

    def _leave(self, capture: Capture) -> None:
        self._members.discard(capture)
        _memories.pop(capture, None)
        if self._members:
            return
        for pool, spare in self._spare.items():
            spare.retire_into(self._heirs.get(pool) or pool.core.unowned(self._any_untracked))
        self._spare.clear()
        self._heirs.clear()
        self._streams.clear()
        self._any_untracked = False


_memories: dict[Capture, GraphMemory] = {}


def memory_of(capture: Capture) -> GraphMemory:
    return _memories.get(capture) or GraphMemory().admit(capture)
