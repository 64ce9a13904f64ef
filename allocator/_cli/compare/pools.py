"""Putting a run's pool under the meter, and keeping it in place if the program calls install()."""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from ... import _core
from ..._api import installation
from ..._clients.cupy import defaults
from ..._cuda.cupy import cupy, runtime
from ..._options import (
    LIMIT_VARIABLE,
    conf_from_environment,
    limit_from_environment,
    parse_options,
)
from ..._pools.pool import Allocator
from ..._stores import backings
from .meter import Meter, Reading


class StandIns(NamedTuple):
    """What the program gets in place of `allocator.install` and `allocator.uninstall`."""

    install: Callable[..., Any]
    uninstall: Callable[[], None]


class _OurGauges:
    def __init__(self, allocator: Allocator, device: int) -> None:
        self._core = core = allocator.budget(device).core
        self.live: Callable[[], int] = partial(getattr, core, "allocated")
        self.reserved: Callable[[], int] = partial(getattr, core, "reserved")

    def read(self) -> Reading:
        figures = _core.measure(self._core, ())
        peaks = figures["peak_reserved_bytes"], figures["peak_allocated_bytes"]
        return Reading(*peaks, figures["device_allocs"] + figures["device_frees"], figures["waits"])


def use_ours(meter: Meter, options: dict[str, Any], expandable: bool) -> StandIns:
    from_driver = backings.from_driver

    def counted(size: int) -> backings.Allocation:
        allocation = from_driver(size)
        forget = meter.rounding[runtime.getDevice()].add(size, allocation.free)
        return allocation._replace(free=lambda: (allocation.free(), forget()))

    def watched(pool: Any) -> Any:
        if not meter.watches(pool.malloc):
            meter.watch(pool, partial(_OurGauges, pool._allocator))
            cupy.cuda.set_allocator(pool.malloc)
        return pool

    def install(**given: Any) -> Any:
        given["expandable"] = expandable
        return watched(installation.install(**given))

    def start_afresh() -> None:
        installation.uninstall()
        installation.install_for_launcher(options | {"expandable": expandable})
        watched(defaults.pool())

    backings.from_driver = counted
    start_afresh()
    return StandIns(install, start_afresh)


class _CuPyGauges:
    def __init__(self, pool: Any) -> None:
        self.live: Callable[[], int] = pool.used_bytes
        self.reserved: Callable[[], int] = pool.total_bytes
        self.driver_calls = self.waits = 0

    def read(self) -> Reading:
        return Reading(0, 0, self.driver_calls, self.waits)


class _Caller(threading.local):
    asked_to_free = has_waited = False


def use_cupys(meter: Meter, options: dict[str, Any]) -> StandIns:
    """Serve CuPy from a metered pool of its own kind. Only the `limit` option applies."""

    class Memory(cupy.cuda.Memory):  # type: ignore[misc, name-defined]
        """A subclass, because CuPy's own class does not support weak references."""

    class Pool(cupy.cuda.MemoryPool):  # type: ignore[misc, name-defined]
        def free_all_blocks(self, stream: Any = None) -> None:
            caller.asked_to_free = True
            try:
                super().free_all_blocks(stream)
            finally:
                caller.asked_to_free = False

    def from_driver(size: int) -> Any:
        caller.has_waited, memory = False, Memory(size)
        gauges[memory.device_id].driver_calls += 1
        meter.rounding[memory.device_id].add(size, memory)
        weakref.finalize(memory, note_free, gauges[memory.device_id]).atexit = False
        return cupy.cuda.MemoryPointer(memory, 0)

    def note_free(own: _CuPyGauges) -> None:
        """Count a `cudaFree`. The frees that a request makes to find room count as one wait."""
        own.driver_calls += 1
        if not (caller.asked_to_free or caller.has_waited):
            own.waits, caller.has_waited = own.waits + 1, True

    def install(*, allocator: object = None, **given: Any) -> Any:
        meter.record.bypassed |= allocator is not None
        _export_limit(options | parse_options(given, for_install=True))
        return pool

    _export_limit(options)
    caller, pool = _Caller(), Pool(from_driver)
    gauges: dict[int, _CuPyGauges] = defaultdict(partial(_CuPyGauges, pool))
    meter.watch(pool, gauges.__getitem__)
    cupy.cuda.set_allocator(pool.malloc)
    defaults.set_pool(pool)
    return StandIns(install, pool.free_all_blocks)


def _export_limit(options: dict[str, Any]) -> None:
    """Give CuPy the limit through the environment, since `set_limit` would start CUDA.

    CuPy applies the variable to every device at the first request.
    """
    chosen = conf_from_environment() | options
    if limit := chosen["limit"] if "limit" in chosen else limit_from_environment():
        is_share = isinstance(limit, Fraction)
        os.environ[LIMIT_VARIABLE] = f"{float(limit * 100)}%" if is_share else str(limit)
    else:
        os.environ.pop(LIMIT_VARIABLE, None)
