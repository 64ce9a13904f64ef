"""The two ends of a capture that goes through one of CuPy's streams."""

from collections.abc import Callable
from typing import Any

from .._backing import driver, memory
from .._backing.libraries import runtime
from . import binding, captures, release
from .device import Device, abort_capture, get_device
from .fence import Fence
from .reach import ANY_TIME
from .streams import handle_of, key_of


def device_of(stream: Any) -> Device:
    return get_device(stream.device_id if stream.device_id >= 0 else runtime.getDevice())


def begin(stream: Any, begin_capture: Callable[[], Any]) -> Any:
    binding.start()
    device, key = device_of(stream), key_of(stream.ptr)
    fence = _make_cache_adoptable(device, key)

    def begin_watched() -> Any:
        result = begin_capture()
        try:
            capture_key = driver.capture_on(stream.ptr)
            captures.seen(capture_key, device.index, key, begun_here=True).fence = fence
        except BaseException:  # No capture may go on unprotected.
            abort_capture(stream.ptr)
            raise
        return result

    return device.begin_capture(begin_watched)


def end(stream: Any, end_capture: Callable[[], Any]) -> Any:
    device, key = device_of(stream), key_of(stream.ptr)
    ending = [c for c in captures.open_now() if (c.device, c.stream) == (device.index, key)]
    graph, was_capturing = None, driver.capture_on(stream.ptr)
    try:
        graph = end_capture()
    finally:
        if graph is not None or not driver.capture_on(stream.ptr):
            for capture in ending:
                # If instantiating fails, CuPy leaks the graph, whose user object then never ends.
                capture.failed = graph is None and capture.begun_here and bool(was_capturing)
                capture.close()
            with device.gate:
                device.discarded += captures.reap(device.index)
            release.tidy_if_free(device)
    return graph


def _make_cache_adoptable(device: Device, key: int) -> Fence | None:
    """A capture cannot fence, so do it now: warm-up and capture must not need twice the memory."""
    with device.gate, driver.On(device.index):
        device.tidy()
        if driver.capture_on(handle_of(key)) or device.capture_is_open():
            return None
        # What streams and other graphs hold may be cache by the time the fence has passed.
        cached = sum(heap.account.reserved - heap.account.allocated for heap in device.heaps)
        if not cached:
            return None
        lane = device.streams.lane(key, capturing=False)
        needed_to_fit = cached > min(memory.free_bytes(), *(heap.room() for heap in device.heaps))

    fence = device.try_fence(lane)
    if needed_to_fit and (fence := fence or device.start_fence(lane)):
        fence.seal()  # so that a capture that runs short can still wait for it
        if fence.passed:
            _release_unfit_cache(device)
    return fence


def _release_unfit_cache(device: Device) -> None:
    """Room is short, and the capture will not be able to release what it cannot use.

    That may be cache from which the warm-up has already released what the step needs first, or
    another pool's pages, which unlike segments cannot change pools.
    """
    with device.gate, driver.On(device.index):
        device.tidy()
        for heap in device.heaps:
            pool, options = heap.pool, heap.options
            in_use_elsewhere = pool.scopes and not pool.entered_by_caller
            allowed = options.release_before_grow and not options.fail_on_cache_limit_hit
            stuck = heap.expandable and pool is not pool.allocator.pool_in_context()
            if allowed and not in_use_elsewhere and (stuck or heap.has_released):
                quiet = device.reach(device.current_lane())
                if not device.capture_is_open():
                    release.up_to(ANY_TIME, heap.idle(quiet), quiet)
                    heap.start_over()
