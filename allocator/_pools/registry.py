"""The allocators of the process: those that are open, or still have memory."""

import os
from collections.abc import Callable
from typing import Protocol

from .. import _core
from .budget import Budget
from .device_pool import DevicePool, PinnedPool
from .pool import Allocator

# Guards names, contexts and installation. It is never held while waiting for anything.
lock = _core.Lock()
# Called with True when an allocator is registered, and with False when the last is gone
listeners: list[Callable[[bool], None]] = []


class ClientCache(Protocol):
    """What a library keeps for the calling thread on the current device, and can make again."""

    def addresses(self) -> list[int]:
        """List the blocks that dropping it would free."""

    def drop(self) -> None: ...


client_caches: list[ClientCache] = []
pinned_pools: list[PinnedPool] = []  # the pools that are open, or still have memory
_allocators: dict[Allocator, None] = {}


def allocators() -> list[Allocator]:
    return list(_allocators)


def pools_on(device: int) -> list[DevicePool]:
    return [pool for allocator in allocators() for pool in allocator.pools_on(device)]


def overall_budgets(device: int) -> list[Budget]:
    """Return the overall budget of each allocator that has pools on the device."""
    return [each.budget(device) for each in allocators() if each.device_pools.get(device)]


def remember(allocator: Allocator) -> None:
    if allocator not in _allocators:
        with lock:
            # Register it before telling the listeners, since another allocator's finalizer may run
            # at any point and must not find the registry empty.
            _allocators[allocator] = None
            for listener in listeners:
                listener(True)


def forget_if_spent(allocator: Allocator) -> None:
    with lock:
        spent = allocator.closed and not any(list(allocator.device_pools.values()))
        if spent and _allocators.pop(allocator, True) is None and not _allocators:
            for listener in listeners:
                listener(False)


def _after_fork() -> None:
    global lock
    lock = _core.Lock()


os.register_at_fork(after_in_child=_after_fork)
