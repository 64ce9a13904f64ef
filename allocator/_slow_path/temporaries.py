"""Graphs that do not fit apart share their temporaries, as they would on CuPy's pool.

A capture takes over the memory that earlier graphs had freed by the end of their captures, and may
leave an output there. An array on the graphs' own stream goes there too if it would otherwise fail,
as a warm-up's would on CuPy's pool. A launch restores the arrays that it overwrites.
"""

from collections.abc import Iterable
from functools import partial

from .. import _core
from .._cuda import driver
from .._device.captures import Capture
from .._device.filters import NOTHING
from .._device.ordering import Launch, follow, stays_valid
from .._policy.release import leaves_too_little
from .._pools.device_pool import DevicePool
from .._pools.graph_memory import GraphMemory, SharedTemporaries, lenders, memory_of
from .request import Request

_shared: dict[DevicePool, SharedTemporaries] = {}


def borrow_if_room_is_short(request: Request) -> _core.Block | None:
    """Borrow for a capture before memory runs out, if room is short. Only graphs of the same stream
    lend this early, since only they would share on CuPy's pool."""
    pool, capture = request.pool, request.capture
    if not (lenders and capture):
        return None
    room = min(driver.free_bytes(), pool.room()) + pool.overall.core.idle
    is_short = partial(leaves_too_little, request.rounded, room, capacity=pool.capacity)
    # This cheap upper bound avoids a walk over all graphs.
    if not is_short(pool.core.reserved - pool.core.allocated):
        return None
    peers = {each: memory for each, memory in lenders.copy().items() if each.home == capture.home}
    shared = _shared.get(pool)
    blocks = [row for m in peers.values() for t in m.temporaries for row in t.blocks]
    if shared and any(memory in shared.written for memory in peers.values()):
        blocks += [row for arena in shared.arenas.values() for row in arena.free_blocks()]
    sizes = [size for _, size, _ in blocks]
    if max(sizes, default=0) < request.rounded or not is_short(sum(sizes)):
        return None
    return borrow(request, [each for each in _lenders_for(request) if each in peers])


def borrow(request: Request, offering: list[Capture] | None = None) -> _core.Block | None:
    """Serve a capture's request from other graphs' temporaries. It needs the device's lock."""
    pool, capture = request.pool, request.capture
    if not (capture and capture.launches_are_seen) or request.device.reentered:
        return None
    if not all(isinstance(each, SharedTemporaries) for each in memory_of(capture).orders):
        return None  # Its pool's graphs have their own rule for sharing.
    shared = _shared.get(pool) or SharedTemporaries(pool)
    for lender in _lenders_for(request) if offering is None else offering:
        _join(shared, lender)
    # Try the request's own stream first, so that each forked stream keeps its own temporaries.
    for key in sorted(shared.arenas, key=lambda key: key != request.place.stream):
        blocks = shared.arenas[key].free_blocks()
        if any(size >= request.rounded for _, size, _ in blocks):
            _join(shared, capture)
            capture.on_close.insert(0, partial(_join, shared, capture))
            for address, size, _ in blocks:
                shared.arenas[key].give(address, size, request.arena)
            return request.take() or request.take(large=not request.large)
    return None


def borrow_for_array(request: Request) -> _core.Block | None:
    """Serve a request outside any capture from graphs' temporaries. Its stream then takes turns
    with their launches."""
    pool, place = request.pool, request.place
    if not lenders or place.capture or request.device.lock.depth or not stays_valid(place):
        return None
    shared = _shared.get(pool) or SharedTemporaries(pool)
    with shared.lock, request.device.locked():
        if shared.is_launching or _shared.get(pool, shared) is not shared:
            return None
        offering = _lenders_for(request)
        # A lone graph on a stream that `capture()` made does not lend, since on CuPy's pool the
        # array would have had memory of its own.
        own = [each for each in offering if place.stream in (each.stream, each.home)]
        if len(own) == 1 and own[0].stream != place.stream and not shared.written:
            return None
        for lender in own:
            _join(shared, lender)
        homes = {each.home for each, memory in lenders.copy().items() if memory in shared.written}
        fits = [
            (size, address, key)
            for key, arena in shared.arenas.items()
            for address, size, _ in arena.free_blocks()
            if size >= request.rounded and (key == place.stream or place.stream in homes)
        ]
        if not fits:
            return None
        for earlier in *shared.ahead, *(Launch(each, None) for each in shared.borrowers):
            follow(earlier, place)
        shared.borrowers.add(place)
        shared.ordered_at = shared.ordered_at or _core.tick()
        _, address, key = min(fits)
        arena = _core.Arena(pool.core, _core.ARENA_GRAPH, place)
        try:
            shared.arenas[key].give(address, request.rounded, arena)
            take = partial(arena.take, request.size)
            return take(True, False, 0, NOTHING, False) or take(False, False, 0, NOTHING, False)
        finally:
            arena.retire_into(shared.arenas[key])


