"""Segments of CUDA managed memory, which may outgrow the device."""

from collections.abc import Callable
from functools import partial

from .. import _core
from .._cuda import managed
from .._device.device import Device
from . import backings
from . import segment_sizes as sizes
from .backings import Allocation
from .protocol import Need
from .segments import Segments


class ManagedSegments(Segments):
    """With `on_host` the segments stay in host memory, so they evict nothing from the device, and
    kernels read them over the bus."""

    def __init__(
        self, core: _core.PoolCore, device: Device, room: Callable[[], int], on_host: bool
    ) -> None:
        self._on_host = on_host
        allocate = partial(_on_host, device) if on_host else backings.managed
        super().__init__(core, allocate, room, device.discarded, is_native=False)

    def _size_for(self, need: Need) -> int:
        return sizes.unpadded_size(need.size, True) if self._on_host else super()._size_for(need)


def _on_host(device: Device, size: int) -> Allocation:
    allocation = backings.managed(size)
    try:
        managed.keep_on_host(allocation.address, size, device.index)
    except BaseException:
        device.discarded.append(allocation)  # A capture may be open.
        del allocation
        raise
    return allocation
