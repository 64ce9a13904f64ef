"""What the allocator learns as a thread enters, leaves and drops streams."""

from contextlib import suppress

from .. import _core
from .._backing import driver
from .._backing.libraries import runtime
from . import binding, captures, release
from .device import Device, get_device
from .streams import current_key

_GLANCE = 0.001


def after_switch() -> None:
    """Another library's capture may use arrays without allocating, so look for one now."""
    binding.start()
    key = _core.stream_changed()
    if key and key != _core.CAPTURE_BROKEN:
        device = runtime.getDevice()
        captures.seen(key, device, current_key(device))
    if captures.open_now():
        captures.close_left_behind(lambda device: get_device(device).streams.owned)


def before_leaving_external(handle: int) -> None:
    """The last moment at which its handle is surely valid, and CuPy's work on it can be tracked."""
    device = get_device(runtime.getDevice())
    if not device.heap_set or handle in device.streams.owned or handle != current_key(device.index):
        return
    # It fails for another device's stream, on which CuPy cannot have launched anything.
    with suppress(runtime.CUDARuntimeError), driver.On(device.index):
        if not captures.on_stream(device.index, handle) and not driver.capture_on(handle):
            device.streams.note_last_work(handle)
    if device.streams.worth_pruning:
        release.tidy_if_free(device)


def after_drop(device: Device, handle: int) -> None:
    device.streams.dropped.append(handle)
    release.tidy_if_free(device)
    # Another library's captures begin unseen, with no fence. A program that does nothing else
    # could never use the memory of its dead streams, so take any fence that comes free.
    if captures.met_foreign and any(heap.account.cached for heap in device.heaps):
        device.if_free(lambda: (fence := device.start_fence()) and fence.wait(_GLANCE))
