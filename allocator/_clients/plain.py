"""Where the clients that are written in Python get their blocks."""

from .. import _core
from .._cuda import driver
from .._cuda.streams import Place
from .._history import tracing
from .._pools.pool import Allocator
from .._slow_path import lifetime
from .._slow_path.explanation import Exhausted
from .cupy.error import OutOfMemoryError
from .cupy.hooks import checked_size
from .cupy.memory import as_cupys


class Source:
    """One library's source of blocks. It raises `error_type` when memory runs out."""

    allocator: Allocator

    def __init__(self, error_type: type[OutOfMemoryError]) -> None:
        self._error_type = error_type

    def use(self, allocator: Allocator) -> bool:
        """Serve from this allocator, and return whether it replaces another. That one is closed
        again, since the library may have reopened it by allocating after `uninstall()`."""
        replaced, self.allocator = vars(self).get("allocator"), allocator
        if replaced:
            lifetime.abandon(replaced)
        return bool(replaced)

    def allocate(self, size: object, place: Place) -> _core.Block | None:
        """Allocate from the pool of the caller's context. A request for zero bytes gets None."""
        driver.start()
        count, block = checked_size(size), None
        finish = tracing.begin_request(place, count)
        try:
            block = _core.allocate_block(self.allocator.default.routes, count, place)
            return block and block.lend()
        except Exhausted as exhausted:
            raise as_cupys(vars(exhausted), self._error_type) from exhausted.__cause__
        finally:
            # A trace records a free under the block's real address, where its red zone starts.
            zone = _core.RED_ZONE * self.allocator.options.debug
            finish(block.address - zone if block else 0)
