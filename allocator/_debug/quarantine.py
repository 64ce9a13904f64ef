"""One device's freed arrays, which are kept from reuse so that a late write to one shows.

An array is poisoned only after all the work that may legitimately use it. That happens at once if
there is no such work, in stream order if it is all on one stream, and otherwise later.
"""

from collections import deque
from itertools import islice

from .. import _core
from .._cuda import driver
from .._cuda.streams import NO_STREAM, Place, capture_on, current_streams
from .._device.device import Device
from .._device.ordering import can_use
from .._sizes import MiB
from .guards import Guard

_MOST_BYTES, _SHARE_OF_DEVICE, _MOST_ARRAYS = 256 * MiB, 1 / 16, 1024
# A busy device may have a late write in its queue, so arrays stay for longer.
_WHILE_BUSY = 2
_FAR_OVER = 4
_RETRIES_AT_ONCE = 4


class Quarantine:
    """Only `arrivals` and `release` may be used without `device.locked()`."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.arrivals: deque[Guard] = deque()
        self.guards: dict[Guard, None] = {}  # oldest first
        self._unpoisoned: dict[Guard, None] = {}
        # The sizes of arrays whose poison is queued on a stream other than their own.
        self._behind_others: dict[Guard, int] = {}
        self._of_closed: dict[Guard, None] = {}
        self._awaited: Guard | None = None
        self._bytes = 0
        self._budget = min(_MOST_BYTES, int(driver.total_bytes(device.index) * _SHARE_OF_DEVICE))
        # The last epochs at which a block was released while work may have been using it, at which
        # one was released while unseen work may have been, and at which the device was
        # synchronised.
        self._released_at = self._released_unseen_at = self.synced_at = 0

    def cache_is_unused(self) -> bool:
        """Whether it is certain that no queued work uses any block that the pools can serve."""
        released_at = self._released_at
        return self._released_unseen_at <= self.synced_at and (
            released_at <= self.synced_at or not _core.unfinished_streams(released_at)
        )

    def release(self, guard: Guard) -> None:
        """Hand the guard's block to the core, which knows all the program's uses of it."""
        guard.hide()
        is_held, is_exported, streams = _core.users_of(guard.block)
        if not guard.is_poisoned and (is_held or is_exported or streams or not guard.has_zones):
            self._released_at = _core.tick()
            if is_exported:
                self._released_unseen_at = self._released_at
        guard.block.release()

    def update(self, *, every: bool = False) -> None:
        """Take in the arrivals, poison what can be, and check and release what is over budget."""
        arrived = []
        while self.arrivals:
            arrived.append(guard := self.arrivals.popleft())
            self.guards[guard] = None
            self._bytes += guard.array.block_size
        retried = list(islice(self._unpoisoned, None if every else _RETRIES_AT_ONCE))
        if arrived or retried:
            self.device.fence(current_streams().get(self.device.index, NO_STREAM))
        for guard in *retried, *arrived:
            self._unpoisoned.pop(guard, None)
            if not self._poison(guard):
                self._unpoisoned[guard] = None
        # A closed pool's arrays leave as soon as they are poisoned, whatever the budget.
        self._of_closed.update((guard, None) for guard in arrived if guard.is_in_closed_pool)
        for guard in list(self._of_closed if every else islice(self._of_closed, _RETRIES_AT_ONCE)):
            if guard.is_poisoned:
                self._evict(guard)
        busy: set[int] = set()
        for guard in list(self.guards) if self._is_over_budget() else ():
            if not self._is_over_budget():
                break
            if (
                (guard.stream not in busy)
                and not self._evict(guard)
                and guard not in self._behind_others
            ):
                busy.add(guard.stream)  # That stream's later arrays cannot be ready either.

    def empty(self) -> list[Guard]:
        """Check and release all that can go. Return the guards whose poison is still queued."""
        self.update(every=True)
        return [guard for guard in list(self.guards) if not self._evict(guard)]

    def oldest_if_far_over_budget(self) -> Guard | None:
        """Return the guard to wait for, if any. Each is returned only once, so that a stuck stream
        costs a single wait."""
        oldest = next(iter(self.guards), None)
        if (
            self._bytes <= _FAR_OVER * self._budget
            or len(self.guards) < 2
            or oldest is self._awaited
        ):
            return None
        self._awaited = oldest
        return oldest

    def _is_over_budget(self) -> bool:
        """Return whether an array must leave. The newest one may stay, however large it is."""
        scale = _WHILE_BUSY if self.device.found else 1
        count = len(self.guards)
        return count > 1 and (self._bytes > self._budget * scale or count > _MOST_ARRAYS * scale)

    def _poison(self, guard: Guard) -> bool:
        is_held, is_exported, streams = _core.users_of(guard.block)
        if is_held or is_exported or len(streams) > 1:
            return False
        if not streams:
            guard.poison(None)
            return True
        place = Place(*streams[0])
        if not self._can_queue_on(place):
            return False
        if place.stream != guard.stream:  # The pool might not have waited for that stream.
            if sum(self._behind_others.values()) + guard.array.block_size > self._budget:
                return False
            self._behind_others[guard] = guard.array.block_size
        guard.poison(place.stream)
        return True

    def _can_queue_on(self, place: Place) -> bool:
        if place.device != self.device.index or self.device.announced:
            return False
        if not place.stream:  # Work on the legacy stream would break a blocking stream's capture.
            return not self.device.capture_is_open()
        is_current = place.stream == current_streams().get(place.device)
        return not capture_on(place.stream) if is_current else can_use(place)

    def _evict(self, guard: Guard) -> bool:
        """Check and release a block, or return False if its poison is still queued. The core does
        not know of that fill, so the block must stay until it is done."""
        if guard.poison_was_queued and guard.is_filling():
            return False
        guard.check()
        for each in self.guards, self._unpoisoned, self._behind_others, self._of_closed:
            each.pop(guard, None)
        self._bytes -= guard.array.block_size
        self._awaited = None if guard is self._awaited else self._awaited
        self.release(guard)
        return True
