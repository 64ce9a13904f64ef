"""The two ends of a capture that a client reports."""

from collections.abc import Callable
from typing import TypeVar

from .. import _core
from .._cuda import driver
from .._cuda.events import Event
from .._cuda.streams import Place, abort_capture, capture_on
from .._device import captures, deferred, waiting
from .._device.captures import Capture
from .._device.device import Device
from .._policy.release import crowds_out_a_capture, suits_a_capture
from .._pools import contexts, registry
from .._pools.budget import Budget
from .._pools.device_pool import DevicePool
from .._pools.graph_memory import lenders, memory_of
from .._pools.pool import DEFAULT_POOL
from .._slow_path.reclaim import HowHard, can_release_unasked, reclaim
from .._slow_path.trim import trim
from .._stores.extents import EVERYTHING

_Result = TypeVar("_Result")
_LITTLE_CACHE = 2 * _core.HEAP_PAGE


def begin(
    device: Device, stream: int, begin_capture: Callable[[], object], follows: int | None = None
) -> Capture | None:
    """Prepare the cache, call `begin_capture`, and register the capture.

    A client that will intercept the launches passes `follows`, the stream whose work they follow.
    """
    index, home = device.index, stream if follows is None else follows
    deferred.process_frees()
    if device.recovering:
        waiting.give_way(device)
    if _core.open_captures() and _cannot_afford_overlap(device):
        waiting.outlast_captures(device, waiting.DURING_CAPTURE)
    is_busy = not _has_much_cache(device) or _make_cache_adoptable(device, home)
    with device.no_new_captures, device.lock:
        if home != stream:
            with driver.relaxed(index):
                # Waiting for a capturing stream would join its capture.
                if capture_on(home) if home else device.capture_is_open():
                    home = stream
                else:
                    Event(index, home).precede(stream)
        try:
            device.announced[begin_capture] = _core.ban_fences(index)
            begin_capture()
            try:
                capture = captures.at(Place(index, stream, capture_on(stream)), begun_here=True)
            except BaseException:  # No capture may go on unprotected.
                abort_capture(stream)
                raise
        finally:
            device.announced.pop(begin_capture, None)
    if capture and follows is not None:
        capture.launches_are_seen, capture.home = True, home
        capture.follows = Place(index, home) if is_busy else None
    return capture


def end(
    device: Device, stream: int, end_capture: Callable[[], _Result], *, returns_graph: bool = True
) -> tuple[_Result, Capture | None]:
    """Scan the capture, call `end_capture`, and return its result with the capture.

    With `returns_graph=False`, the client may have a graph to launch even if `end_capture` raises.
    """
    deferred.process_frees()  # A client without the GIL leaves its frees queued.
    graph, was_capturing = None, capture_on(stream)
    current = captures.at(Place(device.index, stream, was_capturing))
    here = (device.index, stream)
    ending = [current] if current else [c for c in captures.open_now() if c.place[:2] == here]
    while current and current.before_end:
        current.before_end.pop()()
    scanned = bool(current and current.scan(stream))
    try:
        return (graph := end_capture()), current
    finally:
        if graph is not None or not capture_on(stream):
            for capture in ending:
                # If instantiating fails, CuPy leaks the graph, whose user object then never ends.
                lost = graph is None and (returns_graph or was_capturing == _core.CAPTURE_BROKEN)
                failed = lost and bool(was_capturing) and not capture.external
                capture.close(failed=failed, scanned=scanned)
                if capture.allocated_in and capture.follows and not failed:
                    with driver.relaxed(device.index):
                        memory = memory_of(capture)
                        if memory.not_before:  # An earlier graph in the same pool has set it.
                            memory.not_before.precede(stream)
                        memory.not_before = Event(device.index, stream)
            with device.lock:
                captures.reap(device.index, device.discarded)
            if device.discarded or device.dropped:  # These wait for no capture to be open.
                with device.locked():
                    device.process_events()
            trim(device)


def _has_much_cache(device: Device) -> bool:
    """Whether there is enough cache to be worth a fence. Graphs' memory counts, since it may be
    cache after the fence."""
    unused = 0
    for allocator in registry.allocators():
        if budget := allocator.budgets.get(device.index):
            unused += budget.core.reserved - budget.core.allocated
    return unused > _LITTLE_CACHE or bool(lenders or device.discarded or device.dropped)


def _cannot_afford_overlap(device: Device) -> bool:
    """Whether room is too short to begin a capture while another is open. While captures overlap,
    no fence runs and no graph is destroyed, so each capture needs new memory."""
    budgets = registry.overall_budgets(device.index)
    if not (budgets and all(each.options.max_wait for each in registry.allocators())):
        return False
    stuck = sum(b.core.reserved - b.core.allocated for b in budgets)
    with driver.relaxed(device.index):
        return crowds_out_a_capture(stuck, min(driver.free_bytes(), *(b.room for b in budgets)))


def _make_cache_adoptable(device: Device, key: int) -> bool:
    """Fence now, since a capture cannot, so that it can reuse the memory of its warm-up.

    `key` is the stream whose work the capture follows. Return whether that work may be unfinished.
    """
    with device.locked():
        device.process_events()
        budgets = registry.overall_budgets(device.index)
        if capture_on(key) or not device.fence(key) or not (unfit := _unfit_cache(device, budgets)):
            return bool(device.found)
        patience, epoch = min(pool.options.max_wait for pool in unfit), device.fenced_at
        only_own = patience and waiting.may_wait_for_own(device)
    if only_own:
        waiting.wait_for_own(device, key, patience)
    elif not all(pool.store.release_waits for pool in unfit):  # The capture could not adopt pages.
        waiting.poll(lambda: not waiting.is_busy(device.index, epoch), patience)
    with device.locked():
        device.process_events()
        for pool in _unfit_cache(device, budgets) if device.fence(key) else []:
            if can_release_unasked(pool):
                reclaim(pool, EVERYTHING, HowHard.UNASKED)
                pool.start_over()
        return bool(device.found)


def _unfit_cache(device: Device, budgets: list[Budget]) -> list[DevicePool]:
    """List the pools whose cache should go back before the capture, because room is short and
    releasing during a capture is a last resort."""
    if not (idle := sum([budget.core.idle for budget in budgets])):
        return []
    room = min(driver.free_bytes(), *[budget.room for budget in budgets])
    return [
        pool
        for pool in registry.pools_on(device.index)
        if pool.core.idle
        and crowds_out_a_capture(idle, min(room, pool.room()))
        and _may_release_cache(pool, min(room, pool.room()))
    ]


def _may_release_cache(pool: DevicePool, room: int) -> bool:
    """Whether the pool's cache may go back before a capture. The capture's own pool keeps what the
    capture can use: pages, or the segments of a warm-up."""
    entered = contexts.of_caller()
    in_use_elsewhere = contexts.is_open(pool.routes) and pool.routes not in entered
    serves_capture = pool.routes is entered[0] if entered else pool.name == DEFAULT_POOL
    figures = pool.core.idle, pool.core.reserved, pool.core.floor, room
    suits = not pool.store.release_waits or suits_a_capture(*figures)
    return pool.releases_unasked and not in_use_elsewhere and not (serves_capture and suits)
