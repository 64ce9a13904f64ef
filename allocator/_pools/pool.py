"""An allocator, and the pools that it is made of. The registry's lock guards their names."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from .. import _core
from .._device.captures import Capture
from .._device.device import Device
from .._options import Options
from .._stores.backings import RawAllocator
from .budget import Budget, HostBudget
from .device_pool import DevicePool, PinnedPool
from .graph_memory import GraphMemory

DEFAULT_POOL = "default"

_pool_ids = itertools.count(1)


class PoolState:
    def __init__(self, name: str, options: Options, is_overflow: bool = False) -> None:
        self.name = name
        self.options = options
        self.is_overflow = is_overflow
        # The host pool for what does not fit, made on demand
        self.overflow: PoolState | None = None
        self.id = next(_pool_ids)
        self.closed = False
        self.pause_lock = _core.Lock()  # held while it is being paused or resumed
        self.is_paused = self.is_resuming = False
        self.is_halted = False  # paused, or on its way there or back
        self.is_guarded = False  # Its arrays raise when they are used.
        self.public: object = None  # the Pool that users hold
        self.routes = _core.Routes()
        self.routes.share_streams = options.share_streams
        self.budgets: dict[int, Budget] = {}
        self.shared_graphs: dict[int, GraphMemory] = {}

    def share_memory_with(self, capture: Capture) -> None:
        """Make the graph share memory with the others that were captured with this `pool=`."""
        self.shared_graphs.setdefault(capture.device, GraphMemory(is_shared=True)).admit(capture)

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError(f"the pool {self.name!r} is closed")

    def require_running(self) -> None:
        self.require_open()
        if self.is_halted:
            raise RuntimeError(f"the pool {self.name!r} is paused; resume() it before allocating")


class OomCallback(NamedTuple):
    call: Callable[[], object]
    frees_in: PoolState | None  # None if it may free anything, another library's memory too


class OldPools(Protocol):
    """Caches that an allocator replaced, into which older arrays are still freed."""

    def limit(self) -> int:
        """Return the limit on the current device, or 0 if there is none."""

    def cached_bytes(self, device: int) -> int:
        """Return the bytes that they could give back. The device must be current."""

    def held_bytes(self) -> int:
        """Return all the bytes that they hold on the current device."""

    def may_empty_unasked(self) -> bool: ...

    def empty(self, device: int) -> None:
        """Release their cache. It needs the lock, no open capture, and an idle device."""


class Allocator:
    def __init__(self, raw: RawAllocator | None, options: Options) -> None:
        self.raw = raw  # where its segments come from, unless from the driver
        self.options = options
        self.closed = False
        self.guarded_serve: Callable[..., _core.Block | None] | None = None  # in debug mode
        self.default = PoolState(DEFAULT_POOL, options.for_named_pool({"reserve": options.reserve}))
        self.named: dict[str, PoolState] = {}
        self.pool_names = {self.default.id: DEFAULT_POOL}  # closed ones too, for history
        self.oom_callbacks: dict[object, OomCallback] = {}
        self.old_pools: OldPools | None = None
        self.pinned: PinnedPool | None = None
        self.budgets: dict[int, Budget] = {}
        self.overflow_budgets: dict[int, Budget] = {}
        # By device, under its lock. A closed pool stays for as long as it has memory.
        self.device_pools: dict[int, dict[PoolState, DevicePool]] = {}
        # By device, the pools that `trim` checks even while the overall cache is under `max_cache`
        self._watched: dict[int, dict[DevicePool, None]] = {}

    def budget(self, device: int, pool: PoolState | None = None) -> Budget:
        """Return the pool's budget on the device, or without a pool the overall budget."""
        owner = pool or self
        if device in owner.budgets:
            return owner.budgets[device]
        if pool and pool.is_overflow:
            core = _core.PoolCore(device, pool.id, self._overflow_budget(device).core)
            return pool.budgets.setdefault(
                device, HostBudget(device, pool.options.overflow, core, pool.budgets)
            )
        parent = (pool.id, self.budget(device).core) if pool else (0,)
        budget = Budget(device, owner.options, _core.PoolCore(device, *parent))
        return owner.budgets.setdefault(device, budget)

    def _overflow_budget(self, device: int) -> Budget:
        budgets, core = self.overflow_budgets, _core.PoolCore(device, 0)
        return budgets.setdefault(device, HostBudget(device, self.options.overflow, core, budgets))

    def count_old_pools(self, device: int) -> None:
        """Update the bytes that the replaced pools hold. They only shrink, so a stale figure is
        safe. The device must be current."""
        if self.old_pools:
            self.budget(device).older_bytes = self.old_pools.held_bytes()

    def settle_limit(self, device: int) -> Budget:
        """Return the overall budget, which on first use inherits the replaced pools' limit.

        Reading that limit starts CUDA, so it is put off until now. The device must be current.
        """
        budget = self.budget(device)
        if self.old_pools and not budget.limit_is_settled:
            budget.set_limit(self.old_pools.limit() or budget.given_limit)
        return budget

    def pools_on(self, device: int) -> list[DevicePool]:
        """Return a copy, since another thread or a finalizer may add or remove a pool."""
        return list(self.device_pools.get(device, {}).values())

    def watched(self, device: int) -> dict[DevicePool, None]:
        return self._watched.setdefault(device, {})

    def parts_of(self, pool: PoolState) -> list[DevicePool]:
        """List the pool's part on each device that has one."""
        return [part for pools in list(self.device_pools.values()) if (part := pools.get(pool))]

    def overflow_bytes(self, device: int, pool: PoolState | None) -> int:
        budgets = self.overflow_budgets if not pool else pool.overflow and pool.overflow.budgets
        return budgets[device].core.in_use if budgets and device in budgets else 0

    def device_pool(self, pool: PoolState, device: Device) -> DevicePool:
        """Return the pool's part on the device, made if need be. It needs `device.locked()`."""
        pools = self.device_pools.setdefault(device.index, {})
        if pool not in pools:
            overall = self.settle_limit(device.index)
            self.count_old_pools(device.index)
            overall = self._overflow_budget(device.index) if pool.is_overflow else overall
            budgets = self.budget(device.index, pool), overall
            budgets[0].set_closed(pool.closed)
            budgets[1].set_closed(self.closed)
            made = DevicePool(pool.name, pool.options, pool.routes, device, budgets, self.raw)
            pools.setdefault(pool, made)
            if pool.closed or pool.options.max_cache is not None:
                self.watched(device.index)[pools[pool]] = None
        return pools[pool]
