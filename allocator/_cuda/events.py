"""CUDA events. They are recycled, so that dropping one makes no driver call."""

from collections import defaultdict

from .driver import NOT_READY, call, check
from .libraries import bindings
from .streams import handle_of

_DISABLE_TIMING = 2
_spare: defaultdict[int, list[int]] = defaultdict(list)


def is_done(event: int) -> bool:
    (status,) = bindings.cuEventQuery(event)
    check(0 if status == NOT_READY else status)
    return not status


class Event:
    """Marks the work that has been queued so far on a stream of the current device."""

    __slots__ = ("_handle", "_spare")

    def __init__(self, device: int, stream: int) -> None:
        self._spare = _spare[device]
        try:
            self._handle = self._spare.pop()
        except IndexError:
            self._handle = int(call(bindings.cuEventCreate, _DISABLE_TIMING))
        call(bindings.cuEventRecord, self._handle, handle_of(stream))

    def done(self) -> bool:
        return is_done(self._handle)

    def precede(self, stream: int) -> None:
        """Make the stream's later work wait for this event."""
        call(bindings.cuStreamWaitEvent, handle_of(stream), self._handle, 0)

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._spare.append(self._handle)
