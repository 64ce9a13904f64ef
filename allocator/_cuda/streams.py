"""Streams, and the captures on them."""

from typing import NamedTuple

from .. import _core
from .driver import call
from .libraries import bindings

LEGACY = 1
PER_THREAD = 2
_NON_BLOCKING = 1
# Keys that no stream has, and the device of pinned memory, as in csrc/runtime/driver.h
NO_STREAM, ANY_STREAM, HOST = 1, 2, -1


class Place(NamedTuple):
    """Where work goes. It mirrors `Place` in csrc/runtime/driver.h."""

    device: int
    stream: int  # a key
    capture: int = 0


def key_of(handle: int) -> int:
    """Return a stream's key. Per-thread streams share one handle, so each gets a negative key."""
    if handle == PER_THREAD:
        return -_core.thread_serial()
    return 0 if handle == LEGACY else handle


def handle_of(key: int) -> int:
    return PER_THREAD if key < 0 else key or LEGACY


def new_non_blocking() -> int:
    return int(call(bindings.cuStreamCreate, _NON_BLOCKING))


def stream_id(handle: int) -> int:
    """Return the stream's id, which is never reused. This breaks a capture on that stream."""
    return int(call(bindings.cuStreamGetId, handle))


def device_of(handle: int) -> int:
    call(bindings.cuCtxPushCurrent, call(bindings.cuStreamGetCtx, handle))
    try:
        return int(call(bindings.cuCtxGetDevice))
    finally:
        call(bindings.cuCtxPopCurrent)


def current_streams(thread: int | None = None) -> dict[int, int]:
    """The key of a thread's current stream on each device, as its clients have reported it."""
    return dict(_core.current_streams(thread or _core.thread_serial()) or ())


# Returns the `Place.capture` of the stream with a given key: 0 for none, or CAPTURE_BROKEN.
capture_on = _core.capture_on


def abort_capture(key: int) -> None:
    status, graph = bindings.cuStreamEndCapture(handle_of(key))
    if not status:  # A failure means that the capture was broken already, or is another thread's.
        bindings.cuGraphDestroy(graph)
