"""The drop-in for `cupy.cuda.MemoryPool`."""

import weakref
from typing import Any

from .. import _core
from .._clients.cupy import binding
from .._cuda.cupy import cupy
from .._cuda.libraries import libcuda
from .._options import (
    Options,
    conf_from_environment,
    limit_from_environment,
    over_backing,
    parse_options,
    take_pinned,
)
from .._slow_path import lifetime
from .._stores.backings import RawAllocator
from .cupy_methods import CuPyPoolMethods

_MemoryPool: Any = cupy.cuda.MemoryPool


class CachingPool(CuPyPoolMethods, _MemoryPool):  # type: ignore[misc]
    """A caching allocator that can be used wherever a `cupy.cuda.MemoryPool` can.

    `install()` makes one and sets it as CuPy's default. Making one does not start CUDA, unless
    `managed` or `overflow` is given.

    `allocator` is the function that supplies the pool's memory, such as `cupy.cuda.malloc_managed`.
    The options are those of `install()`, except `pinned` and `pinned_limit`. Methods such as
    `used_bytes()` act on the current device, and cover the named pools too.
    """

    __module__ = "allocator"

    def __init__(self, allocator: RawAllocator | None = None, **options: object) -> None:
        if allocator is not None and not callable(allocator):
            raise TypeError(
                f"allocator must be a function from a size to memory, not {allocator!r}"
            )
        given, configured = parse_options(options), conf_from_environment()
        take_pinned(configured)
        if allocator is not None:
            # `allocator` outranks a kind of memory that the environment sets for the process.
            for backing in "expandable", "managed":
                configured.pop(backing, None)
        chosen = configured | over_backing(given)
        self._limit_was_given = "limit" in chosen
        if not self._limit_was_given:
            chosen["limit"] = limit_from_environment()
        libcuda()
        binding.bind()

        super().__init__(allocator)
        self._allocator = lifetime.open_allocator(allocator, Options(**chosen))
        if self._allocator.options.debug:
            from .._debug import layer

            layer.cover(self._allocator)
        weakref.finalize(self, lifetime.abandon, self._allocator).atexit = False
        self._malloc = _core.Malloc(self, self._allocator.default.routes)
        if type(self).malloc is CachingPool.malloc:
            self.__dict__["malloc"] = self._malloc  # so that `pool.malloc` is the C callable itself

    def malloc(self, size: int) -> Any:
        """Allocate `size` bytes, rounded up to a multiple of 512, and return a `MemoryPointer`."""
        return self._malloc(size)

    def __reduce__(self) -> Any:
        raise TypeError("a CachingPool holds device memory, so it cannot be pickled or copied")
