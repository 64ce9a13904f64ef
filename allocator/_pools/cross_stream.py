"""Frees that must wait: for a recorded stream, or for a graph that may have captured a use."""

from typing import Any

from .. import _core
from .._backing import driver
from .._backing.events import Event
from . import captures
from .device import Device, get_device, may_be_in_host_function
from .heap import Heap
from .parking import StreamUse, Waiting
from .streams import current_key, handle_of, key_of


def record(block: Any, stream: object, handle: int) -> None:
    """`stream` is whatever keeps `handle` valid."""
    key = key_of(handle)
    device = getattr(stream, "device_id", -1)
    known = isinstance(device, int) and device >= 0
    if not known:
        device = driver.current_device()
    with driver.On(device):
        if not known and key > 0 and not driver.capture_on(handle):
            device = driver.stream_device(handle)
        capture = captures.on_stream(device, key)
    if capture is None and (device, key) == (block.device_id, block._stream):
        return  # its own stream already orders its reuse
    use = StreamUse(device, key, stream, capture)
    block._recorded_streams({}).setdefault((device, key, capture), use)


def on_parked(heap: Heap, parked: _core.Parked, uses: dict[object, StreamUse] | None) -> None:
    """Runs in a destructor. If it fails, the block is stranded, never freed early."""
    device, waiting = heap.device, Waiting(parked)
    if not may_be_in_host_function():
        for capture in _captures_of_this_thread(device):
            if capture.key != parked.capture:
                waiting.hold_for(capture)
    for use in (uses or {}).values():
        _wait_for_stream(device, waiting, use)
    waiting.start()


def _captures_of_this_thread(device: Device) -> list[captures.Capture]:
    def close_ended() -> None:
        with driver.On(device.index):
            captures.close_ended(device.index, device.streams.owned)

    with driver.Relaxed():
        current = captures.on_stream(device.index, current_key(device.index))
    if captures.open_now() and not current:  # perhaps they have ended unseen
        device.if_free(close_ended)
    return [c for c in captures.open_now() if c.on_this_thread] + ([current] if current else [])


def _wait_for_stream(home: Device, waiting: Waiting, use: StreamUse) -> None:
    if use.capture:
        waiting.hold_for(use.capture)
    device = get_device(use.device)
    nameable = use.key >= 0 or use.key == key_of(driver.PER_THREAD_STREAM)
    handle = handle_of(use.key)

    def await_event() -> bool:
        with driver.On(device.index):
            if driver.capture_on(handle) if use.key else device.capture_is_open():
                return False
            home.pending.add(use.key, Event(device.index, handle), waiting)
            return True

    if nameable and device.if_free(await_event):
        return
    # An event would be captured, or would break a capture, or the device is busy.
    capture = None
    if nameable and not may_be_in_host_function():
        with driver.On(device.index):
            capture = captures.on_stream(device.index, use.key)
    if capture:
        waiting.hold_for(capture)
    if capture is None or capture is not use.capture:
        foreign = use.key > 0 and use.key not in device.streams.owned
        device.pending.add_without_event(waiting, foreign)
