"""The installed allocator's statistics as Prometheus metrics. It needs the `prometheus` extra."""

import dataclasses
from collections.abc import Iterator

from . import _core
from ._api.installation import installed_or_none
from ._device.device import is_dormant
from ._inspect.stats import MemoryStats, measured

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}: install this package with its prometheus extra", name=error.name
    ) from None

__all__ = ["Collector"]

# Every other field of MemoryStats is a gauge.
_COUNTERS = {
    *("hits", "misses", "device_allocs", "device_frees", "retries", "ooms"),
    *("skipped_empty_cache", "waits", "wait_seconds"),
}

# Maps each tuple of label values to its figures.
_Series = dict[tuple[str, ...], dict[str, float]]


class Collector(registry.Collector):
    """Exports each field of `MemoryStats` as a metric, per pool and per device.

    Register it with `prometheus_client.REGISTRY.register(Collector())`. A scrape only copies
    counters. It makes no CUDA call, and takes no device's lock.
    """

    def collect(self) -> Iterator[Metric]:
        pools, devices = _read()
        yield from _families("cupy_allocator", ["device", "pool"], pools, "one pool")
        yield from _families("cupy_allocator_overall", ["device"], devices, "all pools together")


def _read() -> tuple[_Series, _Series]:
    pools: _Series = {}
    devices: _Series = {}
    if not (allocator := installed_or_none()) or is_dormant():
        return pools, devices
    for device in sorted(allocator.device_pools.copy()):
        parts = {
            s: p for s, p in allocator.device_pools[device].copy().items() if not p.is_overflow
        }
        cores, overflow = (
            tuple(p.core for p in parts.values()),
            allocator.overflow_bytes(device, None),
        )
        devices[str(device),] = _figures(allocator.budget(device).core, cores, overflow)
        for state, part in parts.items():
            # A lone surrogate would make the whole page impossible to encode.
            labels = str(device), part.name.encode(errors="backslashreplace").decode()
            figures = _figures(part.core, (part.core,), allocator.overflow_bytes(device, state))
            pools[labels] = _merged(pools[labels], figures) if labels in pools else figures
    if pinned := allocator.pinned:
        pools["host", "pinned"] = devices["host",] = _figures(pinned.core, (pinned.core,), 0)
    return pools, devices


def _figures(
    whole: _core.PoolCore, parts: tuple[_core.PoolCore, ...], overflow: int
) -> dict[str, float]:
    """Read the figures. Unlike `memory_stats()`, skip reaping graphs, which needs the device."""
    return measured(whole, parts, overflow).as_dict()


def _merged(older: dict[str, float], newer: dict[str, float]) -> dict[str, float]:
    """Combine a closed pool that still has arrays with a newer pool of the same name.

    The closed pool's counters are left out. Otherwise the sum would fall when that pool goes, which
    Prometheus would take for a restart.
    """
    return newer | {
        name: (max if name.startswith(("peak_", "largest_")) else sum)((value, newer[name]))
        for name, value in older.items()
        if name not in _COUNTERS
    }


def _families(prefix: str, labels: list[str], series: _Series, scope: str) -> Iterator[Metric]:
    for name in (field.name for field in dataclasses.fields(MemoryStats)):
        kind = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
        family = kind(f"{prefix}_{name}", f"MemoryStats.{name} of {scope}.", labels=labels)
        for values, figures in series.items():
            family.add_metric(values, figures[name])
        yield family
