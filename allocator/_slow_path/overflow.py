"""A request for which recovery has found no room goes to the host, if its pool allows that.

Each pool overflows into a pool of its own, which no context can enter. So what is freed there is
used again only by another request that does not fit.
"""

import warnings

from .. import _core
from .._options import Options
from .._pools import registry
from .._pools.pool import Allocator, PoolState
from .._sizes import format_bytes
from . import recovery
from .request import Request


def serve(failed: Request) -> _core.Block | None:
    allocator, state = failed.allocator, failed.state
    if failed.purpose or failed.rounded > state.options.overflow:
        return None
    is_first = not any(each.core.served for each in list(allocator.overflow_budgets.values()))
    request = Request(
        allocator, _pool_for(allocator, state), failed.size, failed.place, failed.hook
    )
    with request.device.locked():
        request.begin()
        request.fence()
        block = request.take(request.usable(), limit_waste=True) or request.grow()
    block = block or recovery.make_room_without_collecting(request)
    if block and is_first:
        warnings.warn(
            f"{format_bytes(failed.size)} did not fit on device {failed.place.device}, and is in "
            "host memory, where kernels read it far more slowly; see overflow_bytes in the stats",
            RuntimeWarning,
            stacklevel=2,
        )
    return block


def _pool_for(allocator: Allocator, state: PoolState) -> PoolState:
    with registry.lock:
        if not state.overflow:
            options = Options(managed=True, overflow=state.options.overflow, max_wait=0)
            state.overflow = made = PoolState(f"{state.name} (overflow)", options, is_overflow=True)
            allocator.pool_names[made.id] = made.name
        return state.overflow
