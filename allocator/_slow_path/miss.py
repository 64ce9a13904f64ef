"""A cache miss: use what is idle, give back what is useless, and only then grow.

A request that can grow waits for no other stream. It may wait once for its own, up to `max_wait`.
"""

from .. import _core
from .._cuda.streams import Place
from .._device import deferred, waiting
from .._device.filters import ANY_TIME, FENCEABLE, PASSED
from .._policy.release import is_negligible
from .._pools import contexts
from .._pools.pool import Allocator, PoolState
from .._stores.extents import EVERYTHING, total
from .._stores.protocol import Plan
from . import explanation, no_room, recovery, reserve, temporaries
from .reclaim import HowHard, can_release_unasked, reclaim
from .request import GrowthHook, Request
from .trim import trim

# A closed pool's segment is taken over by a request that fills at least this share of it.
_LEAST_FILLED = 1 / 4
# A pool counts as drained when this share of its peak is all that is left.
_DRAINED = 1 / 64


class _WorthWaiting(Exception):
    """Raised to leave the lock and wait for the request's stream, after which much can go back."""


def serve(
    allocator: Allocator, pool: PoolState, size: int, place: Place, hook: GrowthHook
) -> _core.Block | None:
    """Serve a request or raise. A request for zero bytes gets None."""
    request, block = Request(allocator, pool, size, place, hook), None
    device = request.device
    deferred.process_frees()
    try:
        with device.locked():
            request.begin()
            if size > _core.HEAP_SIZE_MAX:
                raise explanation.out_of_memory(request, recovery.Attempts(hopeless=True))
            if size == 0:
                return None
            block = _from_cache(request) or _from_device(request)
    except _WorthWaiting:
        with request.waiting():
            waiting.wait_for_own(device, place.stream, pool.options.max_wait)
        with device.locked():
            device.process_events()
            block = _from_cache(request) or _from_device(request)
    had_room, block = bool(block), block or no_room.recover_or_explain(request)
    core = request.pool.core
    if request.is_change:
        core.note_change()
    if _is_tight(request, had_room):
        core.start_over_below = int(core.peak_demand * _DRAINED)
    trim(device, just_found_busy=bool(device.found))
    return block


def _is_tight(request: Request, had_room: bool) -> bool:
    """Whether CuPy's pool would have had to empty its cache. A job that only just fitted may not
    fit among the segments that it leaves behind, so its next run starts with an empty cache."""
    pool = request.pool
    is_full = not had_room or pool.core.floor > pool.capacity
    return is_full and pool.releases_unasked and pool.store.release_waits


def _from_cache(request: Request) -> _core.Block | None:
    pool, core = request.pool, request.pool.core
    if pool.overall.core.cached or core.pending or request.capture:
        request.fence()
    if core.allocated < core.start_over_below:
        _consider_waiting(request, core.idle)
        reclaim(pool, EVERYTHING, HowHard.UNASKED)
        pool.start_over()
        request.is_change = True
    if core.reserve and (block := request.take(limit_waste=True) or reserve.serve(request)):
        return block
    return request.take(request.usable(), limit_waste=True) or _from_other_pools(request)


def _from_other_pools(request: Request) -> _core.Block | None:
    """Take over an idle segment of a closed pool, or in a capture also of an enclosing pool.

    An expandable pool takes none that came from cudaMalloc, since that could never be paused.
    """
    pool, allocator = request.pool, request.allocator
    if request.capture:
        around, most = (allocator.default.routes, *contexts.of_caller()), EVERYTHING
        donors = [each for each in request.siblings() if each.routes in around or each.closed]
    else:
        most = int(max(request.rounded, _core.HEAP_PAGE) / _LEAST_FILLED)
        donors = [
            each
            for each in list(allocator.watched(pool.device.index))
            if each.closed and each is not pool
        ]
    donors = [
        each
        for each in donors
        if each.core.idle and each.options.expandable >= pool.options.expandable
    ]
    return request.adopt(request.usable(), donors, most) if donors else None


def _consider_waiting(request: Request, gain: int) -> None:
    pool = request.pool
    if not pool.options.max_wait or request.waited or is_negligible(gain, pool.core.reserved):
        return
    if pool.store.release_waits and waiting.may_wait_for_own(pool.device):
        raise _WorthWaiting


def _from_device(request: Request) -> _core.Block | None:
    pool = request.pool
    if (allowed := pool.options.max_fragments) is not None:
        figures = _core.measure(pool.core, (pool.core,))
        if figures["fragments"] > allowed:
            raise explanation.fragmentation(request, figures)
    if request.rounded > recovery.most_possible(request):
        return None
    if request.capture and (block := temporaries.borrow_if_room_is_short(request)):
        return block
    plan = request.plan()
    if request.spare_until != ANY_TIME and not request.can_afford(plan.preferred):
        request.is_costly = True
        plan = request.plan()
    surplus = _release_before_growing(request, plan) if pool.core.idle else 0
    if (surplus or plan.preferred > request.arena.credit(request.rounded)) and (
        block := request.take()
    ):
        return block  # It may waste much of a segment, but so would CuPy's pool.
    block = request.grow(plan, surplus=surplus)
    if block and surplus:
        request.allocator.watched(pool.device.index)[pool] = None
    return block


def _release_before_growing(request: Request, plan: Plan) -> int:
    """Give back idle memory, none of which could serve the request, to stay under the watermark.

    Returns how much of it must wait for a busy device.
    """
    pool, stale = request.pool, request.spare_until
    excess = min(plan.preferred - request.allowance, pool.core.idle)
    if excess <= 0 or not plan.preferred or request.place.capture:
        return 0
    if pool.options.fail_on_cache_limit_hit and recovery.shortfall(request, plan) > 0:
        return 0  # so that recovery can raise with nothing released
    excess -= reclaim(pool, excess, HowHard.UNASKED, PASSED._replace(freed_by=stale), plan.spares)
    if excess <= 0 or (can_release_unasked(pool) and not pool.device.found):
        return 0
    surplus = min(
        excess, total(plan.spares(pool.store.idle(FENCEABLE._replace(freed_by=stale), excess)))
    )
    _consider_waiting(request, surplus)
    return 0 if is_negligible(surplus, pool.core.reserved) else surplus
