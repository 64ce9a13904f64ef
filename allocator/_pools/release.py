"""Giving memory back to the device: when asked, and when the cache passes its ceiling."""

from collections.abc import Iterable

from .._backing import driver
from . import captures, predecessors
from .device import Device, devices, devices_in_use, is_dormant
from .heap import Heap
from .pool import Allocator, own_scopes
from .reach import ALL_CACHED, ANY_TIME, Reach
from .store import Extent, Plan


def total(extents: Iterable[Extent], plan: Plan | None = None) -> int:
    return sum(extent.size for extent in extents if not (plan and plan.needs(extent)))


def up_to(goal: int, extents: list[Extent], reach: Reach, plan: Plan | None = None) -> list[Extent]:
    """Release extents until they add up to `goal` bytes. Needs the gate, and no open capture."""
    released = []
    for extent in extents:
        if goal <= 0:
            break
        if not (plan and plan.needs(extent)) and extent.release(reach):
            goal -= extent.size
            released.append(extent)
    return released


def reap_everywhere() -> None:
    """A graph that spans devices is known only to the one where its capture began."""
    for device in list(devices.values()):
        device.reap_graphs()


def finish_work_on(device: Device, heaps: list[Heap]) -> None:
    """Wait until all that these heaps have cached or pending is out of use."""
    with device.gate, driver.On(device.index):
        fenceable = device.reach(device.current_lane())._replace(pinned=True).after_fence()
        stranded = [heap for heap in heaps if heap.account.stranded_blocks]
        synchronize = bool(stranded) or device.pending.needs_sync
        synchronize = synchronize or any(
            heap.account.cached > heap.account.bytes_within(fenceable) for heap in heaps
        )
        if stranded and not captures.any_graph_lives():
            for heap in stranded:
                heap.account.salvage(heap.strays)
    device.finish_work(synchronize)
    for other in list(devices.values()):  # where a recorded stream may be
        if other is not device and (other.pending.needs_fence or other.pending.needs_sync):
            other.finish_work(other.pending.needs_sync)


# On request


def empty_cache(allocator: Allocator) -> None:
    if is_dormant():
        return
    in_use = devices_in_use()
    if next(own_scopes(), None):
        pool = allocator.pool_in_context()
        for index in {driver.current_device(), *(device.index for device in in_use)}:
            pool.count(index, "skipped_empty_cache")
        return
    reap_everywhere()
    for device in in_use:
        heaps = [
            heap
            for heap in device.heaps
            if heap.closed or (heap.pool.allocator is allocator and not heap.pool.scopes)
        ]
        if not release_idle(device, heaps, predecessors_of=allocator):
            allocator.default.count(device.index, "skipped_empty_cache")


def release_idle(
    device: Device,
    heaps: list[Heap],
    *,
    stream: int | None = None,
    predecessors_of: Allocator | None = None,
) -> bool:
    """Give back all that is idle, waiting as long as that takes. False if a capture forbade it."""
    if is_dormant():
        return True
    wanted = ALL_CACHED if stream is None else Reach(0, 0, stream, ANY_TIME, pinned=True)
    with device.gate, driver.On(device.index):
        device.tidy()
        if device.capture_is_open():
            return False
        must_wait = any(heap.account.pending or heap.idle(wanted) for heap in heaps) or bool(
            predecessors_of and predecessors.cached_bytes(predecessors_of, device)
        )
    if must_wait:
        finish_work_on(device, heaps)

    with device.gate, driver.On(device.index):
        if device.capture_is_open():
            return False
        quiet = device.reach(device.current_lane())._replace(pinned=True)
        for heap in heaps:
            up_to(ANY_TIME, heap.idle(wanted), quiet)
            if heap.expandable:
                heap.expandable.free_empty_ranges()
            heap.start_over()
        if predecessors_of and must_wait:
            predecessors.empty(predecessors_of, device)
        _dispose_spent(device)
    return True


# Unasked


def _over_ceiling(heap: Heap) -> int:
    own, overall = heap.account, heap.overall.account
    return max(own.cached - own.max_cache, overall.cached - overall.max_cache)


def _is_spent(heap: Heap) -> bool:
    return heap.closed and not heap.account.reserved


def _dispose_spent(device: Device) -> None:
    for heap in device.heaps:
        if _is_spent(heap) and heap.dispose():
            heap.pool.allocator.on_heap_gone(heap.pool.allocator)


def keep_under_ceilings(device: Device) -> None:
    """Enforce `max_cache`, which is 0 for a closed pool. Safe to call from a destructor."""
    heaps = [heap for heap in device.heaps if _over_ceiling(heap) > 0 or _is_spent(heap)]
    if not heaps:
        return

    def release_surplus() -> None:
        with driver.On(device.index):
            if device.capture_is_open():
                return
            eventually = device.reach(device.current_lane()).after_fence()
            if any(heap.idle(eventually) for heap in heaps):
                if not device.is_idle_now():
                    return
                device.begin(release_largest_first)
            device.look_again_on_next_free(False)
            device.begin(lambda: _dispose_spent(device))

    def release_largest_first() -> None:
        quiet = device.reach(device.current_lane())
        for heap in heaps:
            extents = sorted(heap.idle(quiet), key=lambda extent: -extent.size)
            up_to(_over_ceiling(heap), extents, quiet)

    device.look_again_on_next_free(True)
    device.if_free(release_surplus)


def tidy_if_free(device: Device) -> None:
    """For destructors, which leave their work for later if the device is busy."""

    def tidy() -> bool:
        with driver.On(device.index):
            device.tidy()
        return True

    if device.if_free(tidy):
        keep_under_ceilings(device)
