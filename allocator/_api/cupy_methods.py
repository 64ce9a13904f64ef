"""The methods of `cupy.cuda.MemoryPool`, for an allocator and for one of its pools alike."""

import numbers
import warnings
from typing import Any

from .. import _core
from .._clients.cupy import streams
from .._cuda import driver
from .._cuda.streams import key_of
from .._device.device import devices_in_use, get_device, is_dormant
from .._inspect.stats import bring_up_to_date
from .._pools.budget import Budget
from .._pools.device_pool import DevicePool
from .._pools.pool import Allocator, PoolState
from .._sizes import Size, parse_size
from .._slow_path import emptying


def current_device() -> int:
    return 0 if is_dormant() else driver.current_device()


class CuPyPoolMethods:
    """Methods shared by `CachingPool` and `Pool`. As in CuPy, they act on the current device."""

    _allocator: Allocator
    _state: PoolState | None = None  # None stands for all of the allocator's pools

    def _budget(self) -> Budget:
        if self._state:
            self._state.require_open()
        bring_up_to_date(device := current_device())
        return self._allocator.budget(device, self._state)

    def _pools(self) -> list[DevicePool]:
        budget = self._budget()
        pools = self._allocator.pools_on(budget.device)
        return [pool for pool in pools if budget in (pool.budget, pool.overall)]

    def used_bytes(self) -> int:
        """Return the bytes in use on the current device.

        This counts live arrays, freed ones that a stream may still be using, and memory that is
        held for graphs.
        """
        return self._budget().core.in_use

    def free_bytes(self) -> int:
        """Return the bytes that are cached for reuse on the current device."""
        return self._budget().core.cached

    def total_bytes(self) -> int:
        """Return the bytes held from the driver on the current device, used or cached."""
        return self._budget().core.reserved

    def n_free_blocks(self) -> int:
        """Return the number of cached blocks on the current device."""
        cores = tuple(pool.core for pool in self._pools())
        return _core.measure(self._budget().core, cores)["free_blocks"]

    def free_all_blocks(self, stream: Any = None) -> None:
        """Give the current device's idle memory back to the driver, or only that of `stream`.

        It may wait for the device. During a capture it does nothing.
        """
        key = None if stream is None else key_of(stream.ptr or streams.default_stream())
        index, pools = current_device(), self._pools()
        if not self._state:
            pools = self._allocator.pools_on(index)  # This includes the overflow pools.
        old_pools = None if self._state or stream is not None else self._allocator.old_pools
        if pools or (old_pools and any(device.index == index for device in devices_in_use())):
            emptying.empty(get_device(index), pools, stream=key, old_pools=old_pools)

    def free_all_free(self) -> None:
        """Call `free_all_blocks()`. This name is deprecated, as it is in CuPy."""
        warnings.warn(
            "free_all_free is deprecated. Use free_all_blocks instead.",
            DeprecationWarning,
            stacklevel=2,
        )
        self.free_all_blocks()

    def set_limit(self, size: int | str | None = None, fraction: float | None = None) -> None:
        """Limit the memory that the pool may hold on the current device.

        Give either `size`, in bytes or as text such as "2GiB", or `fraction`, a share of the device
        from 0 to 1. Giving neither, or 0, removes the limit.
        """
        limit = _limit_from(size, fraction)
        self._budget().set_limit(limit)
        for pool in self._pools():
            pool.raise_watermark(pool.core.reserved)

    def get_limit(self) -> int:
        """Return the limit on the current device in bytes, or 0 if there is none."""
        if not self._state:
            self._allocator.settle_limit(current_device())
        return self._budget().limit


def _limit_from(size: object, fraction: object) -> Size:
    if size is not None and fraction is not None:
        raise ValueError("size and fraction cannot be specified at one time")
    if fraction is not None:
        if not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) <= 1:
            raise ValueError(f"memory limit fraction out of range: {fraction!r}")
        return parse_size(float(fraction), "fraction")
    if isinstance(size, numbers.Real):  # CuPy takes any number as bytes, such as 0.9 * total
        if not 0 <= float(size) < 2**64:
            raise ValueError(f"memory limit size out of range: {size!r}")
        return int(size)  # type: ignore[call-overload, no-any-return]
    return 0 if size is None else parse_size(size, "size")
