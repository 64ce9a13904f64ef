"""Making one stream wait for another's work, which is needed for graphs that share memory."""

from typing import NamedTuple

from .. import _core
from .._cuda import driver
from .._cuda.events import Event
from .._cuda.libraries import bindings
from .._cuda.streams import LEGACY, Place, capture_on
from . import waiting


class Launch(NamedTuple):
    """Where work was queued. An event is recorded only once something has to follow it."""

    place: Place
    stream: object  # The reference keeps the handle valid.


def stays_valid(place: Place) -> bool:
    return not place.stream or _core.is_tracked(place.stream)


def can_use(place: Place) -> bool:
    """Whether an event may be recorded on the stream, or awaited there."""
    if place.stream:
        return stays_valid(place) and not capture_on(place.stream)
    with driver.relaxed(place.device):  # The query fails while a blocking stream captures.
        return not bindings.cuStreamIsCapturing(LEGACY)[0]


def follow(earlier: Event | Launch, place: Place) -> None:
    if isinstance(earlier, Event):
        earlier.precede(place.stream)
        return
    device, key, _ = earlier.place
    if earlier.place == place:
        return
    if can_use(earlier.place):
        with driver.relaxed(device):
            event = Event(device, key)
        event.precede(place.stream)
    else:  # A fence marked the stream's work before it ended or began to capture.
        waiting.poll(lambda: not waiting.is_busy(device, _core.HEAP_NEVER, key), None)
