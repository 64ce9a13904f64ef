"""The memory of one graph, or of all the graphs that were captured into the same pool."""

import threading
from functools import partial
from typing import Any, NamedTuple

from .. import _core
from .._cuda.events import Event
from .._cuda.streams import Place
from .._device.captures import Capture
from .._device.ordering import Launch
from .device_pool import DevicePool


class LaunchOrder:
    """Serialises the launches of graphs that share temporaries, which must not run at once."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ahead: list[Event | Launch] = []  # the work that the next launch must follow


class SharedTemporaries(LaunchOrder):
    """The temporaries of graphs that did not fit apart, in one pool on one device."""

    def __init__(self, pool: DevicePool) -> None:
        super().__init__()
        self.pool = pool
        self.arenas: dict[int, _core.Arena] = {}  # by the key of the stream that they were made on
        self.written: dict[GraphMemory, list[range]] = {}  # the addresses that each graph writes
        self.borrowers: set[Place] = set()  # streams that have put ordinary arrays in this memory
        # Launches already follow the work that was queued on arrays in this memory by this epoch.
        self.ordered_at = 0
        self.is_launching = False
        self.any_untracked = False
        self.host_buffers: list[tuple[int, Any]] = []  # the size and owner of each pinned buffer


class Temporaries(NamedTuple):
    """What a graph had freed by the end of its capture, on one stream."""

    pool: DevicePool
    stream: int
    blocks: list[tuple[int, int, int]]  # as `Arena.free_blocks` gives them


class GraphMemory:
    """The arenas of a graph, or of graphs that share. All but a launch needs the device's lock.

    While a capture is open, each of its streams reuses its own temporaries. When it closes they
    become spare, which any later capture here may use. When the last graph is gone, the spare
    memory becomes ordinary cache again.
    """

    def __init__(self, *, is_shared: bool = False) -> None:
        self.orders: list[LaunchOrder] = [LaunchOrder()] if is_shared else []
        # What other graphs may borrow. It is empty if the memory is shared, or once it is lent.
        self.temporaries: list[Temporaries] = []
        # Launches wait for this event, which follows the work on the cache that the capture took.
        self.not_before: Event | None = None
        self.last_launch: Event | Launch | None = None
        self._is_shared = is_shared
        self._members: set[Capture] = set()
        self._open: dict[tuple[DevicePool, Place], _core.Arena] = {}
        self._spare: dict[DevicePool, _core.Arena] = {}
        # Where the spare memory goes in the end, if not to the pool's unowned cache
        self._heirs: dict[DevicePool, _core.Arena] = {}
        self._streams: set[int] = set()
        self.any_untracked = False

    def admit(self, capture: Capture) -> "GraphMemory":
        capture.on_gone.append(partial(self._leave, capture))
        self._members.add(capture)
        return memories.setdefault(capture, self)

    def spare(self, pool: DevicePool) -> _core.Arena:
        if pool not in self._spare:
            self._spare[pool] = _core.Arena(pool.core, _core.ARENA_GRAPH)
        return self._spare[pool]

    def arena(self, pool: DevicePool, place: Place, capture: Capture) -> _core.Arena:
        if (pool, place) not in self._open:
            arena, spare = _core.Arena(pool.core, _core.ARENA_GRAPH, place), self.spare(pool)

            def close() -> None:
                if not self._is_shared and (blocks := arena.free_blocks()):
                    self.temporaries.append(Temporaries(pool, place.stream, blocks))
                    lenders[capture] = self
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
        """Send the spare memory back to the capture's stream in the end, in two cases.

        On an untracked stream, eager work may still be reading an output. And no fence precedes an
        external capture, so the stream's next capture could use no other cache.
        """
        self._streams.add(place.stream)
        self.any_untracked |= not _core.is_tracked(place.stream)
        if len(self._streams) > 1:
            self._heirs.clear()
        elif self.any_untracked or capture.external:
            self._heirs[pool] = pool.routes.arena(pool.core, place, True)

    def _leave(self, capture: Capture) -> None:
        self._members.discard(capture)
        memories.pop(capture, None)
        lenders.pop(capture, None)
        if self._members:
            return
        for pool, spare in self._spare.items():
            spare.retire_into(self._heirs.get(pool) or pool.core.unowned(self.any_untracked))
        self._spare.clear()
        self._heirs.clear()
        self._streams.clear()
        self.temporaries.clear()
        self.last_launch = self.not_before = None
        self.any_untracked = False


memories: dict[Capture, GraphMemory] = {}
lenders: dict[Capture, GraphMemory] = {}  # the graphs that have had temporaries to lend


def memory_of(capture: Capture) -> GraphMemory:
    return memories.get(capture) or GraphMemory().admit(capture)
