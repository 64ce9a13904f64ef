"""The methods of `cupy.cuda.MemoryPool`, for an allocator and for one of its pools alike."""

import numbers
import warnings
from typing import Any

from .. import _core
from .._backing import driver
from .._pools import release
from .._pools.device import devices_in_use, get_device, is_dormant
from .._pools.heap import Heap
from .._pools.ledger import Ledger
from .._pools.pool import Allocator
from .._pools.streams import key_of
from .._sizes import Size, parse_size


def current_device() -> int:
    return 0 if is_dormant() else driver.current_device()


class CuPyPoolMethods:
    """As in CuPy, each acts on the current device."""

    def _heaps(self, device: int) -> list[Heap]:
        raise NotImplementedError

    def _ledger(self, device: int) -> Ledger:
        raise NotImplementedError

    def _replaced_others(self) -> Allocator | None:
        """The allocator, if emptying this should also empty the pools that it replaced."""
        return None

    def used_bytes(self) -> int:
        """All that cannot serve a request now: live, pending, or held for a graph."""
        return sum(heap.account.in_use for heap in self._heaps(current_device()))

    def free_bytes(self) -> int:
        return sum(heap.account.cached for heap in self._heaps(current_device()))

    def total_bytes(self) -> int:
        return sum(heap.account.reserved for heap in self._heaps(current_device()))

    def n_free_blocks(self) -> int:
        accounts = [heap.account for heap in self._heaps(current_device())]
        return sum(_core.measure(account, (account,))["free_blocks"] for account in accounts)

    def free_all_blocks(self, stream: Any = None) -> None:
        """Give back idle memory, or only one stream's. During a capture it does nothing."""
        key = None if stream is None else key_of(stream.ptr)
        index = current_device()
        heaps = self._heaps(index)
        replaced = self._replaced_others() if stream is None else None
        if heaps or (replaced and any(d.index == index for d in devices_in_use())):
            release.release_idle(get_device(index), heaps, stream=key, predecessors_of=replaced)

    def free_all_free(self) -> None:
        warnings.warn(
            "free_all_free is deprecated. Use free_all_blocks instead.",
            DeprecationWarning,
            stacklevel=2,
        )
        self.free_all_blocks()

    def set_limit(self, size: int | str | None = None, fraction: float | None = None) -> None:
        """Set the most bytes to reserve, or the share of the device. Neither, or 0, is no limit."""
        limit = _limit_from(size, fraction)
        self._ledger(current_device()).set_limit(limit)
        for heap in self._heaps(current_device()):
            heap.set_max_waste()

    def get_limit(self) -> int:
        return self._ledger(current_device()).limit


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
