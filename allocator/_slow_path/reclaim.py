"""Giving memory back to the driver. All of it goes through `reclaim`."""

import time
from collections.abc import Callable, Iterable
from enum import IntEnum

from .. import _core
from .._device import captures, deferred, waiting
from .._device.device import Device, devices
from .._device.filters import ALL_CACHED, PASSED, BlockFilter
from .._history import nvtx
from .._policy.release import pause_after
from .._pools.device_pool import DevicePool, PinnedPool
from .._stores.extents import EVERYTHING, Extent

Pool = DevicePool | PinnedPool


class HowHard(IntEnum):
    UNASKED = 0  # Release only if the last fence shows that nothing would wait.
    TRIMMING = 1  # As UNASKED, but a recent export to another library is no obstacle.
    ASKED = 2  # The driver may wait for the device.


def can_release_unasked(pool: Pool, how_hard: HowHard = HowHard.UNASKED) -> bool:
    """Whether a release would neither wait nor break a capture. The caller must have fenced since
    it took the lock."""
    if not pool.store.release_waits:
        return not any(device.found & _core.FOUND_CAPTURE for device in pool.devices)
    now, heeds_exports = time.monotonic(), how_hard == HowHard.UNASKED
    return not any(
        device.found or now < max(device.stalled_until, device.exported_until * heeds_exports)
        for device in pool.devices
    )


def reclaim(
    pool: Pool,
    goal: int,
    how_hard: HowHard,
    among: BlockFilter = PASSED,
    choose: Callable[[list[Extent]], Iterable[Extent]] = list,
) -> int:
    """Release idle extents that `choose` picks until they add up to `goal`, and return their bytes.

    It needs the pool's lock. With `HowHard.ASKED`, the caller answers for any open capture.
    """
    is_timed = how_hard < HowHard.ASKED and pool.store.release_waits
    released = 0
    if goal <= 0 or (how_hard < HowHard.ASKED and not can_release_unasked(pool, how_hard)):
        return 0
    pool.store.tidy()  # A page goes back only once it has no address left.
    chosen = list(choose(pool.store.idle(among, min(4 * goal, EVERYTHING))))
    # A fence asks only streams in use, and a capture may have begun on a handle that was kept.
    unasked = pool.devices if chosen and how_hard < HowHard.ASKED else []
    if any(_core.any_stream_captures(device.index) for device in unasked):
        return 0
    for extent in chosen:
        if released >= goal or pool.frozen:
            break
        began = _core.stall_clock() if is_timed else 0
        released += pool.store.release(extent, among) * extent.size
        took = _core.stall_clock() - began if is_timed else 0
        if pause := pause_after(took, extent.size, isinstance(pool, PinnedPool)):
            pool.core.count(_core.COUNT_WAITS)
            pool.core.count(_core.COUNT_WAIT_NANOSECONDS, int(took * 1e9))
            for device in pool.devices:
                device.stalled_until = time.monotonic() + pause
            break
    nvtx.mark("release", released, None if isinstance(pool, PinnedPool) else pool.device.index)
    return released


def reap_everywhere() -> None:
    """Process frees, and reap graphs on every device, since a graph that spans devices is known
    only to the one where its capture began."""
    deferred.process_frees()
    for device in list(devices.values()):
        device.reap_graphs()


def finish_work_on(device: Device, pools: list[DevicePool], for_peers: float) -> None:
    """Wait until all that these pools have cached or pending is out of use."""
    with device.locked():
        for pool in [] if captures.any_graph_lives() else pools:
            if pool.core.lost_blocks:
                pool.core.salvage(pool.core.unowned(True))
        so_far = ALL_CACHED._replace(freed_by=_core.tick())

    def is_blocked() -> bool:
        passed = so_far._replace(reach=_core.REACH_PASSED)
        with device.locked():
            return any(
                _core.bytes_within(pool.core, so_far) > _core.bytes_within(pool.core, passed)
                or not (pool.store.tidy(True) or device.reentered)
                for pool in pools
                if not pool.frozen
            )

    waiting.finish_work(device, [pool.core for pool in pools], is_blocked, for_peers)
