"""Making a CachingPool CuPy's default, and undoing that."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._clients.cupy import defaults
from .._clients.cupy.old_pools import CuPyPools
from .._cuda.cupy import cupy
from .._device.device import devices_in_use
from .._options import PinnedOptions, choose_pinning, over_backing, parse_options, take_pinned
from .._pools import registry
from .._pools.pool import Allocator
from .._slow_path import emptying, lifetime
from .._stores.backings import RawAllocator

if TYPE_CHECKING:
    from .._clients.cupy.pinned import CachingPinnedPool
    from .caching_pool import CachingPool


@dataclass
class _Installation:
    pool: "CachingPool"
    previous_pool: Any
    previous_malloc: Any
    pinning: PinnedOptions
    pinned_pool: "CachingPinnedPool | None" = None
    warned: bool = False


# Each of these is called with every newly installed allocator.
listeners: list[Callable[[Allocator], None]] = []

_current: _Installation | None = None
_latest: list[Allocator] = []
# The flags of `python -m allocator run`, while its installation is the only one so far.
_launcher_options: dict[str, Any] | None = None


def install(*, allocator: RawAllocator | None = None, **options: object) -> "CachingPool":
    """Make a new `CachingPool` CuPy's allocator for the whole process, and return it.

    Calling it again returns the same pool, and raises `ValueError` if the options conflict. It does
    not start CUDA, unless `managed` or `overflow` is given.

    A size is a number of bytes or text such as "2GiB". A size on the device may also be a share of
    it, such as 0.8 or "80%". Options that are not given here are read from CUPY_ALLOCATOR_CONF.

    limit: The most memory to hold on each device. By default the old pool's limit carries over.
    max_cache: The most idle memory to keep. By default there is no maximum.
    reserve: Memory that the pool takes from the driver up front and keeps. The default is 0.
    expandable: Use pages that can be remapped, which reduces fragmentation. Off by default.
    overflow: Host memory for requests that do not fit on the device. The default is 0.
    managed: Use CUDA managed memory. Off by default.
    max_wait: Seconds that a request may wait for its own stream. The default is 0.25.
    release_before_grow: Give back idle memory rather than grow to a new peak. On by default.
    share_streams: Let streams borrow each other's cache. On by default.
    fail_on_cache_limit_hit: Raise `CacheLimitError` if a request fits only by releasing cache. Off
        by default.
    max_fragments: Raise `FragmentationError` if a pool with more free pieces than this must grow.
        By default there is no maximum.
    pinned: Serve pinned host memory too, unless the program has set a pinned allocator of its own.
        On by default.
    pinned_limit: The most pinned host memory to hold. By default there is no limit.
    debug: Detect writes outside arrays and to freed ones; see `verify()`. Off by default.
    allocator: A function that supplies the pool's memory, as for `cupy.cuda.MemoryPool`.
    """
    from .caching_pool import CachingPool

    global _current
    _require_no_override("install")
    options = _over_launcher_options(allocator, parse_options(options, for_install=True))
    pinning = take_pinned(options)
    with registry.lock:
        if _current:
            state = _current.pool._allocator
            state.options.require_same(options, "the allocator is already installed")
            _current.pinning.require_same(pinning, "the allocator is already installed")
            if allocator is not None and allocator != state.raw:
                raise ValueError("the allocator is already installed with another backing")
            _make_default(_current)
            return _current.pool

        chosen = choose_pinning(pinning)
        pool = CachingPool(allocator, **options)
        installation = _Installation(pool, defaults.pool(), defaults.global_malloc(), chosen)
        if chosen.pinned:
            from .._clients.cupy.pinned import CachingPinnedPool

            installation.pinned_pool = CachingPinnedPool(chosen.pinned_limit)
            pool._allocator.pinned = installation.pinned_pool.state
        active = getattr(installation.previous_malloc, "__self__", None)
        replaced = [
            old
            for old in dict.fromkeys((active, installation.previous_pool))
            if isinstance(old, cupy.cuda.MemoryPool)
        ]
        pool._allocator.old_pools = CuPyPools(
            [old for old in replaced if not isinstance(old, CachingPool)],
            replaced[0] if replaced and not pool._limit_was_given else None,
        )
        _make_default(installation)
        _current = installation
        _latest[:] = [pool._allocator]
        for listener in listeners:
            listener(pool._allocator)
    for device in devices_in_use():
        emptying.empty_replaced_pools(pool._allocator, device)
    return pool


def install_for_launcher(options: dict[str, Any]) -> None:
    global _launcher_options
    install(**options)
    _launcher_options = options


def _over_launcher_options(raw: RawAllocator | None, options: dict[str, Any]) -> dict[str, Any]:
    """Options from code outrank flags, so the program's own first call replaces the launcher's."""
    global _launcher_options
    flags, _launcher_options = _launcher_options, None
    if flags is None:
        return options
    if current := _current:
        in_force = vars(current.pool._allocator.options) | vars(current.pinning)
        if raw is not None or in_force | options != in_force:
            uninstall()
    return flags | over_backing(options)


def uninstall() -> None:
    """Put back the allocator that `install()` replaced. Live arrays stay valid."""
    global _current
    with registry.lock:
        if _current is None:
            return
        _require_no_override("uninstall")
        pool = _current.pool
        if defaults.global_malloc() == pool.malloc:
            cupy.cuda.set_allocator(_current.previous_malloc)
        if defaults.pool() is pool:
            defaults.set_pool(_current.previous_pool)
        if pinned_pool := _current.pinned_pool:
            pinned_pool.restore_previous()
        _current = None
    if pinned_pool:
        pinned_pool.free_all_blocks()
    lifetime.close(pool._allocator)


def is_installed() -> bool:
    """Return whether this is CuPy's allocator now. It is not if other code has set another."""
    current = _current
    return current is not None and bool(defaults.global_malloc() == current.pool.malloc)


def installed_or_none() -> Allocator | None:
    current = _current
    return current.pool._allocator if current else None


def last_installed() -> Allocator:
    """Return the allocator that was installed last, even if it has been uninstalled since."""
    return _latest[0]


def installed(caller: str) -> Allocator:
    state = installed_or_none()
    if state is None:
        raise RuntimeError(f"{caller} needs the allocator, which is not installed: call install()")
    return state


def warn_if_displaced() -> None:
    current = _current
    if current and not current.warned and not is_installed():
        current.warned = True
        warnings.warn(
            f"other code has replaced the allocator with {defaults.global_malloc()!r}, so pools "
            "and graph protection apply only to requests that it passes on to this one, if any; "
            "call allocator.install() again to put it back",
            RuntimeWarning,
            stacklevel=3,
        )


def _make_default(installation: _Installation) -> None:
    cupy.cuda.set_allocator(installation.pool.malloc)
    defaults.set_pool(installation.pool)
    if installation.pinned_pool:
        installation.pinned_pool.make_default()


def _require_no_override(caller: str) -> None:
    if defaults.is_overridden():
        raise RuntimeError(f"{caller}() cannot be called inside cupy.cuda.using_allocator()")
