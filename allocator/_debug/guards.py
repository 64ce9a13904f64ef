"""One array's red zones and poison, from its allocation until its block goes back to the pool."""

from collections.abc import Callable

from .. import _core
from .._cuda.events import Event
from .._pools.pool import Allocator, PoolState
from . import contents, sanitizer
from .damage import Array
from .lines import UNKNOWN, calling_line


class Guard:
    """The debug state of one array. The core calls `note_free`, `abandon` and `take_over` from
    destructors. The other methods need the device's lock."""

    block: _core.Block  # This is set once the array has been freed.
    has_zones = poison_was_queued = is_poisoned = is_abandoned = is_described = False
    _filling: Event | None = None

    def __init__(
        self,
        array: Array,
        allocator: Allocator,
        pool: PoolState,
        stream: int,
        on_free: Callable[["Guard"], None],
    ) -> None:
        self.array, self.allocator, self.pool, self.stream = array, allocator, pool, stream
        self._on_free = on_free

    def note_free(self) -> None:
        self.array.freed_at = calling_line()

    def abandon(self) -> None:
        """Note that the block's handle was dropped before the program received the array."""
        self.is_abandoned = True
        self.hide()

    def take_over(self, block: _core.Block) -> None:
        self.block, self.array.freed_at = block, self.array.freed_at or UNKNOWN
        self._on_free(self)

    @property
    def is_in_closed_pool(self) -> bool:
        return self.pool.closed or self.allocator.closed

    def fill_now(self, *, body: bool) -> None:
        contents.fill(self.array.device, [*self.array.zones, *[self.array.body] * body])
        self.has_zones = True

    def fill_zones_on(self, stream: int) -> None:
        contents.queue_fill(self.array.zones, stream)
        self._filling, self.has_zones = Event(self.array.device, stream), True

    def poison(self, stream: int | None) -> None:
        """Fill the array with poison. Queue that on `stream`, or with None finish it now."""
        if self.is_described:
            sanitizer.remove_region(self.array.address)
        if stream is None:
            contents.fill(self.array.device, [self.array.body])
        else:
            self.poison_was_queued = True
            try:
                contents.queue_fill([self.array.body], stream)
            finally:
                self._filling = Event(self.array.device, stream)
        self.is_poisoned = True

    def is_filling(self) -> bool:
        if self._filling and self._filling.done():
            self._filling = None
        return bool(self._filling)

    def check(self) -> None:
        """Report any damage, and repair it so that it is reported once."""
        if not self.has_zones or self.is_abandoned or self.pool.is_halted or self.is_filling():
            return
        array = self.array
        for stretch in *array.zones, *[array.body] * self.is_poisoned:
            if change := contents.find_change(array.device, stretch):
                array.report(change)
                contents.fill(array.device, [stretch])

    def describe(self) -> None:
        sanitizer.add_heap(self.array.zones[0].address, self.array.block_size)
        sanitizer.add_region(self.array.address, self.array.size)
        self.is_described = True

    def hide(self) -> None:
        if self.is_described:
            self.is_described = False
            sanitizer.remove_heap(self.array.zones[0].address)
