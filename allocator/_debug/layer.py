"""Serving requests with red zones, and checking them all."""

import atexit
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .. import _core
from .._cuda.libraries import bindings
from .._cuda.streams import NO_STREAM, Place, handle_of
from .._device import deferred, waiting
from .._device.device import Device, get_device, is_dormant
from .._errors import CacheLimitError, CorruptionError, FragmentationError
from .._pools.pool import Allocator, PoolState
from .._slow_path import miss
from .._slow_path.explanation import Exhausted
from .._slow_path.request import GrowthHook
from . import damage, graphs
from .damage import Array
from .guards import Guard
from .lines import calling_line
from .quarantine import Quarantine

_live: dict[Guard, None] = {}
_quarantines: dict[int, Quarantine] = {}
# A pool is in this set from just before a pause until its red zones have been filled again.
_paused: set[PoolState] = set()


def cover(allocator: Allocator) -> None:
    """Have all of a new allocator's requests pass through this layer."""
    allocator.guarded_serve = serve
    deferred.quarantine = sys.modules[__name__]
    # CuPy's client tells a guard which line frees its array only while hooks are expected.
    _core.expect_hooks()


def serve(
    allocator: Allocator, pool: PoolState, size: int, place: Place, hook: GrowthHook
) -> _core.Block | None:
    if not 0 < size <= _core.HEAP_SIZE_MAX:
        return miss.serve(allocator, pool, size, place, hook)
    device, line = get_device(place.device), calling_line()
    quarantine = _quarantines.get(device.index) or _quarantines.setdefault(
        device.index, Quarantine(device)
    )
    deferred.process_frees()
    if not device.lock.depth:
        _update(quarantine, 0 if place.capture else pool.options.max_wait)
    if not (place.capture or device.lock.depth):
        damage.raise_if_any()
    try:
        block = miss.serve(allocator, pool, size + 2 * _core.RED_ZONE, place, hook)
    except (Exhausted, CacheLimitError, FragmentationError) as error:
        vars(error)["requested_bytes"] = size
        raise
    assert block
    array = Array(block.address + _core.RED_ZONE, size, device.index, pool.name, line)
    guard = Guard(array, allocator, pool, place.stream, _on_free)
    is_graphs = _core.set_guard(block, guard)
    with device.locked():
        if place.capture:
            graphs.guard(array, place)
        elif not is_graphs:  # Launches overwrite an array that lies in a graph's memory.
            _live[guard] = None
            if pool not in _paused:
                _fill(guard, place, quarantine.cache_is_unused() and not allocator.raw)
                guard.describe()
    return block


def _update(quarantine: Quarantine, patience: float) -> None:
    """Update the quarantine, and wait up to `patience` seconds if it is far over budget. A host
    that runs far ahead would otherwise fill the device with arrays that await their poison."""
    with quarantine.device.locked():
        quarantine.update()
        oldest = quarantine.oldest_if_far_over_budget()

    def is_poisoned() -> bool:
        with quarantine.device.locked():
            return not (oldest and oldest.is_filling())

    if oldest and patience and waiting.poll(is_poisoned, patience):
        with quarantine.device.locked():
            quarantine.update()


def _fill(guard: Guard, place: Place, is_unused: bool) -> None:
    """Fill a new array and its red zones at once, since the program may first use it on another
    stream. If earlier work may still be using the block, queue a fill of the zones only."""
    if is_unused or place.stream == NO_STREAM or _is_idle(place):
        guard.fill_now(body=True)
    elif place.stream or not get_device(place.device).capture_is_open():
        guard.fill_zones_on(place.stream)


def _is_idle(place: Place) -> bool:
    if not place.stream and get_device(place.device).capture_is_open():
        return False  # Asking the legacy stream could break the capture.
    return not bindings.cuStreamQuery(handle_of(place.stream))[0]


