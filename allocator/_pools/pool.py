"""An allocator, and the pools that it is made of."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from .. import _core
from .._backing import driver
from .._backing.memory import RawAllocator
from .._options import Options
from .device import Device
from .graph_memory import GraphMemory
from .heap import Heap
from .ledger import Ledger, OverallLedger

DEFAULT_POOL = "default"

_pool_ids = itertools.count(1)
_locks: dict[str, Any] = {}


def lock() -> Any:
    """Guards names, counts and installation. It is never held while waiting for anything."""
    return _locks.get("lock") or _locks.setdefault("lock", threading.RLock())


os.register_at_fork(after_in_child=_locks.clear)


class PoolState:
    def __init__(self, allocator: "Allocator", name: str, options: Options) -> None:
        self.allocator = allocator
        self.name = name
        self.options = options
        with lock():
            self.id = next(_pool_ids)
        self.closed = False
        self.public: object = None  # the Pool that users hold
        self.routes: dict[tuple[int, int, int], _core.Arena] = {}
        self.router = _core.Router(self.routes, self._miss)
        self.heaps: dict[int, Heap] = {}
        self.scopes: list[_core.Scope] = []
        self.shared_graphs: dict[int, GraphMemory] = {}
        self._ledgers: dict[int, Ledger] = {}
        allocator.pool_names[self.id] = name

    def _miss(self, size: Any) -> Any:
        return self.allocator.on_miss(self, size)

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError(f"the pool {self.name!r} is closed")

    def ledger(self, device: int) -> Ledger:
        if device not in self._ledgers:
            ledger = Ledger(device, self.options.limit, self.options.max_cache)
            self._ledgers.setdefault(device, ledger)
        return self._ledgers[device]

    def heap(self, device: Device) -> Heap:
        """Needs the gate, with the device current."""
        if device.index not in self.heaps:
            self.allocator.settle_limit(device.index)
            heap = Heap(self, device)
            heap.account.max_cache = heap.ledger.max_cache
            if not self.allocator.closed:
                heap.overall.account.max_cache = heap.overall.max_cache
            if device.index in self.heaps:  # A finalizer has made one meanwhile.
                heap.account.disown()
            else:
                self.heaps[device.index], device.heap_set[heap] = heap, None
        return self.heaps[device.index]

    def count(self, device: int, event: str, times: int = 1) -> None:
        with lock():
            self.ledger(device).counts[event] += times
            self.allocator.ledger(device).counts[event] += times

    def enter(self) -> None:
        self.require_open()
        outer = next(_open_scopes(), None)
        scope = _core.Scope(self.router, self.allocator.default.router, outer)
        self.scopes.append(scope)
        _core.scope_variable.set(scope)

    def exit(self) -> None:
        """Generators can leave contexts out of order, and even from another task or thread."""
        thread, entered = _core.thread_serial(), self.scopes[::-1]
        candidates = itertools.chain(
            (scope for scope in own_scopes() if scope.router is self.router),
            (scope for scope in entered if scope.thread == thread),
            entered,
        )
        scope = next(candidates, None)
        if scope is None:
            raise RuntimeError(f"the pool {self.name!r} was left more often than it was entered")
        scope.open = False
        with suppress(ValueError):
            self.scopes.remove(scope)
        _core.scope_variable.set(next(_open_scopes(), None))

    @property
    def entered_by_caller(self) -> bool:
        return any(scope.router is self.router for scope in own_scopes())


def _open_scopes() -> Iterator[_core.Scope]:
    scope = _core.scope_variable.get(None)
    while scope:
        if scope.open:
            yield scope
        scope = scope.outer


def own_scopes() -> Iterator[_core.Scope]:
    """The pool contexts that apply to the caller, innermost first."""
    thread = _core.thread_serial()
    return (scope for scope in _open_scopes() if scope.thread == thread)


class Allocator:
    def __init__(
        self,
        raw: RawAllocator | None,
        options: Options,
        on_miss: Callable[[PoolState, Any], Any],
        on_heap_gone: Callable[["Allocator"], None],
    ) -> None:
        self.on_heap_gone = on_heap_gone
        self.raw = raw
        self.options = options
        self.on_miss = on_miss
        self.closed = False
        self.pool_names: dict[int, str] = {}
        self.default = PoolState(self, DEFAULT_POOL, options.for_named_pool({}))
        self.named: dict[str, PoolState] = {}
        self.oom_callbacks: dict[object, Callable[[], object]] = {}
        self.predecessors: list[Any] = []
        self.has_older_graphs: bool | None = None  # which may be using the predecessors' cache
        self.limit_source: Any = None
        self.ledgers: dict[int, OverallLedger] = {}

    def ledger(self, device: int) -> OverallLedger:
        if device not in self.ledgers:
            ledger = OverallLedger(device, self.options.limit, self.options.max_cache)
            self.ledgers.setdefault(device, ledger)
        return self.ledgers[device]

    def settle_limit(self, device: int) -> OverallLedger:
        """Inherit the current device's limit. It waits until now because asking starts CUDA."""
        ledger = self.ledger(device)
        if self.limit_source is not None and not ledger.limit_is_settled:
            driver.start()
            # CuPy reads fewer forms of CUPY_GPU_MEMORY_LIMIT than this package does.
            with driver.Relaxed(), suppress(ValueError):
                ledger.given_limit = self.limit_source.get_limit() or ledger.given_limit
            ledger.limit_is_settled = True
        return ledger

    def heaps(self, device: Device) -> list[Heap]:
        """Closed pools that still have memory are among them."""
        return [heap for heap in device.heaps if heap.pool.allocator is self]

    def pool_in_context(self) -> PoolState:
        router = self.default.router.in_context()
        named = (pool for pool in list(self.named.values()) if pool.router is router)
        return next(named, self.default)

    def named_pool(self, name: str, given: Mapping[str, Any]) -> PoolState:
        """Get or create."""
        with lock():
            pool = self.default if name == DEFAULT_POOL else self.named.get(name)
            if pool:
                pool.options.require_same(given, f"the pool {name!r} already exists")
                return pool
            options = self.options.for_named_pool(given)
            require_native_backing(options, self.raw)
            pool = self.named[name] = PoolState(self, name, options)
            return pool


def require_native_backing(options: Options, raw: RawAllocator | None) -> None:
    if options.expandable and raw is not None:
        raise ValueError("expandable=True maps its own memory, so it cannot use a custom allocator")
