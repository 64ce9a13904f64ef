"""`pause()` and `resume()`: a pool's memory leaves its devices, and its addresses stay.

Each does all that can fail first, then flips `is_paused`, and however that went `_settle` brings
every device in line with the flag. Copies run without the device's lock, so other pools go on.
"""

import gc
import mmap
from collections.abc import Callable
from functools import partial
from typing import Protocol

from .. import _core
from .._core import instances
from .._cuda import driver, staging
from .._cuda.staging import Piece
from .._cuda.virtual import Mapping
from .._device import captures, waiting
from .._device.device import Device, devices, is_dormant
from .._pools import shared
from .._pools.device_pool import DevicePool
from .._pools.pool import Allocator, PoolState
from .._sizes import format_bytes
from .._slow_path.no_room import meet
from .._slow_path.reclaim import HowHard, finish_work_on, reap_everywhere, reclaim
from .._slow_path.request import BulkRequest
from .._slow_path.trim import tidy
from .._stores.extents import EVERYTHING, Extent, extents_in, total
from .._stores.protocol import Plan

# The names of the pools that refuse requests, by id
halted: dict[int, str] = {}


class Client(Protocol):
    """A library's part in a pause. `is_pools` says whether an address belongs to the pool. Both
    methods must be idempotent."""

    def drop_caches(self, is_pools: Callable[[int], bool]) -> None:
        """Drop what the library has cached in a pool that is about to be paused."""

    def guard_arrays(self, name: str, is_pools: Callable[[int], bool], is_paused: bool) -> None:
        """Make the pool's arrays raise on use if `is_paused`, and otherwise work again."""


clients: list[Client] = []


def require_running(capture: captures.Capture) -> None:
    """Refuse to launch a graph that uses a paused pool."""
    for name in filter(None, map(halted.get, capture.pool_ids)):
        uses = "uses" if capture.uses.is_complete else "could not be read to its end, and may use"
        raise RuntimeError(
            f"the graph {uses} the pool {name!r}, which is paused; resume() it first"
        )


def paused_array_error(name: str) -> RuntimeError:
    return RuntimeError(f"the array is in the pool {name!r}, which is paused; resume() it first")


def pause(allocator: Allocator, state: PoolState, keep: bool) -> None:
    if not state.options.expandable:
        raise RuntimeError(f"the pool {state.name!r} cannot be paused without expandable=True")
    # The resume's recovery may be waiting for the caller.
    if state.is_resuming and state.is_paused:
        return
    _require_safe_caller(state, "paused")
    with state.pause_lock:
        if held := shared.bytes_in([pool.core for pool in allocator.parts_of(state)]):
            raise RuntimeError(
                f"the pool {state.name!r} cannot be paused while {format_bytes(held)} of it is "
                "shared; drop the handles and the arrays that were opened from them"
            )
        step = partial(_save, allocator, state, keep)
        _without_new_captures(sorted(devices), partial(_run_and_settle, allocator, state, step))


def resume(allocator: Allocator, state: PoolState) -> None:
    _require_safe_caller(state, "resumed")
    with state.pause_lock:
        if state.is_halted:
            _run_and_settle(allocator, state, partial(_restore, allocator, state))


def _require_safe_caller(state: PoolState, verb: str) -> None:
    if is_dormant():
        raise RuntimeError(f"the pool {state.name!r} cannot be {verb} in a forked process")
    locks = [state.pause_lock, staging.lock, *(device.lock for device in list(devices.values()))]
    if any(lock.depth for lock in locks):
        raise RuntimeError(
            f"the pool {state.name!r} cannot be {verb} by a hook or a finalizer that has "
            "interrupted the allocator"
        )


def _without_new_captures(indices: list[int], step: Callable[[], None]) -> None:
    if not indices:
        return step()
    with devices[indices[0]].no_new_captures:
        return _without_new_captures(indices[1:], step)


def _run_and_settle(allocator: Allocator, state: PoolState, step: Callable[[], None]) -> None:
    _core.run_and_settle(step, partial(_settle, allocator, state))


def _expose_objects_of(state: PoolState) -> None:
    """Undo a `gc.freeze()` that may hide the pool's arrays, which clients find through the
    collector. It does not freeze again afterwards, since that could leak newer objects."""
    if gc.get_freeze_count() and not any(each is state for each in instances(PoolState)):
        gc.unfreeze()


def _membership(state: PoolState) -> Callable[[int], bool]:
    return lambda address: _core.pool_id_at(address) == state.id


def _settle(allocator: Allocator, state: PoolState) -> None:
    """Bring each device and the pool's arrays in line with `is_paused`. It is idempotent."""
    for pool in allocator.parts_of(state):
        if pool.frozen:
            staging.finish(pool.device.index)
        with pool.device.locked():
            if state.is_paused:
                _unmap(pool)
                tidy(pool)
            else:
                pool.backup, pool.frozen = {}, False
    if state.is_guarded != state.is_paused:
        _expose_objects_of(state)
        for client in clients:
            client.guard_arrays(state.name, _membership(state), state.is_paused)
        state.is_guarded = state.is_paused
    if not state.is_paused:
        # This includes devices with nothing left to map.
        for budget in list(state.budgets.values()):
            budget.core.set_paused(False)
        halted.pop(state.id, None)
    state.is_halted, state.is_resuming = state.is_paused, False


