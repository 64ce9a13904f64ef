"""Managed memory: whether it can exceed the device, and where it should lie."""

import ctypes
import functools
import os
from typing import Any

from . import driver
from .libraries import bindings, simulator

_CONCURRENT_MANAGED_ACCESS = 89
_PREFERRED_LOCATION, _ACCESSED_BY = 3, 5
_CPU = -1


def require_oversubscription(option: str) -> None:
    """Raise unless managed memory can exceed every device. It starts CUDA, but no context."""
    driver.start()
    attribute = bindings.CUdevice_attribute(_CONCURRENT_MANAGED_ACCESS)
    for device in range(driver.device_count()):
        if not driver.call(bindings.cuDeviceGetAttribute, attribute, device):
            raise RuntimeError(
                f"{option} needs managed memory that can exceed the device, and device {device} "
                "lacks it (concurrentManagedAccess is 0, as on Windows, WSL2 and some Jetsons)"
            )


def host_bytes() -> int:
    if simulated := simulator():
        return int(simulated.host_bytes)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def _advise() -> Any:
    """Return `cuMemAdvise` with CUDA 12's signature, which later drivers still have. The signature
    in cuda-bindings depends on its version."""
    signature = ctypes.c_int, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_int, ctypes.c_int
    return ctypes.CFUNCTYPE(*signature)(driver.entry_point("cuMemAdvise"))


def keep_on_host(address: int, size: int, device: int) -> None:
    driver.check(_advise()(address, size, _PREFERRED_LOCATION, _CPU))
    driver.check(_advise()(address, size, _ACCESSED_BY, device))
