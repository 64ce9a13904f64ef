"""CUDA events, recycled so that dropping one calls nothing."""

from collections import defaultdict

from .libraries import runtime

_NOT_READY = 600
_spare: defaultdict[int, list[int]] = defaultdict(list)


class Event:
    """The work queued so far on a stream of the current device."""

    __slots__ = ("_done", "_spare", "handle")

    def __init__(self, device: int, stream: int) -> None:
        self.handle = 0
        self._done = False
        self._spare = _spare[device]
        try:
            self.handle = self._spare.pop()
        except IndexError:
            self.handle = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        runtime.eventRecord(self.handle, stream)

    def done(self) -> bool:
        if not self._done:
            status = runtime.eventQuery(self.handle)
            if status != _NOT_READY:
                runtime.check_status(status)
                self._done = True
        return self._done

    def __del__(self) -> None:
        if getattr(self, "handle", 0):
            self._spare.append(self.handle)
