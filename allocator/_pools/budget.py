"""The limits and the bytes on one device, of one pool or of all an allocator's pools together."""

from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property

from .. import _core
from .._cuda import driver
from .._options import Options
from .._sizes import Size

UNLIMITED = 2**64 - 1


class Budget:
    """The limit and `max_cache` of one `PoolCore`. Creating a budget does not start CUDA."""

    def __init__(self, device: int, options: Options, core: _core.PoolCore) -> None:
        self.device = device
        self.core = core
        core.red_zones = 2 * _core.RED_ZONE * options.debug
        self.given_limit = options.limit
        self.limit_is_settled = False
        self.closed = False
        self.older_bytes = 0  # held by the replaced pools; they count toward the limit too
        self.max_cache = UNLIMITED
        self._given_max_cache = options.max_cache

    @cached_property
    def device_bytes(self) -> int:
        return driver.total_bytes(self.device)

    @property
    def limit(self) -> int:
        """The limit is in bytes, and 0 means that there is none."""
        limit = self.given_limit
        return max(1, self.in_bytes(limit)) if limit else 0

    @property
    def capacity(self) -> int:
        return min(self.limit or UNLIMITED, self.device_bytes)

    @property
    def room(self) -> int:
        return (self.limit or UNLIMITED) - self.core.reserved - self.older_bytes

    def set_limit(self, limit: Size) -> None:
        self.given_limit, self.limit_is_settled = limit, True

    def set_closed(self, closed: bool) -> None:
        """Open or close the budget, and set `max_cache` to match: a closed pool keeps no cache."""
        self.closed = closed
        most = 0 if closed else self._given_max_cache
        self.max_cache = UNLIMITED if most is None else self.in_bytes(most)
        self.core.max_idle = self.max_cache

    def in_bytes(self, size: Size) -> int:
        return int(size * self.device_bytes) if isinstance(size, Fraction) else size


class HostBudget(Budget):
    """A budget for overflow. All devices share the host's memory, so one limit covers them all."""

    def __init__(
        self, device: int, limit: int, core: _core.PoolCore, on_each_device: Mapping[int, Budget]
    ) -> None:
        super().__init__(device, Options(limit=limit), core)
        self._on_each_device = on_each_device

    @property
    def room(self) -> int:
        held = sum(each.core.reserved for each in list(self._on_each_device.values()))
        return (self.limit or UNLIMITED) - held