def _on_free(guard: Guard) -> None:
    quarantine = _quarantines[guard.array.device]
    _live.pop(guard, None)
    # A failed device reports its error again at the program's next call.
    with suppress(RuntimeError):
        if guard.has_zones:
            quarantine.arrivals.append(guard)
            quarantine.device.if_free(quarantine.update)
            return
        try:
            graphs.copy_zones(guard.array)
        finally:
            quarantine.release(guard)


def give_way(
    device: Device, attempt: Callable[[], _core.Block | None] | None = None
) -> _core.Block | None:
    """Check and release the device's quarantine. With `attempt`, also wait for queued poison and
    release more, until `attempt` returns a block. It is called under the device's lock."""
    quarantine, block = _quarantines.get(device.index), None
    if not quarantine or is_dormant() or device.lock.depth:
        return None
    deferred.process_frees()
    with device.locked():
        left = quarantine.empty()

    def any_has_finished() -> bool:
        with device.locked():
            return not all(guard.is_filling() for guard in left)

    while left and attempt:
        with device.locked():
            if block := attempt():
                break
        waiting.poll(any_has_finished, None)
        with device.locked():
            quarantine.empty()
            left = [guard for guard in left if guard in quarantine.guards]
    return block


def _release_all(device: Device) -> None:
    give_way(device, lambda: None)


def empty(device: Device) -> None:
    """Wait for late writes, and release the quarantine. During a capture this does nothing, since
    no memory could go back to the driver anyway."""
    quarantine = _quarantines.get(device.index)
    deferred.process_frees()
    if quarantine and (quarantine.guards or quarantine.arrivals) and _synchronize(quarantine):
        _release_all(device)


def _synchronize(quarantine: Quarantine) -> bool:
    epoch = _core.tick()
    if is_synced := waiting.synchronize(quarantine.device):
        quarantine.synced_at = epoch
    return is_synced


def check(pool: PoolState | None = None) -> None:
    """Check one pool's arrays, or all. First wait for each device that has no open capture."""
    if is_dormant():
        return
    deferred.process_frees()
    quarantines = [each for each in list(_quarantines.values()) if not each.device.lock.depth]
    for quarantine in quarantines:  # Wait for all devices first, since one may write to another.
        _synchronize(quarantine)
    for quarantine in quarantines:
        device = quarantine.device
        with device.locked():
            quarantine.update(every=True)
            graphs.check(device.index)
            for guard in *list(_live), *list(quarantine.guards):
                if guard.is_abandoned:
                    _live.pop(guard, None)
                elif guard.array.device == device.index and pool in (None, guard.pool):
                    guard.check()


def verify() -> None:
    check()
    damage.raise_if_any()


@contextmanager
def pausing(pool: PoolState, wanted: bool) -> Iterator[None]:
    """Wrap a pause if `wanted`, and otherwise a resume. A pause may lose the red zones, so they are
    checked before it and filled again afterwards."""
    try:
        if wanted and not pool.is_halted:
            _paused.add(pool)
            check(pool)
            _suspend(pool)
        yield
    finally:
        if pool in _paused and not pool.is_halted:
            _paused.discard(pool)
            _restore(pool)


def _suspend(pool: PoolState) -> None:
    for quarantine in list(_quarantines.values()):
        with quarantine.device.locked():
            for guard in list(_live):
                if guard.pool is pool and guard.array.device == quarantine.device.index:
                    guard.has_zones = False
                    guard.hide()
        _release_all(quarantine.device)


def _restore(pool: PoolState) -> None:
    for guard in list(_live):
        if guard.pool is pool and not (guard.has_zones or guard.is_abandoned):
            with get_device(guard.array.device).locked():
                if guard in _live and not pool.is_halted:
                    guard.fill_now(body=False)
                    guard.describe()


@atexit.register
def _verify_at_exit() -> None:
    if is_dormant():
        return
    try:
        verify()
    except CorruptionError as error:
        sys.stderr.write("".join(traceback.format_exception_only(error)))
        _core.fail_at_exit()
