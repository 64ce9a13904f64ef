"""Measuring CuPy's pool and ours by the same code, at the same cost for each request."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, Protocol

from ..._sizes import round_up
from ..._stores.segment_sizes import DEVICE_PAGE, SMALL_REQUEST
from .records import Record


class Reading(NamedTuple):
    peak_reserved: int  # Both peaks are 0 if the pool keeps none of its own.
    peak_live: int
    driver_calls: int
    waits: int


class Gauges(Protocol):
    """One pool's counters on one device. The first two are read after every request."""

    live: Callable[[], int]
    reserved: Callable[[], int]

    def read(self) -> Reading: ...


class Rounding:
    """What the driver adds to one device's `cudaMalloc` calls, which neither pool counts.

    It gives a large allocation whole pages, and packs the small ones.
    """

    def __init__(self) -> None:
        self._large = self._small = 0

    def add(self, size: int, owner: object) -> Callable[[], object]:
        """Count an allocation until `owner` is collected or the returned function is called."""
        self._change(size, 1)
        return weakref.finalize(owner, self._change, size, -1)

    def _change(self, size: int, sign: int) -> None:
        if size > SMALL_REQUEST:
            self._large += sign * (-size % DEVICE_PAGE)
        else:
            self._small += sign * size

    @property
    def bytes(self) -> int:
        return self._large + round_up(self._small, DEVICE_PAGE) - self._small


class Meter:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.rounding: dict[int, Rounding] = defaultdict(Rounding)
        self._gauges: list[tuple[int, Gauges]] = []
        self._functions: list[object] = []

    @property
    def has_readings(self) -> bool:
        return bool(self._gauges)

    def watches(self, malloc: object) -> bool:
        return getattr(malloc, "__func__", None) in self._functions

    def watch(self, pool: Any, gauges_on: Callable[[int], Gauges]) -> None:
        """Replace `pool.malloc` with a metered one, which the caller must then give to CuPy."""
        inner = pool.malloc
        gauges: dict[int, Gauges] = {}
        peak_live: dict[int, int] = {}
        reserved: dict[int, int] = {}

        def malloc(_: object, size: int) -> Any:
            try:
                pointer = inner(size)
            except MemoryError:
                self.record.ooms += 1
                self.write_all()
                raise
            if not size:
                return pointer
            if (own := gauges.get(device := pointer.device_id)) is None:
                new = gauges_on(device)
                if (own := gauges.setdefault(device, new)) is new:
                    self._gauges.append((device, own))
            if (live := own.live()) > peak_live.get(device, 0):
                peak_live[device], row = live, self.record.devices[device]
                row.live = max(row.live, live)
            if (now := own.reserved()) != reserved.get(device):
                reserved[device] = now
                self._write(device, now)
            return pointer

        self._functions.append(malloc)
        pool.malloc = MethodType(malloc, pool)

    def write_all(self) -> None:
        for device in dict(self._gauges):
            self._write(device, 0)

    def _write(self, device: int, reserved: int) -> None:
        """Update a device's figures from all its pools. A program that reinstalls has several."""
        row = self.record.devices[device]
        held = reserved + self.rounding[device].bytes if reserved else 0
        readings = [each.read() for index, each in self._gauges if index == device]
        row.held = max(row.held, held, *(each.peak_reserved for each in readings))
        row.live = max([row.live, *(each.peak_live for each in readings)])
        row.driver_calls = sum(each.driver_calls for each in readings)
        row.waits = sum(each.waits for each in readings)
