"""Which devices may touch mapped memory. Enabling peer access does not cover it."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from .driver import NOT_READY, OUT_OF_MEMORY, call, check, device_count, has_context, status_of
from .libraries import bindings

_TOO_MANY_PEERS = 711
_RETRY_SECONDS = 0, 0.001, 0.004, 0.016

# The size of each mapping, by device and then by address.
mapped: defaultdict[int, dict[int, int]] = defaultdict(dict)
# After a grant that leaves devices out, each of these is called with the set of those devices.
listeners: list[Callable[[set[int]], None]] = []


def locate(location: Any, device: int) -> None:
    location.type = bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = device


@functools.cache
def users_of(owner: int) -> set[int]:
    """Return the devices that may access all of the owner's mappings. These are the owner and every
    possible peer, less any that the driver has refused."""
    others = set(range(device_count())) - {owner}
    return {owner, *(each for each in others if call(bindings.cuDeviceCanAccessPeer, each, owner))}


def grant(owner: int, address: int, size: int) -> None:
    users = users_of(owner)
    if not _has_room_for(users.copy(), address, size):
        # Without an NVSwitch a device has eight peers at most, so those in use come first.
        _set_access([owner], address, size)
        for peer in sorted(users - {owner}):
            if not (has_context(peer) and _has_room_for([peer], address, size)):
                users.discard(peer)
    if left_out := set(range(device_count())) - users:
        for listener in listeners:
            listener(left_out)


def admit(owner: int, user: int) -> None:
    """Give access to a peer that was left out. No mapping of the owner's may change meanwhile."""
    if user not in users_of(owner):
        for address, size in mapped[owner].copy().items():
            _set_access([user], address, size)
        users_of(owner).add(user)


def is_closed_to(users: set[int], owner: int, address: int) -> bool:
    """Whether the address is in a mapping that one of these devices may not touch."""
    return not users <= users_of(owner) and any(
        0 <= address - start < size for start, size in mapped[owner].copy().items()
    )


def _has_room_for(users: Iterable[int], address: int, size: int) -> bool:
    try:
        _set_access(users, address, size)
    except RuntimeError as error:
        if status_of(error) != _TOO_MANY_PEERS:
            raise
        return False
    return True


def _set_access(users: Iterable[int], address: int, size: int) -> None:
    """Grant access, and retry while the driver is not ready. Under WSL it stays not ready once
    memory is full, so that is reported as out of memory."""
    grants = list(map(_description, users))
    (status,) = bindings.cuMemSetAccess(address, size, grants, len(grants))
    for seconds in _RETRY_SECONDS:
        if status == NOT_READY:
            time.sleep(seconds)
            (status,) = bindings.cuMemSetAccess(address, size, grants, len(grants))
    check(OUT_OF_MEMORY if status == NOT_READY else status)


@functools.cache
def _description(user: int) -> Any:
    description = bindings.CUmemAccessDesc()
    description.flags = bindings.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    locate(description.location, user)
    return description