def _lenders_for(request: Request) -> list[Capture]:
    return [
        capture
        for capture, memory in list(lenders.items())
        if capture.launches_are_seen
        and any(
            size >= request.rounded
            for each in memory.temporaries
            if each.pool is request.pool
            for _, size, _ in each.blocks
        )
    ]


def _join(shared: SharedTemporaries, capture: Capture) -> None:
    """Move the graph's temporaries to the shared ones. It is idempotent."""
    memory, pool = memory_of(capture), shared.pool
    _shared[pool] = shared
    if memory not in shared.written:
        capture.on_gone.append(partial(_leave, shared, memory))
        shared.written[memory] = []
        memory.orders.append(shared)
        shared.ahead += filter(None, (memory.not_before, memory.last_launch))
    for each in [each for each in memory.temporaries if each.pool is pool]:
        arena = shared.arenas.setdefault(each.stream, _core.Arena(pool.core, _core.ARENA_GRAPH))
        for address, size, freed_at in each.blocks:
            if freed_at > capture.uses.began_at:
                shared.written[memory].append(range(address, address + size))
            memory.spare(pool).give(address, size, arena)
        memory.temporaries.remove(each)


def displaced_by(shared: SharedTemporaries, memory: GraphMemory) -> list[range]:
    """List the addresses that the graph writes and that are not free. They hold an array, or
    another graph's output."""
    blocks = sorted(row for arena in list(shared.arenas.values()) for row in arena.free_blocks())
    free = [range(address, address + size) for address, size, _ in blocks]
    return [part for whole in shared.written.get(memory, ()) for part in _without(whole, free)]


def was_vacated(shared: SharedTemporaries) -> bool:
    """Whether an array in the shared memory was dropped, perhaps with work on it still queued."""
    rows = (row for arena in list(shared.arenas.values()) for row in arena.free_blocks())
    return any(freed_at > shared.ordered_at for _, _, freed_at in rows)


def _start(addresses: range) -> int:
    return addresses.start


def _without(whole: range, ascending: Iterable[range]) -> list[range]:
    parts, start = [], whole.start
    for cut in ascending:
        parts.append(range(start, min(cut.start, whole.stop)))
        start = max(start, cut.stop)
    return list(filter(None, [*parts, range(start, whole.stop)]))


def _leave(shared: SharedTemporaries, memory: GraphMemory) -> None:
    """Remove a graph that is gone, and turn what no other graph writes into cache. The graph's
    outputs may lie in memory that another graph writes."""
    pool = shared.pool
    shared.any_untracked |= memory.any_untracked
    shared.written.pop(memory, None)
    heir = pool.core.unowned(shared.any_untracked)
    if not shared.written:
        for arena in shared.arenas.values():
            arena.retire_into(heir)
        _shared.pop(pool, None)
        return
    shared.ahead += filter(None, [memory.last_launch])  # Its outputs may still be read there.
    memory.spare(pool).retire_into(next(iter(shared.arenas.values())))
    written = sorted((each for ranges in shared.written.values() for each in ranges), key=_start)
    for arena in shared.arenas.values():
        for address, size, _ in arena.free_blocks():
            for part in _without(range(address, address + size), written):
                arena.give(part.start, len(part), heir)
