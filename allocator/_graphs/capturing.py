"""The two ends of a capture that a client reports."""

from collections.abc import Callable
from typing import TypeVar

from .. import _core
from .._cuda import driver
from .._cuda.streams import Place, abort_capture, capture_on
from .._device import captures, deferred, waiting
from .._device.device import Device
from .._policy.release import crowds_out_a_capture
from .._pools import contexts, registry
from .._pools.budget import Budget
from .._pools.device_pool import DevicePool
from .._pools.pool import DEFAULT_POOL
from .._slow_path.reclaim import HowHard, can_release_unasked, reclaim
from .._slow_path.trim import trim
from .._stores.extents import EVERYTHING

_Result = TypeVar("_Result")


def begin(device: Device, stream: int, begin_capture: Callable[[], _Result]) -> _Result:
    deferred.process_frees()
    waiting.give_way(device)
    if _core.open_captures() and _cannot_afford_overlap(device):
        waiting.outlast_captures(device, waiting.DURING_CAPTURE)
    make_cache_adoptable(device, stream)
    with device.no_new_captures, device.lock:
        try:
            device.announced[begin_capture] = _core.ban_fences(device.index)
            result = begin_capture()
            try:
                captures.at(Place(device.index, stream, capture_on(stream)), begun_here=True)
            except BaseException:  # No capture may go on unprotected.
                abort_capture(stream)
                raise
        finally:
            device.announced.pop(begin_capture, None)
        return result


def end(
    device: Device, stream: int, end_capture: Callable[[], _Result], *, returns_graph: bool = True
) -> _Result:
    """Unless it `returns_graph`, the client may have a graph to launch even if it raises."""
    deferred.process_frees()  # A client without the GIL leaves them queued.
    graph, was_capturing = None, capture_on(stream)
    current = captures.at(Place(device.index, stream, was_capturing))
    here = (device.index, stream)
    ending = [current] if current else [c for c in captures.open_now() if c.place[:2] == here]
    scanned = bool(current and current.scan(stream))
    try:
        return (graph := end_capture())
    finally:
        if graph is not None or not capture_on(stream):
            for capture in ending:
                # If instantiating fails, CuPy leaks the graph, whose user object then never ends.
                lost = returns_graph or was_capturing == _core.CAPTURE_BROKEN
                failed = graph is None and lost and bool(was_capturing) and not capture.external
                capture.close(failed=failed, scanned=scanned)
            with device.lock:
                device.reap()
            if device.discarded or device.dropped:  # They were waiting for this moment.
                with device.locked():
                    device.process_events()
            trim(device)


def _cannot_afford_overlap(device: Device) -> bool:
    """While captures overlap no fence begins and no graph is destroyed, so each one grows."""
    budgets = registry.overall_budgets(device.index)
    if not (budgets and all(each.options.max_wait for each in registry.allocators())):
        return False
    stuck = sum(b.core.reserved - b.core.allocated for b in budgets)
    with driver.relaxed(device.index):
        return crowds_out_a_capture(stuck, min(driver.free_bytes(), *(b.room for b in budgets)))


def make_cache_adoptable(device: Device, key: int) -> None:
    """A capture cannot fence, so do it now: warm-up and capture must not need twice the memory.

    `key` is the stream whose work the capture follows.
    """
    with device.locked():
        device.process_events()
        budgets = registry.overall_budgets(device.index)
        # What streams and other graphs hold may be cache by the time the fence has passed.
        if all(budget.core.reserved == budget.core.allocated for budget in budgets):
            return
        if capture_on(key) or not device.fence(key) or not (unfit := _unfit_cache(device, budgets)):
            return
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


def _unfit_cache(device: Device, budgets: list[Budget]) -> list[DevicePool]:
    """Where room is short, since the capture will not be able to release what it cannot use."""
    if not (idle := sum([budget.core.idle for budget in budgets])):
        return []
    room = min(driver.free_bytes(), *[budget.room for budget in budgets])
    return [
        pool
        for pool in registry.pools_on(device.index)
        if pool.core.idle
        and crowds_out_a_capture(idle, min(room, pool.room()))
        and _may_release_cache(pool)
    ]


def _may_release_cache(pool: DevicePool) -> bool:
    """The only cache that a capture can always use is its own pool's pages."""
    entered = contexts.of_caller()
    in_use_elsewhere = contexts.is_open(pool.routes) and pool.routes not in entered
    serves_capture = pool.routes is entered[0] if entered else pool.name == DEFAULT_POOL
    return (
        pool.releases_unasked
        and not in_use_elsewhere
        and (pool.store.release_waits or not serves_capture)
    )
