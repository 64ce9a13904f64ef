"""Named pools."""

import functools
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from .. import _core
from .._inspect.stats import MemoryStats, pool_stats, up_to_date_heaps
from .._options import parse_options
from .._pools import lifetime, release
from .._pools.heap import Heap
from .._pools.ledger import Ledger
from .._pools.pool import PoolState, lock
from .arguments import device_index
from .cupy_methods import CuPyPoolMethods
from .installation import installed, installed_or_none, warn_if_displaced

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Pool(CuPyPoolMethods):
    """A named pool, from `mempool()`. It serves whichever device is current.

    As a context or a decorator, it serves the thread that entered it and the tasks started inside.
    It can be entered any number of times, by any number of threads.
    """

    __module__ = "allocator"

    def __init__(self, state: PoolState) -> None:
        self._state = state
        self.malloc = _core.Malloc(self, state.router)

    @property
    def name(self) -> str:
        return self._state.name

    @property
    def closed(self) -> bool:
        return self._state.closed

    def stats(self, device: object = None) -> MemoryStats:
        self._state.require_open()
        return pool_stats(self._state, device_index(device))

    def trim(self) -> None:
        """Give back its idle memory on every device, except where a capture is open."""
        self._state.require_open()
        for heap in list(self._state.heaps.values()):
            release.release_idle(heap.device, [heap])

    def close(self) -> None:
        """Free its name and its idle memory. Its live arrays stay valid."""
        state = self._state
        if state is state.allocator.default:
            raise RuntimeError("the default pool cannot be closed; call uninstall()")
        if state.scopes and not state.closed:
            raise RuntimeError(
                f"the pool {self.name!r} cannot be closed while a context has it open"
            )
        lifetime.close_pool(state)

    def __enter__(self) -> "Pool":
        if installed_or_none() is not self._state.allocator:
            raise RuntimeError(
                f"the pool {self.name!r} is closed, since its allocator is not installed"
            )
        warn_if_displaced()
        self._state.enter()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._state.exit()

    def __call__(self, function: _Function) -> _Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "a pool cannot decorate a generator, whose body runs after the call has returned; "
                "use `with pool:` between its yields"
            )

        async def awaiting(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return await function(*arguments, **keywords)

        def calling(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        wrapper = awaiting if inspect.iscoroutinefunction(function) else calling
        return cast("_Function", functools.wraps(function)(wrapper))

    def __repr__(self) -> str:
        return f"<allocator.Pool {self.name!r}{' (closed)' * self.closed}>"

    def _heaps(self, device: int) -> list[Heap]:
        self._state.require_open()
        heaps = up_to_date_heaps(self._state.allocator, device)
        return [heap for heap in heaps if heap.pool is self._state]

    def _ledger(self, device: int) -> Ledger:
        self._state.require_open()
        return self._state.ledger(device)


def mempool(name: str, **options: object) -> Pool:
    """Get or create the pool of that name. It takes the options of `install()`.

    Its `limit` and `max_cache` are its own, and the overall ones bind it too.
    """
    allocator = installed("mempool()")
    if not isinstance(name, str):
        raise TypeError(f"a pool's name must be a string, not {name!r}")
    if not name:
        raise ValueError("a pool's name cannot be empty")
    given = parse_options(options)
    warn_if_displaced()
    return _public(allocator.named_pool(name, given))


def pools() -> dict[str, Pool]:
    """The open named pools, by name."""
    allocator = installed_or_none()
    named = dict(allocator.named) if allocator else {}
    return {name: _public(state) for name, state in named.items()}


def existing_pool(pool: object, caller: str) -> PoolState:
    if isinstance(pool, Pool):
        pool._state.require_open()
        return pool._state
    if not isinstance(pool, str):
        raise TypeError(f"pool must be a name or a Pool, not {pool!r}")
    allocator = installed(caller)
    known = {allocator.default.name: allocator.default, **allocator.named}
    if pool not in known:
        raise ValueError(f"there is no pool {pool!r}; the pools are {', '.join(map(repr, known))}")
    return known[pool]


def _public(state: PoolState) -> Pool:
    with lock():
        if state.public is None:
            state.public = Pool(state)
        return cast("Pool", state.public)
