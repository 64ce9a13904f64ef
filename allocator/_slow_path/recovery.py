"""Out of memory: every source in turn, searching the free lists again after each."""

import gc
import operator
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from .. import _core
from .._cuda import driver
from .._device import captures, deferred, waiting
from .._device.filters import ALL_CACHED, PASSED, BlockFilter
from .._pools import registry
from .._pools.budget import UNLIMITED
from .._pools.device_pool import DevicePool
from .._pools.pool import PoolState
from .._sizes import round_up
from .._stores.extents import EVERYTHING, find_fit, total
from .._stores.protocol import Plan
from . import temporaries
from .reclaim import HowHard, finish_work_on, reap_everywhere, reclaim
from .request import Request

# How many times to wait. Other threads may take what a wait frees, or cut it short with a capture.
_WAITS = 4

_this_thread = threading.local()


@dataclass
class Attempts:
    """What was tried, for the error to tell."""

    hopeless: bool = False
    capture_open: bool = False
    released_bytes: int = 0
    collected: bool = False
    inside_callback: bool = False
    callback_calls: int = 0
    callback_errors: list[Exception] = field(default_factory=list)


class CacheInTheWay(Exception):
    """The request fits only if cache is released, and the pool was told to fail instead."""


def most_possible(request: Request) -> int:
    """Return the largest request that could fit if everything else were freed."""
    pool = request.pool
    if pool.store.is_native:
        return pool.capacity
    return min(pool.budget.limit or UNLIMITED, pool.overall.limit or UNLIMITED)


def shortfall(request: Request, plan: Plan) -> int:
    """An estimate of how many bytes must go back before the plan fits."""
    free = driver.free_bytes() if request.pool.store.is_native else UNLIMITED
    return plan.least - min(request.pool.room(), free)


def recover(request: Request, attempts: Attempts) -> _core.Block | None:
    return waiting.ahead_of_captures([request.device], partial(_recover, request, attempts))


def _recover(request: Request, attempts: Attempts) -> _core.Block | None:
    device = request.device
    request.pool.core.count(_core.COUNT_RETRIES)
    reap_everywhere()
    captures.stop_holding_transient_blocks()
    with device.locked():
        for budget in request.pool.budget, request.pool.overall:
            # A simulated device can change its size.
            budget.device_bytes = driver.total_bytes(device.index)
        request.allocator.count_old_pools(device.index)
        attempts.hopeless = request.rounded > most_possible(request)
        request.is_urgent = True
        request.fence()
        if attempts.hopeless:
            return _from_any_cache(request, last_resort=True)

    if block := _make_room(request, attempts):
        return block
    for graph in captures.living():
        graph.uses.drop_neighbours()
    attempts.collected = True
    with driver.relaxed(device.index):  # Finalizers that call CUDA must not break a capture.
        for cache in [] if attempts.capture_open else registry.client_caches:
            cache.drop()
        gc.collect()
    return _make_room(request, attempts) or _call_back(request, attempts)


def _from_any_cache(request: Request, *, last_resort: bool = False) -> _core.Block | None:
    """Take any cached fit, however large its segment and whichever its size class."""
    usable = request.usable(last_resort)
    return request.take(usable) or request.take(usable, large=not request.large)


def _await(
    request: Request,
    attempt: Callable[[], _core.Block | None],
    timeout: float | None,
    give_up: Callable[[], object] = bool,
) -> _core.Block | None:
    block = None

    def is_over() -> object:
        nonlocal block
        with request.device.locked():
            request.device.process_events()
            request.fence()
            block = attempt()
            return block or give_up()

    waiting.poll(is_over, timeout)
    return block


def _make_room(request: Request, attempts: Attempts) -> _core.Block | None:
    device = request.device
    attempt = partial(_attempt, request, attempts, waited=False)
    for _ in range(_WAITS):
        if deferred.quarantine and (block := deferred.quarantine.give_way(device, attempt)):
            return block
        attempts.capture_open = not waiting.outlast_captures(device, 0)
        if attempts.capture_open:
            with device.locked():
                if block := _despite_capture(request):
                    return block
            with request.waiting():
                patience = 0 if request.place.capture else waiting.DURING_CAPTURE
                if not waiting.outlast_captures(device, patience):
                    return _within_capture(request, attempts)
        with device.locked():
            if block := attempt():
                return block
            if device.capture_is_open():  # A capture has begun since the check above.
                continue
            is_worth_waiting = _waiting_could_help(request)
        if not request.purpose and (block := temporaries.borrow_for_array(request)):
            return block
        if not is_worth_waiting:
            break
        if block := _wait_for_room(request, attempts):
            return block
    return None


