"""A cache miss: use what is idle, give back what is useless, and only then grow."""

import operator
from typing import Any

from .. import _core
from .._backing import driver
from .._backing.libraries import cupy
from . import binding, explanation, lifetime, predecessors, recovery, release
from .pool import PoolState
from .request import Request


def serve(pool: PoolState, size: Any) -> Any:
    size = _checked_size(size)
    binding.start()
    lifetime.reopen(pool.allocator)
    request = Request(pool, size)
    if size == 0:
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(0), 0)
    if size > _core.HEAP_SIZE_MAX:
        raise explanation.out_of_memory(request, recovery.Attempts(hopeless=True))

    pointer = request.take(thrifty=True)
    if pointer is None:
        pointer = _from_cache(request)
    if pointer is None:
        _check_fragments(request)
        pointer = _from_device(request)
    if pointer is None:
        pointer = _recover(request)
    release.keep_under_ceilings(request.device)
    return pointer


def _recover(request: Request) -> Any:
    attempts = recovery.Attempts()
    try:
        pointer = recovery.recover(request, attempts)
    except recovery.CacheInTheWay:
        raise explanation.cache_limit(request) from None
    if pointer is None:
        request.heap.novelty.forget_failed_demand(request.heap.watermark)
        raise explanation.out_of_memory(request, attempts)
    return pointer


def _checked_size(size: Any) -> int:
    try:
        whole = isinstance(size, float) and size.is_integer()  # which CuPy's pool takes too
        count = int(size) if whole else operator.index(size)
    except TypeError:
        raise TypeError(f"a size must be a whole number of bytes, not {size!r}") from None
    if count < 0:
        raise ValueError(f"a size cannot be negative, as {count} is")
    return count


def _from_cache(request: Request) -> Any:
    heap = request.heap
    if fit := request.arena.best_fit(request.rounded, request.large):
        # Another thread has just freed it, or it is idle and splitting it could pin too much.
        if (pointer := request.take(thrifty=True)) is not None or heap.segments.keeps_whole(fit):
            return pointer
        fit.splittable = True
        return request.take()

    reach = request.reach()
    if (pointer := request.borrow(reach)) is not None:
        return pointer
    if request.capture:
        others = [other for other in heap.pool.allocator.heaps(heap.device) if other is not heap]
        around = (
            heap.pool.allocator.default,
            *(o.pool for o in others if o.pool.entered_by_caller),
        )
        return request.adopt(reach, [other for other in others if other.pool in around])

    # A stream that is gone will not want its memory back, so that is always worth a fence.
    wanted = reach._replace(live_streams=reach.live_streams and heap.novelty.exploring)
    if request.could_borrow(wanted.after_fence()) or heap.device.pending.needs_fence:
        _fence(request)
        return request.borrow(request.reach())
    return None


def _fence(request: Request) -> bool:
    device = request.device
    if not device.is_idle_now():
        return False
    request.heap.novelty.note_fence()
    with device.gate, driver.On(device.index):
        device.tidy()
    return True


def _check_fragments(request: Request) -> None:
    allowed, account = request.heap.options.max_fragments, request.heap.account
    if allowed is not None:
        figures = _core.measure(account, (account,))
        if figures["fragments"] > allowed:
            raise explanation.fragmentation(request, figures)


def _from_device(request: Request) -> Any:
    if request.rounded > recovery.most_possible(request):
        return None
    if request.heap.options.release_before_grow and not request.capturing:
        _release_before_growing(request)
        # The fence may have ended a wait, and another thread may have freed something.
        if (pointer := request.take(thrifty=True)) is not None:
            return pointer
    return request.grow()


def _release_before_growing(request: Request) -> None:
    """Give back idle memory, none of which could serve the request, to stay under the watermark."""
    heap, device = request.heap, request.device
    if heap.pool.allocator.predecessors:
        predecessors.empty_unasked(heap.pool.allocator, device)
    if not heap.account.cached:
        return
    with device.gate, driver.On(device.index):
        plan = request.plan(request.reach())
        if heap.options.fail_on_cache_limit_hit and recovery.shortfall(request, plan) > 0:
            return  # so that recovery can raise with nothing released
        excess, reach = heap.store.excess(plan), device.reach(request.lane)
        if excess <= 0 or not release.total(heap.idle(reach.after_fence()), plan):
            return
        # What has stayed idle since the last fence is the least likely to be missed.
        long_idle_will_do = release.total(heap.idle(reach), plan) >= excess

    def release_excess() -> None:
        store, plan = heap.store, request.plan(request.reach())
        quiet = reach if long_idle_will_do else device.reach(request.lane)
        for extent in release.up_to(store.excess(plan), heap.idle(quiet), quiet, plan):
            store.note_released(extent)
            heap.has_released = True

    if _fence(request):
        device.begin(release_excess)
