"""How the clients that have no MemoryHooks tell a trace of their requests."""

from collections.abc import Callable
from typing import Any, Protocol

from .. import _core
from . import recording

# Called with the address that the request got, or with 0 if it failed.
Finish = Callable[[int], None]


class Tracer(Protocol):
    def begin_request(self, place: Any, size: int) -> Finish: ...

    def catch_up(self) -> None:
        """Record the frees so far, since a release of cache may follow or has just happened."""


_tracers: list[Tracer] = []


def start(tracer: Tracer) -> None:
    recording.count_listeners(1)
    _tracers.append(tracer)
    _core.set_traced(True)


def stop(tracer: Tracer) -> None:
    _tracers.remove(tracer)
    _core.set_traced(bool(_tracers))
    recording.count_listeners(-1)


def begin_request(place: Any, size: int) -> Finish:
    return _tracers[-1].begin_request(place, size) if _tracers else lambda address: None


def catch_up() -> None:
    for tracer in _tracers:
        tracer.catch_up()
