"""Intercepting CuPy's copies between arrays, and its calls that enable peer access.

This starts only once a pool has been paused, or some device cannot access another's pages.
"""

import functools
import os

from ... import _core
from ..._cuda import access, driver
from ..._cuda.cupy import cupy, runtime
from ..._device.device import get_device
from ..._graphs import pausing
from . import private

_lacks_peers = False


def watch_peers(left_out: set[int]) -> None:
    global _lacks_peers
    _lacks_peers = True
    if not start() and any(map(driver.has_context, left_out)):
        raise RuntimeError(
            f"with CuPy {cupy.__version__}, expandable memory cannot be copied between devices "
            "that lack peer access: use expandable=False, or one device in each process"
        )


@functools.cache
def start() -> bool:
    capsules = (private.parts().enable_peer and private.parts().c_runtime) or {}
    routes = (  # in the order of csrc/clients/cupy_peers.c
        (cupy.cuda.memory, "memcpy", _copy),
        (cupy.cuda.memory, "memcpyAsync", _copy_async),
        (cupy.cuda.device, "_deviceEnsurePeerAccess", _enable_peer),
    )
    return all(
        _core.cupy_reroute(index, os.fsencode(caller.__file__), capsules.get(name), handler)
        for index, (caller, name, handler) in enumerate(routes)
    )


def _peer_ends(dst: int, src: int) -> tuple[int, int, int, int] | None:
    """Return each address with its device if the copy must be a peer copy, and otherwise None.
    Raise if either address is in a paused pool."""
    for address in (dst, src) if pausing.halted else ():
        if name := pausing.halted.get(_core.pool_id_at(address)):
            raise pausing.paused_array_error(name)
    if not _lacks_peers:
        return None
    to, source = (runtime.pointerGetAttributes(address).device for address in (dst, src))
    users = {to, source, runtime.getDevice()}
    if min(users) < 0:  # One end is on the host.
        return None
    is_closed = access.is_closed_to(users, to, dst) or access.is_closed_to(users, source, src)
    return (dst, to, src, source) if is_closed else None


def _copy(dst: int, src: int, size: int) -> None:
    if ends := _peer_ends(dst, src):
        runtime.memcpyPeer(*ends, size)
    else:
        runtime.memcpy(dst, src, size, runtime.memcpyDefault)


def _copy_async(dst: int, src: int, size: int, stream: int) -> None:
    if ends := _peer_ends(dst, src):
        runtime.memcpyPeerAsync(*ends, size, stream)
    else:
        runtime.memcpyAsync(dst, src, size, runtime.memcpyDefault, stream)


def _enable_peer(owner: int) -> None:
    """CuPy calls this before each kernel that reads another device's array."""
    private.parts().enable_peer(owner)
    if _lacks_peers and (user := runtime.getDevice()) not in access.users_of(owner):
        with get_device(owner).locked():
            access.admit(owner, user)