def _attempt(request: Request, attempts: Attempts, *, waited: bool) -> _core.Block | None:
    """Try the cache, growing and releasing, in that order. The first attempt comes before any wait,
    since the device may be waiting for this thread."""
    request.device.process_events()
    request.fence()
    # Splitting a segment that is much too large could pin it, but is better than a stall.
    return (
        request.take(request.usable(), limit_waste=True)
        or (_from_any_cache(request) if request.device.found else None)
        or request.grow()
        or (None if request.device.capture_is_open() else _release(request, attempts, waited))
        or _from_any_cache(request)
    )


def _wait_for_room(request: Request, attempts: Attempts) -> _core.Block | None:
    device = request.device

    def drained() -> bool:
        streams = waiting.unfinished(device.index, _core.HEAP_NEVER)
        return device.reentered or not any(each.holds and each.marks for each in streams)

    with request.waiting():
        any_pending = any(pool.core.pending for pool in donors_of(request))
        if any_pending and (block := _await(request, request.take, None, drained)):
            return block
        finish_work_on(device, donors_of(request), for_peers=0)
    with device.locked():
        return _attempt(request, attempts, waited=True)


def _despite_capture(request: Request, last_resort: bool = False) -> _core.Block | None:
    """Try only the steps that free, fence and synchronise nothing."""
    return (
        _from_any_cache(request, last_resort=last_resort)
        or request.adopt(request.usable(last_resort), request.siblings(), EVERYTHING)
        or request.grow(last_resort=last_resort)
        or temporaries.borrow(request)
    )


def _within_capture(request: Request, attempts: Attempts) -> _core.Block | None:
    device = request.device
    attempt, work = partial(_despite_capture, request), (device.index, _core.tick())
    with device.locked():
        for capture in captures.open_now():
            capture.decide_now()
    patience = 0 if attempts.collected else waiting.DURING_CAPTURE
    block = _await(request, attempt, patience, lambda: not waiting.is_busy(*work))
    # The driver may say that a graph is gone a moment after it has been destroyed.
    if not block and captures.any_closed_graph_lives() and not attempts.collected:
        block = _await(request, attempt, waiting.BRIEFLY)
    with device.locked():
        if block := block or _despite_capture(request, last_resort=True):
            return block
        # CuPy's pool frees its cache during a capture too. A thread in relaxed mode may.
        spared = [pool for pool in donors_of(request) if not pool.options.release_before_grow]
        if device.reentered or not _waiting_could_help(request, spared):
            return None
    # The unfinished work may be waiting for this thread.
    if request.place.capture and waiting.is_busy(*work):
        return None
    waiting.finish_work_despite_capture(device)
    with device.locked():
        return _despite_capture(request) or _release(request, attempts, True, spared)


def donors_of(request: Request, spared: Sequence[DevicePool] = ()) -> list[DevicePool]:
    """The pools whose idle memory could make room, the request's own first."""
    everyone = request.pool, *request.siblings(), *registry.pools_on(request.device.index)
    on_host = request.pool.is_overflow
    return [p for p in dict.fromkeys(everyone) if p.is_overflow == on_host and p not in spared]


def _releasing_could_help(
    request: Request, plan: Plan, admitted: BlockFilter, spared: Sequence[DevicePool]
) -> bool:
    """Whether releasing the admitted cache could make the plan fit. If not, nothing is released, so
    a failed request leaves the allocator as it was."""
    own, old_pools = request.pool, request.allocator.old_pools
    idle = {pool: plan.spares(pool.store.idle(admitted)) for pool in donors_of(request, spared)}
    old_cache = old_pools.cached_bytes(request.device.index) if old_pools else 0
    ours = old_cache + sum(total(idle[pool]) for pool in idle if pool.overall is own.overall)
    if plan.least > min(own.budget.room + total(idle.get(own, [])), own.overall.room + ours):
        return False
    # Freeing an allocation can return more than its size, up to a whole page.
    gain = sum(round_up(extent.size, _core.HEAP_PAGE) for each in idle.values() for extent in each)
    gain += old_cache
    # The driver's figure for free memory can be far too low, so only our own bytes rule it out.
    most_free = own.overall.device_bytes - own.overall.core.reserved + gain
    return gain > 0 and (not own.store.is_native or plan.least <= most_free)


