"""The open `with pool:` contexts. This module identifies a pool by its `Routes`."""

from collections.abc import Iterator

from .. import _core
from . import registry
from .pool import Allocator, PoolState

_ANY_THREAD = None

# The entries that are still open, oldest first, by pool and thread
_open: dict[tuple[_core.Routes, int | None], dict[_core.Scope, None]] = {}


def enter(pool: _core.Routes, instead_of: _core.Routes) -> None:
    scope = _core.Scope(pool, instead_of, next(_inherited(), None))
    with registry.lock:
        for thread in _ANY_THREAD, scope.thread:
            _open.setdefault((pool, thread), {})[scope] = None
    _core.set_scope(scope)


def leave(pool: _core.Routes) -> bool:
    """Close the pool's innermost context, and return False if it has none open.

    Generators can leave contexts out of order, and even from another task or thread.
    """
    scope = next((scope for scope in _own() if scope.pool is pool), None)
    with registry.lock:
        if scope is None:
            entered = _open.get((pool, _core.thread_serial())) or _open.get((pool, _ANY_THREAD))
            if not entered:
                return False
            scope, _ = entered.popitem()
        scope.close()
        for key in (pool, scope.thread), (pool, _ANY_THREAD):
            _open.get(key, {}).pop(scope, None)
            if not _open.get(key):
                _open.pop(key, None)
    _core.set_scope(next(_inherited(), None))
    return True


def is_open(pool: _core.Routes) -> bool:
    """Say whether any thread has a context of that pool open."""
    return (pool, _ANY_THREAD) in _open


def of_caller() -> list[_core.Routes]:
    """The pools whose contexts apply to the caller, innermost first."""
    return [scope.pool for scope in _own()]


def pool_of_caller(allocator: Allocator) -> PoolState:
    innermost = next(_own(), None)
    named = list(allocator.named.values()) if innermost else []
    return next((p for p in named if innermost and p.routes is innermost.pool), allocator.default)


def _inherited() -> Iterator[_core.Scope]:
    scope = _core.scope_variable.get(None)
    while scope:
        if scope.open:
            yield scope
        scope = scope.step_out()


def _own() -> Iterator[_core.Scope]:
    thread = _core.thread_serial()
    return (scope for scope in _inherited() if scope.thread == thread)
