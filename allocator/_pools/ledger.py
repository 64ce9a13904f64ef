"""Limits and event counts on one device, for one pool or for all of an allocator's together."""

from collections import Counter
from fractions import Fraction
from functools import cached_property

from .. import _core
from .._backing import driver
from .._sizes import Size

UNLIMITED = 2**64 - 1


class Ledger:
    """Making one, or reading its counts, does not start CUDA."""

    def __init__(self, device: int, limit: Size, max_cache: Size | None) -> None:
        self.device = device
        self.given_limit = limit
        self.limit_is_settled = False
        self._max_cache = max_cache
        self.counts: Counter[str] = Counter()

    @cached_property
    def device_bytes(self) -> int:
        return driver.total_bytes(self.device)

    @property
    def limit(self) -> int:
        """In bytes; 0 is no limit."""
        limit = self.given_limit
        return max(1, self._in_bytes(limit)) if limit else 0

    @property
    def max_cache(self) -> int:
        return UNLIMITED if self._max_cache is None else self._in_bytes(self._max_cache)

    @property
    def capacity(self) -> int:
        return min(self.limit or UNLIMITED, self.device_bytes)

    def ask_device_again(self) -> None:
        """Before a request is called too large, since a simulated device can be resized."""
        self.device_bytes = driver.total_bytes(self.device)

    def set_limit(self, limit: Size) -> None:
        self.given_limit, self.limit_is_settled = limit, True

    def room(self, account: _core.Account) -> int:
        return (self.limit or UNLIMITED) - account.reserved

    def _in_bytes(self, size: Size) -> int:
        return int(size * self.device_bytes) if isinstance(size, Fraction) else size


class OverallLedger(Ledger):
    """An allocator's, with the account that sums those of its pools."""

    def __init__(self, device: int, limit: Size, max_cache: Size | None) -> None:
        super().__init__(device, limit, max_cache)
        self.account = _core.Account(device, 0, None, None)
        self.stuck_in_predecessors = 0