def _mapping_of(extent: Extent) -> Mapping:
    memory = extent.handle.memory
    return memory if isinstance(memory, Mapping) else memory.mapping


def _unmap(pool: DevicePool) -> None:
    for extent in extents_in(pool.core):
        _mapping_of(extent).discard()
    pool.core.set_paused(True)
    pool.frozen = False


def _save(allocator: Allocator, state: PoolState, keep: bool) -> None:
    if state.is_paused:
        return
    reap_everywhere()
    for device in list(devices.values()):
        ours = [each.device for each in captures.open_now(_core.thread_serial())]
        if device.index in ours or state in allocator.device_pools.get(device.index, {}):
            with device.locked():
                if device.capture_is_open():
                    raise _capture_error(state, device)
    _expose_objects_of(state)
    for client in clients:
        client.drop_caches(_membership(state))
    reap_everywhere()
    halted[state.id], state.is_halted = state.name, True
    for device in list(devices.values()):
        with device.lock:  # Taking the lock also lets a request that is under way finish.
            if pool := allocator.device_pools.get(device.index, {}).get(state):
                pool.routes.set_open(pool.core, False)
    for pool in allocator.parts_of(state):
        extents = _freeze(state, pool)
        if keep:
            pool.backup = {extent.address: _host_room_for(extent) for extent in extents}
            _copy(pool, staging.to_host, extents)
    state.is_paused = True
    _core.log_note({"name": "pause", "pool_id": state.id})


def _capture_error(state: PoolState, device: Device) -> RuntimeError:
    return RuntimeError(
        f"the pool {state.name!r} cannot be paused while a capture is open on device {device.index}"
    )


def _freeze(state: PoolState, pool: DevicePool) -> list[Extent]:
    """Wait for the device, and leave the pool only pages that it needs, each at one address."""
    device = pool.device
    finish_work_on(device, [pool], waiting.BRIEFLY)
    is_synced = waiting.synchronize(device)
    with device.locked():
        if not is_synced or device.capture_is_open():  # Another library has begun a capture.
            raise _capture_error(state, device)
        reclaim(pool, EVERYTHING, HowHard.ASKED)
        tidy(pool)
        pool.frozen = True
        extents = extents_in(pool.core)
    if fixed := total([extent for extent in extents if not _mapping_of(extent)]):
        raise RuntimeError(
            f"the pool {state.name!r} cannot be paused: a capture that ran out of memory took "
            f"{format_bytes(fixed)} from a pool that is not expandable; drop that graph and its "
            "arrays, and call empty_cache() before capturing it again"
        )
    return extents


def _host_room_for(extent: Extent) -> list[Piece]:
    """Allocate host memory for the extent's contents. It comes from mmap, so that dropping it
    returns it to the system."""
    stretches = _core.contents(extent.handle)
    if not stretches:
        return []
    try:
        room = memoryview(mmap.mmap(-1, sum([size for _, size in stretches]), mmap.MAP_PRIVATE))
    except OSError as error:
        raise MemoryError(f"the host has no room for the pool's contents: {error}") from None
    pieces = []
    for address, size in stretches:
        pieces.append((address, room[:size]))
        room = room[size:]
    return pieces


def _copy(
    pool: DevicePool, direction: Callable[[int, list[Piece]], None], extents: list[Extent]
) -> None:
    if pieces := [piece for each in extents for piece in pool.backup.get(each.address, ())]:
        direction(pool.device.index, pieces)


def _restore(allocator: Allocator, state: PoolState) -> None:
    _settle(allocator, state)  # The last pause or resume may have failed while settling.
    if not state.is_paused:
        return
    state.is_resuming = True
    pools = allocator.parts_of(state)
    for pool in pools:
        plan, is_met = partial(_plan, pool), partial(_has_pages, pool)
        meet(
            BulkRequest(
                allocator, state, pool, "resuming the pool, which stays paused", plan, is_met
            )
        )
    for pool in pools:
        extents = extents_in(pool.core)
        with driver.relaxed(pool.device.index):
            for extent in extents:
                _mapping_of(extent).map_for_use(pool.device.index)
        _copy(pool, staging.to_device, extents)
    state.is_paused = False
    _core.log_note({"name": "resume", "pool_id": state.id})


def _has_pages(pool: DevicePool) -> bool:
    return not pool.core.paused


def _plan(pool: DevicePool) -> Plan:
    tidy(pool)
    size = total(extents_in(pool.core))
    return Plan(size, size, partial(_create_pages, pool))


def _create_pages(pool: DevicePool, size: int) -> None:
    """Create all of the pool's pages or none, so that recovery finds the device as it was."""
    try:
        pool.frozen = True
        for extent in extents_in(pool.core):
            _mapping_of(extent).renew(pool.device.index)
        if size <= max(pool.room(), 0):  # A finalizer may have taken the room.
            pool.core.set_paused(False)
    finally:
        if pool.core.paused:
            _unmap(pool)
