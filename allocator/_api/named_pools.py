"""Named pools."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import TracebackType
from typing import cast

from .. import _core
from .._clients.cupy.memory import cupys_errors
from .._decorating import Function, decorate
from .._device import deferred
from .._graphs import pausing
from .._inspect.stats import MemoryStats, stats_of
from .._options import parse_options
from .._pools import contexts, registry
from .._pools.pool import Allocator, PoolState
from .._slow_path import emptying, lifetime
from .arguments import device_index
from .cupy_methods import CuPyPoolMethods
from .installation import installed, installed_or_none, warn_if_displaced

# These contexts are entered around a pause, a resume and the taking of a reserve, since no
# MemoryHook is called for those.
observers: list[Callable[[], AbstractContextManager[None]]] = []


class Pool(CuPyPoolMethods):
    """A named pool, from `mempool()`. It allocates on whichever device is current.

    Use it as a context manager or a decorator. It then serves the thread that entered it, and the
    asyncio tasks started inside. It can be entered any number of times, by any number of threads.
    It also has the methods of `cupy.cuda.MemoryPool`, which cover only this pool.
    """

    __module__ = "allocator"

    _state: PoolState

    def __init__(self, allocator: Allocator, state: PoolState) -> None:
        self._allocator = allocator
        self._state = state
        self.malloc = _core.Malloc(self, state.routes)

    @property
    def name(self) -> str:
        """The name that was given to `mempool()`."""
        return self._state.name

    @property
    def closed(self) -> bool:
        """Whether the pool has been closed."""
        return self._state.closed

    def stats(self, device: object = None) -> MemoryStats:
        """Return the pool's `MemoryStats` on `device`, by default the current one."""
        self._state.require_open()
        return stats_of(self._allocator, device_index(device), self._state)

    def trim(self) -> None:
        """Give the pool's idle memory back to the driver, on every device.

        It may wait for the devices, and skips any where a capture is open.
        """
        self._state.require_open()
        for state in filter(None, (self._state, self._state.overflow)):
            for pool in self._allocator.parts_of(state):
                emptying.empty(pool.device, [pool])

    @property
    def is_paused(self) -> bool:
        """Whether the pool is paused. See `pause()`."""
        return self._state.is_paused

    def pause(self, keep: bool = True) -> None:
        """Wait for the device, and give back all of the pool's memory, but keep its addresses.

        The pool needs `expandable=True`. Live arrays are first copied to the host, unless
        `keep=False`, in which case their contents are lost. Nothing may use the pool or its arrays
        until `resume()`.
        """
        if keep not in (True, False):
            raise TypeError(f"keep must be True or False, not {keep!r}")
        self._state.require_open()
        with _observed(), self._preserving_red_zones(pause=True):
            pausing.pause(self._allocator, self._state, keep)

    def resume(self) -> None:
        """Restore a paused pool's memory, so that its arrays and graphs work as before.

        If there is no room it raises `OutOfMemoryError`. The pool then stays paused, and loses
        nothing.
        """
        with _observed(), cupys_errors(), self._preserving_red_zones(pause=False):
            pausing.resume(self._allocator, self._state)

    def _preserving_red_zones(self, pause: bool) -> AbstractContextManager[None]:
        if not self._state.options.debug:
            return nullcontext()
        from .._debug import layer

        return layer.pausing(self._state, pause)

    def close(self) -> None:
        """Close the pool, which frees its name and its idle memory. Live arrays stay valid.

        It does not wait, so on a busy device the memory goes back to the driver later, or to
        another pool. The default pool cannot be closed, nor can one whose context is open.
        """
        state = self._state
        if state is self._allocator.default:
            raise RuntimeError("the default pool cannot be closed; call uninstall()")
        if contexts.is_open(state.routes) and not state.closed:
            raise RuntimeError(
                f"the pool {self.name!r} cannot be closed while a context has it open"
            )
        for pool in self._allocator.parts_of(state):
            if deferred.quarantine:
                deferred.quarantine.give_way(pool.device)
        lifetime.close_pool(self._allocator, state)

    def __enter__(self) -> "Pool":
        if installed_or_none() is not self._allocator:
            raise RuntimeError(
                f"the pool {self.name!r} is closed, since its allocator is not installed"
            )
        warn_if_displaced()
        self._state.require_open()
        contexts.enter(self._state.routes, self._allocator.default.routes)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not contexts.leave(self._state.routes):
            raise RuntimeError(f"the pool {self.name!r} was left more often than it was entered")

    def __call__(self, function: Function) -> Function:
        return decorate(function, self, "pool", "pool")

    def __repr__(self) -> str:
        notes = " (closed)" * self.closed + " (paused)" * self.is_paused
        return f"<allocator.Pool {self.name!r}{notes}>"


def mempool(name: str, **options: object) -> Pool:
    """Return the `Pool` with this name, and create it if there is none.

    It takes the options of `install()`, except `allocator`, `debug`, `pinned` and `pinned_limit`.
    If the pool exists with other values for them, it raises `ValueError`.

    A pool has its own `limit`, `max_cache` and `reserve`, and inherits the other options. The
    overall `limit` and `max_cache` apply to it as well. Its `reserve` is taken at once on the
    current device, and on any other device when the pool is first used there.
    """
    allocator = installed("mempool()")
    if not isinstance(name, str):
        raise TypeError(f"a pool's name must be a string, not {name!r}")
    if not name:
        raise ValueError("a pool's name cannot be empty")
    given = parse_options(options)
    if given.get("debug", allocator.options.debug) != allocator.options.debug:
        raise ValueError("debug applies to all pools or to none, so give it to install()")
    warn_if_displaced()
    if not given.get("reserve"):
        return _public(allocator, lifetime.open_pool(allocator, name, given))
    with _observed(), cupys_errors():
        state = lifetime.open_reserved_pool(allocator, name, given, device_index(None))
    return _public(allocator, state)


def pools() -> dict[str, Pool]:
    """Return the named pools that have not been closed, by name."""
    allocator = installed_or_none()
    if allocator is None:
        return {}
    return {name: _public(allocator, state) for name, state in dict(allocator.named).items()}


def existing_pool(pool: object, caller: str) -> tuple[Allocator, PoolState | None]:
    """Resolve a `pool=` argument to its allocator and state. None stands for all the pools."""
    if pool is None:
        return installed(caller), None
    if isinstance(pool, Pool):
        pool._state.require_open()
        return pool._allocator, pool._state
    if not isinstance(pool, str):
        raise TypeError(f"pool must be a name or a Pool, not {pool!r}")
    allocator = installed(caller)
    known = {allocator.default.name: allocator.default, **allocator.named}
    if pool not in known:
        raise ValueError(f"there is no pool {pool!r}; the pools are {', '.join(map(repr, known))}")
    return allocator, known[pool]


@contextmanager
def _observed() -> Iterator[None]:
    with ExitStack() as stack:
        for observer in list(observers):
            stack.enter_context(observer())
        yield


def _public(allocator: Allocator, state: PoolState) -> Pool:
    with registry.lock:
        if state.public is None:
            state.public = Pool(allocator, state)
        return cast("Pool", state.public)