def _waiting_could_help(request: Request, spared: Sequence[DevicePool] = ()) -> bool:
    own = request.pool
    eventually = request.usable(last_resort=True)._replace(
        reach=_core.REACH_ALL if request.usable().lends else _core.REACH_STREAM
    )
    plan = request.plan(eventually)
    return (
        any(pool.core.pending for pool in donors_of(request))
        or bool(own.core.reserve and own.core.cached and not own.store.release_waits)
        or not own.store.tidy()
        or any(
            find_fit(own.core, request.rounded, large, eventually)
            for large in (False, True)
            if not request.purpose
        )
        or plan.least < request.plan().least  # After a wait, it could use more pages in place.
        or _releasing_could_help(request, plan, ALL_CACHED, spared)
    )


def _release(
    request: Request, attempts: Attempts, waited: bool, spared: Sequence[DevicePool] = ()
) -> _core.Block | None:
    """Release just enough cache, and grow. If that fails after a wait, release all of it."""
    device, own = request.device, request.pool
    for everything in (False, True) if waited else (False,):
        if not _releasing_could_help(request, plan := request.plan(), PASSED, spared):
            return None
        if own.options.fail_on_cache_limit_hit:
            raise CacheInTheWay
        if waited and request.allocator.old_pools:
            request.allocator.old_pools.empty(device.index)
            request.allocator.count_old_pools(device.index)
        for pool in donors_of(request, spared):
            # Another allocator's memory does not count toward this one's limit.
            related = pool.overall is own.overall
            goal = shortfall(request, plan) if related else plan.least - driver.free_bytes()
            goal = EVERYTHING if everything else goal
            attempts.released_bytes += reclaim(pool, goal, HowHard.ASKED, PASSED, plan.spares)
        if block := request.grow():
            return block
    return None


def make_room_without_collecting(request: Request) -> _core.Block | None:
    request.is_urgent = True
    return _make_room(request, Attempts(collected=True))


def _call_back(request: Request, attempts: Attempts) -> _core.Block | None:
    """Call the on_oom callbacks, retrying the request after each.

    Another round follows only if the total freed has reached a new high, so the loop must end.
    """
    callbacks = list(request.allocator.oom_callbacks.values())
    attempts.inside_callback = getattr(_this_thread, "calling_back", False)
    if attempts.inside_callback or request.place.capture:  # Their work would be captured.
        return None
    freed = most_freed = 0
    while callbacks:
        for callback in callbacks.copy():
            if callback.frees_in and not _freeing_could_help(request, callback.frees_in):
                continue
            attempts.callback_calls += 1
            before = _room_made(request)
            with driver.relaxed():
                try:
                    _this_thread.calling_back = True
                    callback.call()
                except Exception as error:
                    attempts.callback_errors.append(error)
                    callbacks.remove(callback)
                finally:
                    _this_thread.calling_back = False
            changes = list(map(operator.sub, _room_made(request), before))
            freed += max(changes) or min(changes)
            request.pool.core.count(_core.COUNT_RETRIES)
            if block := _make_room(request, attempts):
                for raised in attempts.callback_errors:
                    warnings.warn(f"an on_oom callback raised {raised!r}", RuntimeWarning, 2)
                return block
        if freed <= most_freed:
            break
        most_freed = freed
    return None


def _freeing_could_help(request: Request, state: PoolState) -> bool:
    own = request.pool
    with request.device.locked():
        pool = request.allocator.device_pools[request.device.index].get(state)
        if pool is own:
            return bool(own.core.in_use or own.core.paused_bytes)
        if not (pool and pool.core.in_use and pool.core.reserved > pool.core.reserve):
            return False
        plan = request.plan()
        return plan.least <= own.budget.room + total(plan.spares(own.store.idle(ALL_CACHED)))


def _room_made(request: Request) -> tuple[int, int, int]:
    """Three figures that rise as memory is freed: by this thread, which shows even if others take
    the room at once; by any thread; and by other libraries."""
    core = request.pool.overall.core
    with driver.relaxed(request.device.index):
        return _core.net_freed(), -core.allocated, driver.free_bytes() + core.reserved
