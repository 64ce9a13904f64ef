"""Out of memory: every source in turn, searching the free lists again after each."""

import gc
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

from .._backing import driver, memory
from .._sizes import MiB, round_up
from . import captures, predecessors, release
from .fence import PATIENCE, poll
from .heap import Heap
from .ledger import UNLIMITED
from .reach import ALL_CACHED, ANY_TIME, Reach
from .request import Request
from .store import Plan

_WAIT_FOR_OTHER_CAPTURE = 1.0
# Freeing an allocation can return more than its size, up to a whole page.
_DEVICE_PAGE = 2 * MiB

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
    """More than this would not fit even if all else were freed."""
    heap = request.heap
    if heap.pool.allocator.raw is None:
        return min(heap.ledger.capacity, heap.overall.capacity)
    return min(heap.ledger.limit or UNLIMITED, heap.overall.limit or UNLIMITED)


def shortfall(request: Request, plan: Plan) -> int:
    """How many bytes must go back before the plan fits, as far as can be known."""
    room = request.heap.room()
    if request.pool.allocator.raw is None:
        room = min(room, memory.free_bytes())
    return plan.least - room


def recover(request: Request, attempts: Attempts) -> Any:
    """A MemoryPointer, or None if nothing helped."""
    request.pool.count(request.device.index, "retries")
    release.reap_everywhere()
    for ledger in request.heap.ledger, request.heap.overall:
        ledger.ask_device_again()
    if request.rounded > most_possible(request):
        attempts.hopeless = True
        return _from_any_cache(request)
    if (pointer := _from_any_cache(request)) is not None:
        return pointer

    def no_capture() -> bool:
        with request.device.gate, driver.On(request.device.index):
            return not request.device.capture_is_open()

    ours = request.capturing or any(capture.on_this_thread for capture in captures.open_now())
    if not poll(no_capture, 0 if ours else _WAIT_FOR_OTHER_CAPTURE):
        attempts.capture_open = True
        return _within_capture(request)

    if (pointer := _reclaim(request, attempts)) is not None:
        return pointer
    attempts.collected = True
    gc.collect()
    gc.collect()  # for what the first pass's finalizers let go of
    if (pointer := _reclaim(request, attempts)) is not None:
        return pointer
    pointer = _call_back(request, attempts)
    attempts.capture_open = pointer is None and not no_capture()
    return pointer


def _from_any_cache(request: Request, *, pressed: bool = True) -> Any:
    """Other streams and the other size class, as far as they are known to be out of use."""
    for reach in request.reach(), request.reach(pressed):
        for large in request.large, not request.large:
            if (pointer := request.borrow(reach, large)) is not None:
                return pointer
    return None


def _within_capture(request: Request) -> Any:
    """Only what frees, fences and synchronises nothing."""
    device, pointer = request.device, None
    if request.capture and request.capture.fence:
        request.capture.fence.wait(None)

    def served() -> bool:
        nonlocal pointer
        with device.gate, driver.On(device.index):
            device.tidy()
        pointer = _from_any_cache(request)
        return pointer is not None

    # The driver may say that a graph is gone a moment after it has been destroyed.
    if poll(served, PATIENCE if captures.any_closed_graph_lives() else 0):
        return pointer
    others = request.pool.allocator.heaps(request.device)
    others.remove(request.heap)
    pointer = request.adopt(request.reach(pressed=True), others)
    return request.grow(pressed=True) if pointer is None else pointer


def _reclaim(request: Request, attempts: Attempts) -> Any:
    """First without waiting for the device, since its work may be waiting for this thread."""
    device = request.device
    with device.gate, driver.On(device.index):
        device.tidy()
    for waited in False, True:
        if waited:
            if (pointer := _await_pending(request)) is not None:
                return pointer
            if not _waiting_could_help(request):
                return None
            release.finish_work_on(device, _donors(request))
        if (pointer := _from_any_cache(request, pressed=False)) is not None:
            return pointer
        if (pointer := _grow_by_releasing(request, attempts, waited)) is not None:
            return pointer
    return _from_any_cache(request)


def _await_pending(request: Request) -> Any:
    device, pointer = request.device, None

    def served_or_drained() -> bool:
        nonlocal pointer
        with device.gate, driver.On(device.index):
            device.tidy()
        pointer = request.take()
        return pointer is not None or not device.pending.awaits_events

    if any(heap.account.pending for heap in _donors(request)):
        poll(served_or_drained, None)
    return pointer


