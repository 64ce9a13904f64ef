"""Statistics. Reading them never synchronises, never starts CUDA, and is safe during a capture."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .. import _core
from .._cuda.streams import HOST
from .._device.device import devices
from .._history.readings import Readings
from .._pools import shared
from .._pools.device_pool import DevicePool, PinnedPool
from .._pools.pool import Allocator, PoolState


@dataclasses.dataclass(frozen=True)
class MemoryStats:
    """One pool's figures on one device, or those of all pools together.

    Always, `reserved_bytes == allocated_bytes + cached_bytes + pending_bytes + graph_bytes`.
    """

    __module__ = "allocator"

    reserved_bytes: int = 0
    allocated_bytes: int = 0
    cached_bytes: int = 0
    pending_bytes: int = 0
    graph_bytes: int = 0
    requested_bytes: int = 0
    fragmented_bytes: int = 0
    largest_free_bytes: int = 0
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    allocations: int = 0
    segments: int = 0
    hits: int = 0
    misses: int = 0
    device_allocs: int = 0
    device_frees: int = 0
    retries: int = 0
    ooms: int = 0
    skipped_empty_cache: int = 0
    waits: int = 0
    wait_seconds: float = 0.0
    paused_bytes: int = 0
    overflow_bytes: int = 0
    shared_bytes: int = 0

    def as_dict(self) -> dict[str, float]:
        return dataclasses.asdict(self)


_FIELDS = [field.name for field in dataclasses.fields(MemoryStats)]


def bring_up_to_date(device: int) -> None:
    """Count the memory of graphs that are gone as cache."""
    if device in devices:
        devices[device].reap_graphs()


def up_to_date_pools(allocator: Allocator, device: int) -> list[DevicePool]:
    bring_up_to_date(device)
    return allocator.pools_on(device)


def up_to_date_host(allocator: Allocator, pool: PoolState | None) -> PinnedPool:
    if pool:
        raise ValueError("named pools hold no host memory: with device='host', leave out the pool")
    if not allocator.pinned:
        raise RuntimeError("device='host' is the pinned pool, which pinned=False turned off")
    for device in list(devices):
        bring_up_to_date(device)
    return allocator.pinned


def stats_of(allocator: Allocator, device: int, pool: PoolState | None = None) -> MemoryStats:
    """The statistics of one pool on a device, or of all its pools together."""
    return measured(*_cores(allocator, device, pool), allocator.overflow_bytes(device, pool))


def measured(
    whole: _core.PoolCore, parts: tuple[_core.PoolCore, ...], overflow: int
) -> MemoryStats:
    return _as_stats(_core.measure(whole, parts), parts, overflow)


def plan_stats(
    readings: Readings, allocator: Allocator, device: int, pool: PoolState | None = None
) -> Callable[[], MemoryStats]:
    whole, parts = _cores(allocator, device, pool)
    figures = readings.add(_core.measure, whole, parts)
    overflow = allocator.overflow_bytes(device, pool)
    return lambda: _as_stats(figures(), parts, overflow)


def _cores(
    allocator: Allocator, device: int, pool: PoolState | None
) -> tuple[_core.PoolCore, tuple[_core.PoolCore, ...]]:
    if device == HOST:
        core = up_to_date_host(allocator, pool).core
        return core, (core,)
    bring_up_to_date(device)
    core = allocator.budget(device, pool).core
    parts = [each.core for each in allocator.pools_on(device) if not each.is_overflow]
    return core, (core,) if pool else tuple(parts)


def _as_stats(
    figures: dict[str, Any], parts: tuple[_core.PoolCore, ...], overflow: int
) -> MemoryStats:
    figures["overflow_bytes"] = overflow
    figures["wait_seconds"] = figures["wait_nanoseconds"] / 1e9
    figures["shared_bytes"] = shared.bytes_in(parts)
    return MemoryStats(**{name: figures[name] for name in _FIELDS})
