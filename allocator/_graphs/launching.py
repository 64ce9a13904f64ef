"""A launch that a client has intercepted. It is refused, or put in order with others."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from .. import _core
from .._cuda import driver
from .._cuda.events import Event
from .._cuda.libraries import bindings
from .._cuda.streams import Place, current_streams, handle_of
from .._device import waiting
from .._device.captures import Capture
from .._device.ordering import Launch, can_use, follow, stays_valid
from .._pools.graph_memory import GraphMemory, SharedTemporaries, memories
from .._slow_path.explanation import Exhausted
from .._slow_path.temporaries import displaced_by
from . import pausing

# Gives an object whose `ptr` is that much pinned memory.
PinnedAllocator = Callable[[int], Any]


def needs_order(capture: Capture) -> GraphMemory | None:
    """Raise if it cannot be launched. Unless it returns the graph's memory, just launch it."""
    if pausing.halted:
        pausing.require_running(capture)
    memory = memories.get(capture)
    return memory if memory and (memory.orders or memory.temporaries or memory.not_before) else None


def launch(
    memory: GraphMemory, run: Callable[[], object], at: Launch, pin: PinnedAllocator | None = None
) -> None:
    place = at.place
    if not (memory.orders or memory.not_before) and stays_valid(place):
        memory.last_launch = at
        run()
        return
    with ExitStack() as afterwards:
        afterwards.enter_context(driver.relaxed(place.device))
        if ready := memory.not_before:
            ready.precede(place.stream)
            memory.not_before = None if ready.done() else ready
        orders = sorted(memory.orders, key=id)
        for order in orders:
            afterwards.enter_context(order.lock)
            for earlier in list(order.ahead):
                follow(earlier, place)
        readers: set[Place] = set()
        with ExitStack() as restoring:
            for order in orders:
                if isinstance(order, SharedTemporaries) and pin:
                    parts = displaced_by(order, memory)
                    readers |= _readers_of(order, place, bool(parts))
                    _set_aside(order, parts, place, pin, restoring)
            run()
        done = Event(place.device, place.stream)
        memory.last_launch = at if stays_valid(place) else done
        for order in orders:
            order.ahead = [done]
        for reader in readers:
            with driver.relaxed(reader.device):
                done.precede(reader.stream)


def stop_ordering(capture: Capture) -> None:
    """The program has taken the graph's handle, and may launch it unseen."""
    capture.launches_are_seen = False
    if (memory := memories.get(capture)) and (ready := memory.not_before):
        with driver.relaxed(capture.device):
            waiting.poll(ready.done, None)


def _readers_of(shared: SharedTemporaries, place: Place, displaces: bool) -> set[Place]:
    """Follow the streams that may use what it overwrites, and return those that must follow it."""
    places = set(shared.borrowers)
    if displaces:
        launches = [each.last_launch for each in list(shared.written)]
        places |= {each.place for each in launches if isinstance(each, Launch)}
        places |= {Place(place.device, current_streams().get(place.device, 0))}
    for each in places:
        if each in shared.borrowers or can_use(each):
            follow(Launch(each, None), place)
    shared.borrowers = set(filter(stays_valid, shared.borrowers))
    return set(filter(can_use, places - {place})) if displaces else set()


def _set_aside(
    shared: SharedTemporaries,
    parts: list[range],
    place: Place,
    pin: PinnedAllocator,
    restoring: ExitStack,
) -> None:
    """Copy the arrays that the launch overwrites, and arrange to copy them back."""
    if not parts:
        return
    try:
        shared.is_launching, stream = True, handle_of(place.stream)
        address = _room_for(shared, sum(map(len, parts)), place, pin, restoring)
    finally:
        shared.is_launching = False
    for part in parts:
        driver.call(bindings.cuMemcpyAsync, address, part.start, len(part), stream)
        back = bindings.cuMemcpyAsync, part.start, address, len(part), stream
        restoring.callback(driver.call, *back)
        address += len(part)


def _room_for(
    shared: SharedTemporaries, size: int, place: Place, pin: PinnedAllocator, restoring: ExitStack
) -> int:
    pool = shared.pool
    room = min(driver.free_bytes(), pool.room()) + pool.core.idle
    with suppress(Exhausted):
        fits = (
            room >= size + _core.HEAP_PAGE and not pool.closed and place.device == pool.device.index
        )
        if fits and (block := pool.routes.serve(size, place)):
            restoring.callback(_core.free_block, block.lend(), place)
            return block.address
    # Earlier buffers are kept too, since copies may still be queued on them.
    if not shared.host_buffers or shared.host_buffers[-1][0] < size:
        shared.host_buffers.append((2 * size, pin(2 * size)))
    return int(shared.host_buffers[-1][1].ptr)