def _donors(request: Request) -> list[Heap]:
    """The heaps whose idle memory could make room, the request's own first."""
    own, device = request.heap, request.device
    siblings = [heap for heap in own.pool.allocator.heaps(device) if heap is not own]
    strangers = [heap for heap in device.heaps if heap is not own and heap not in siblings]
    return [own, *siblings, *strangers]


def _releasing_could_help(request: Request, plan: Plan, reach: Reach) -> bool:
    """If not, nothing is released, and the failure leaves the allocator as it was."""
    own, allocator = request.heap, request.pool.allocator
    idle = {heap: [e for e in heap.idle(reach) if not plan.needs(e)] for heap in _donors(request)}
    ours = sum(release.total(idle[heap]) for heap in idle if heap.pool.allocator is allocator)
    if plan.least > own.ledger.room(own.account) + release.total(idle[own]):
        return False
    if plan.least > own.overall.room(own.overall.account) + ours:
        return False
    gain = sum(
        round_up(extent.size, _DEVICE_PAGE) for extents in idle.values() for extent in extents
    )
    gain += predecessors.cached_bytes(allocator, request.device)
    return gain > 0 and (allocator.raw is not None or plan.least <= memory.free_bytes() + gain)


def _waiting_could_help(request: Request) -> bool:
    device = request.device
    with device.gate, driver.On(device.index):
        eventually = request.reach(pressed=True)._replace(synced=ANY_TIME)
        return (
            any(heap.account.pending for heap in _donors(request))
            or any(request.could_borrow(eventually, large) for large in (False, True))
            or shortfall(request, plan := request.plan(eventually)) <= 0
            or _releasing_could_help(request, plan, ALL_CACHED)
        )


def _grow_by_releasing(request: Request, attempts: Attempts, waited: bool) -> Any:
    """Release just enough; then everything; and last, what a graph may have been reading."""
    device, allocator = request.device, request.pool.allocator
    if (pointer := request.grow()) is not None:
        return pointer
    steps = [(False, False), (True, False), (True, True)] if waited else [(False, False)]
    for everything, pinned in steps:
        with device.gate, driver.On(device.index):
            if device.capture_is_open():
                return None
            reach = device.reach(request.lane)._replace(pinned=pinned)
            plan = request.plan(request.reach(pinned))
            if shortfall(request, plan) > 0 and not _releasing_could_help(request, plan, reach):
                continue
            if request.heap.options.fail_on_cache_limit_hit:
                if _releasing_could_help(request, plan, reach):
                    raise CacheInTheWay
                continue
            if waited:
                predecessors.empty(allocator, device)
            for heap in _donors(request):
                goal = UNLIMITED if everything else _share_of_shortfall(request, plan, heap)
                released = release.up_to(goal, heap.idle(reach), reach, plan)
                attempts.released_bytes += release.total(released)
            if (pointer := request.grow(pinned)) is not None:
                return pointer
    return None


def _share_of_shortfall(request: Request, plan: Plan, donor: Heap) -> int:
    """Another allocator's memory does not count toward this one's limit."""
    if donor.pool.allocator is request.pool.allocator:
        return shortfall(request, plan)
    return plan.least - memory.free_bytes()


def _call_back(request: Request, attempts: Attempts) -> Any:
    """Once each, and then for as long as they set records for memory freed, so it must end."""
    callbacks = list(request.pool.allocator.oom_callbacks.values())
    attempts.inside_callback = getattr(_this_thread, "calling_back", False)
    if attempts.inside_callback:
        return None
    least_allocated, most_free = _usage(request)
    while callbacks:
        for callback in list(callbacks):
            attempts.callback_calls += 1
            try:
                _this_thread.calling_back = True
                callback()
            except Exception as error:
                attempts.callback_errors.append(error)
                callbacks.remove(callback)
            finally:
                _this_thread.calling_back = False
            allocated, free = _usage(request)
            request.pool.count(request.device.index, "retries")
            if (pointer := _reclaim(request, attempts)) is not None:
                _warn_of_errors(attempts)
                return pointer
        if allocated >= least_allocated and free <= most_free:
            break
        least_allocated, most_free = min(least_allocated, allocated), max(most_free, free)
    return None


def _usage(request: Request) -> tuple[int, int]:
    """Our live bytes, and the device's bytes that nobody else holds."""
    account = request.heap.overall.account
    with driver.On(request.device.index):
        return account.allocated, memory.free_bytes() + account.reserved


def _warn_of_errors(attempts: Attempts) -> None:
    for error in attempts.callback_errors:
        warnings.warn(f"an on_oom callback raised {error!r}", RuntimeWarning, stacklevel=2)
