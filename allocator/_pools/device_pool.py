"""One pool's memory on one device, and the pool of pinned memory."""

from collections.abc import Callable
from functools import partial

from .. import _core
from .._cuda.staging import Piece
from .._cuda.streams import HOST
from .._device.device import Device, devices_in_use
from .._options import Options
from .._policy.release import waste_limits
from .._stores import backings
from .._stores.managed import ManagedSegments
from .._stores.pages import Pages
from .._stores.protocol import Store
from .._stores.segments import PinnedSegments, Segments
from .budget import UNLIMITED, Budget, HostBudget


class DevicePool:
    """One pool's memory on one device. Changing it needs the device's lock."""

    watermark: int  # the most that it has needed; anything above is surplus

    def __init__(
        self,
        name: str,
        options: Options,
        routes: _core.Routes,
        device: Device,
        budgets: tuple[Budget, Budget],
        raw: backings.RawAllocator | None,
    ) -> None:
        self.name, self.options, self.routes, self.device = name, options, routes, device
        self.devices = [device]
        self.budget, self.overall = budgets
        self.core = core = self.budget.core
        self.is_overflow = isinstance(self.budget, HostBudget)
        allocate = partial(backings.from_function, raw) if raw else backings.from_driver
        self.store: Store
        if options.managed:
            self.store = ManagedSegments(core, device, self.room, on_host=self.is_overflow)
        elif options.expandable:
            self.store = Pages(core, device, self.room)
        else:
            self.store = Segments(core, allocate, self.room, device.discarded, is_native=not raw)
        self.reserve_addresses = range(0)  # where the reserve was first mapped
        # The segment and offset where small arrays start. It moves down from the reserve's end.
        self.small_arrays_from: tuple[_core.Segment, int] | None = None
        self.frozen = False  # A pause or a resume is working on its extents without the lock.
        self.backup: dict[int, list[Piece]] = {}  # saved contents while paused, by extent address
        self.start_over()

    @property
    def closed(self) -> bool:
        return self.budget.closed or self.overall.closed

    @property
    def capacity(self) -> int:
        return (
            min(self.budget.capacity, self.overall.capacity)
            if self.has_limit
            else self.overall.device_bytes
        )

    @property
    def has_limit(self) -> bool:
        return bool(self.budget.given_limit or self.overall.given_limit)

    @property
    def releases_unasked(self) -> bool:
        return self.options.release_before_grow and not self.options.fail_on_cache_limit_hit

    def room(self) -> int:
        """How much more the limits allow."""
        return min(self.budget.room, self.overall.room) if self.has_limit else UNLIMITED

    def raise_watermark(self, surplus: int = 0) -> None:
        """Call it after the pool has grown or its limit has changed. `surplus` is what should have
        gone back first, and could not."""
        self.watermark = max(self.watermark, self.core.reserved - surplus)
        if self.releases_unasked:
            self.core.limit_waste(*waste_limits(self.capacity - self.watermark))

    def start_over(self) -> None:
        """Forget the watermark and the peak, since after a release the past predicts nothing."""
        self.watermark = 0
        self.core.start_over()
        self.raise_watermark()


class PinnedPool:
    """The pool of pinned host memory, which all devices share.

    `drop_finished` makes the client drop the buffers of finished copies, and its own cache.
    """

    frozen = False

    def __init__(self, limit: int, drop_finished: Callable[[], object]) -> None:
        self.limit, self.drop_finished = limit, drop_finished
        self.closed = False
        self.client_has_cache = False  # The pool that this one replaced still has free blocks.
        self.lock = _core.Lock()  # Taken before any device's. A hit and a free take neither.
        self.core, self.routes = _core.PoolCore(HOST, 0), _core.Routes()
        self.core.limit_waste(*waste_limits(_core.HEAP_SIZE_MAX))
        self.discarded: list[object] = []
        self.store: Store = PinnedSegments(self.core, backings.pinned, self.room, self.discarded)

    @property
    def devices(self) -> list[Device]:
        return devices_in_use()

    def room(self) -> int:
        return (self.limit or UNLIMITED) - self.core.reserved
