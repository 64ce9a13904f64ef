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
from .._slow_path.temporaries import displaced_by, was_vacated
from . import pausing

# Allocates that many bytes of pinned memory, and returns an object with a `ptr`.
PinnedAllocator = Callable[[int], Any]
_Copy = tuple[int, int, int]  # the destination, the source and the size


def needs_order(capture: Capture) -> GraphMemory | None:
    """Return the graph's memory if its launch must go through `launch`, or else None. Raise if the
    graph uses a paused pool."""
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
        followers: set[Place] = set()
        copies_back: list[_Copy] = []

        def step() -> None:
            for order in orders:
                if isinstance(order, SharedTemporaries) and pin:
                    parts = displaced_by(order, memory)
                    _follow_readers(order, place, bool(parts))
                    if parts:
                        followers.update(_streams(place.device, since=None))
                        copies_back.extend(_set_aside(order, parts, place, pin, afterwards))
            run()

        def settle() -> None:
            for each in copies_back:
                driver.call(bindings.cuMemcpyAsync, *each, handle_of(place.stream))
            done = Event(place.device, place.stream)
            memory.last_launch = at if stays_valid(place) else done
            for order in orders:
                order.ahead = [done]
            for follower in filter(can_use, followers - {place}):
                done.precede(follower.stream)

        _core.run_and_settle(step, settle)


def stop_ordering(capture: Capture) -> None:
    """Prepare for unseen launches, since the program has taken the graph's handle. Raise if the
    graph shares its temporaries."""
    memory = memories.get(capture)
    if memory and any(isinstance(each, SharedTemporaries) for each in memory.orders):
        raise RuntimeError(
            "this graph shares its temporaries with others, so only launch() is safe; to keep it "
            "apart, capture it in a named pool of its own"
        )
    capture.launches_are_seen = False
    if memory and (ready := memory.not_before):
        with driver.relaxed(capture.device):
            waiting.poll(ready.done, None)


def _streams(device: int, since: int | None) -> set[Place]:
    """Return the current stream, and those that may be busy with work from after `since`. With
    None, return all known streams."""
    rows = _core.list_streams(since or 0)
    keys = [key for index, key, is_busy in rows if index == device and (is_busy or since is None)]
    return {Place(device, key) for key in (*keys, current_streams().get(device, 0))}


def _follow_readers(shared: SharedTemporaries, place: Place, displaces: bool) -> None:
    """Make the launch follow work on arrays in the shared memory. That work may be on any stream
    that was used since the array was written."""
    readers, now = set[Place](), _core.tick()
    shared.ordered_at = shared.ordered_at or now
    if displaces or was_vacated(shared):
        launches = [each.last_launch for each in list(shared.written)]
        readers = {each.place for each in launches if isinstance(each, Launch)}
        readers |= _streams(place.device, shared.ordered_at)
    for each in shared.borrowers | set(filter(can_use, readers)):
        follow(Launch(each, None), place)
    shared.borrowers = set(filter(stays_valid, shared.borrowers))
    if readers:
        shared.ordered_at = now


def _set_aside(
    shared: SharedTemporaries,
    parts: list[range],
    place: Place,
    pin: PinnedAllocator,
    afterwards: ExitStack,
) -> list[_Copy]:
    """Copy the arrays that the launch overwrites, and return the copies that put them back."""
    try:
        shared.is_launching = True
        address = _room_for(shared, sum(map(len, parts)), place, pin, afterwards)
    finally:
        shared.is_launching = False
    back = []
    for part in parts:
        driver.call(bindings.cuMemcpyAsync, address, part.start, len(part), handle_of(place.stream))
        back.append((part.start, address, len(part)))
        address += len(part)
    return back


def _room_for(
    shared: SharedTemporaries, size: int, place: Place, pin: PinnedAllocator, afterwards: ExitStack
) -> int:
    pool = shared.pool
    room = min(driver.free_bytes(), pool.room()) + pool.core.idle
    with suppress(Exhausted):
        fits = (
            room >= size + _core.HEAP_PAGE and not pool.closed and place.device == pool.device.index
        )
        if fits and (block := pool.routes.serve(size, place)):
            afterwards.callback(_core.free_block, block.lend(), place)
            return block.address
    # Earlier buffers are kept too, since copies may still be queued on them.
    if not shared.host_buffers or shared.host_buffers[-1][0] < size:
        shared.host_buffers.append((2 * size, pin(2 * size)))
    return int(shared.host_buffers[-1][1].ptr)
