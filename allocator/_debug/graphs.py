"""The red zones of arrays that are allocated in a capture.

Such an array shares its addresses with the graph's other temporaries, and perhaps with other
graphs, so its zones last only for part of a launch. The graph itself therefore fills them, and
copies them to the host when the array is freed or the capture ends. The array is never filled,
since the program may put an input or state there between launches.
"""

import ctypes
from functools import partial

from .. import _core
from .._cuda import driver
from .._cuda.libraries import bindings
from .._cuda.streams import Place, capture_on, handle_of
from .._device import captures
from .._device.captures import Capture
from . import contents
from .damage import RED, Array, change_in

# A slot of pinned memory has room for both zones of any array.
_SLOT = 2 * _core.RED_ZONE + _core.HEAP_UNIT
_SLOTS_AT_ONCE = 512
_PORTABLE = 1

_spare_slots: list[int] = []
_open: dict[Array, Capture] = {}  # arrays whose zones have not been copied yet
_copied: dict[Array, int] = {}  # the slot that each array's zones are copied to


def guard(array: Array, place: Place) -> None:
    """Make the graph fill the array's red zones, if it is allocated on the capture's first stream.

    A node on any other stream could come after that stream has been joined, which would break the
    capture. The first stream of another library's capture is not known.
    """
    capture = captures.known(place.capture)
    if capture and not capture.external and place == capture.place and _is_open_here(capture):
        contents.queue_fill(array.zones, place.stream)
        _open[array] = capture
        capture.before_end.append(partial(copy_zones, array))
        capture.on_gone.append(partial(_forget, array))


def _is_open_here(capture: Capture) -> bool:
    return capture.on_this_thread and capture_on(capture.stream) == capture.key


def copy_zones(array: Array) -> None:
    capture = _open.pop(array, None)
    if not (capture and _is_open_here(capture)):
        return
    with driver.relaxed(array.device):
        target = _copied[array] = _new_slot()
        for address, size, _ in array.zones:
            driver.call(
                bindings.cuMemcpyDtoHAsync, target, address, size, handle_of(capture.stream)
            )
            target += size


def _new_slot() -> int:
    try:
        slot = _spare_slots.pop()
    except IndexError:
        slot = int(driver.call(bindings.cuMemHostAlloc, _SLOT * _SLOTS_AT_ONCE, _PORTABLE))
        _spare_slots.extend(range(slot + _SLOT, slot + _SLOT * _SLOTS_AT_ONCE, _SLOT))
    ctypes.memset(slot, RED, _SLOT)
    return slot


def check(device: int) -> None:
    """Check what each graph's last launch has left. It needs the device's lock."""
    for array, slot in _copied.copy().items():
        if array.device == device:
            _check(array, slot)


def _check(array: Array, slot: int) -> None:
    for address, size, byte in array.zones:
        if change := change_in(ctypes.string_at(slot, size), address, byte):
            array.report(change, "A graph")
            ctypes.memset(slot, byte, size)
        slot += size


def _forget(array: Array) -> None:
    _open.pop(array, None)
    if slot := _copied.pop(array, None):
        _check(array, slot)
        _spare_slots.append(slot)
