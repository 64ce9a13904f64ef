"""Deciding what holds a deferred free: recorded streams, and graphs that may use the block."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from .. import _core
from .._cuda import driver, streams
from .._cuda.streams import ANY_STREAM, HOST, PER_THREAD, Place, capture_on, key_of
from . import captures
from .captures import Capture
from .device import Device, get_device


class Quarantine(Protocol):
    """Debug mode's store of freed blocks. These methods make it give them up."""

    def give_way(
        self, device: Device, attempt: Callable[[], _core.Block | None] | None = None
    ) -> _core.Block | None: ...

    def empty(self, device: Device) -> None: ...


quarantine: Quarantine | None = None


def place_of_use(handle: int, device: int | None) -> Place:
    """Return the place of a stream that the program named. `device` is the stream's, if known."""
    key, index = key_of(handle), driver.current_device() if device is None else device
    with driver.relaxed(index):
        capture = capture_on(key)
        if device is None and key > 0 and not capture:
            index = streams.device_of(handle)
        captures.at(Place(index, key, capture))
    if key <= 0:  # Another thread may free the block, and could not name this stream then.
        _core.name_stream(index, key)
    return Place(index, key, capture)


def process_frees() -> None:
    """Hand each queued free to the streams and graphs that may still use its block.

    Destructors call this. If it fails, a block is leaked, but never reused early.
    """
    while entry := _core.next_deferred_free():
        block, own_capture, where, thread, abandoned, uses = entry
        place = Place(*where)
        # Only debug mode sets a guard.
        guard: Any = uses.pop()[1] if uses and uses[-1][0][0] == HOST else None
        current = captures.known(place.capture) if abandoned else captures.at(place)
        for index in {each.device for each in captures.open_now() if each is not current}:
            device = get_device(index)
            device.if_free(device.close_ended_captures)  # A capture may have ended unseen.
        _offer_to_captures(block, own_capture, current, thread)
        for use, keeper in uses:
            # A bare handle had to stay valid only until the free.
            _hold_for_stream(block, Place(*use), not (abandoned and isinstance(keeper, int)))
        if guard:
            guard.take_over(block)
        else:
            block.release()
    for capture in captures.open_now(_core.thread_serial()) if _core.open_captures() else ():
        if capture.wants_scans:
            device = get_device(capture.device)
            device.if_free(partial(device.scan, capture, thorough=False), 0)


def _offer_to_captures(block: _core.Block, own: int, current: Capture | None, thread: int) -> None:
    inside = {*captures.open_now(thread), current}
    for capture in inside.union(captures.open_now()):
        if not capture or capture.key == own:
            continue
        if capture in inside:
            capture.uses.claim(block, _core.CLAIM_FREED_INSIDE)
        else:
            capture.uses.claim(block, _core.CLAIM_FREED_OUTSIDE)
            capture.ask_for_scans()


def _hold_for_stream(block: _core.Block, use: Place, is_valid: bool) -> None:
    is_valid &= use.stream != ANY_STREAM and (use.stream >= 0 or use.stream == key_of(PER_THREAD))
    recorded_in, capture = captures.known(use.capture), None
    if is_valid:
        with driver.relaxed(use.device):
            capture = captures.on_stream(use.device, use.stream)
    for graph in filter(None, {recorded_in, capture}):
        graph.uses.claim(block, _core.CLAIM_CERTAIN)
    if capture is None or capture is not recorded_in:
        is_valid = is_valid and not capture_on(use.stream)
        block.hold(use._replace(capture=0), is_valid)
