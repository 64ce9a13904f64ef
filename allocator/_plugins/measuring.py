"""Measuring a test or a cell, on every device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .. import sim
from .._api.inspection import record_history, track
from .._cuda.cupy import runtime
from .._history import recording
from .._history.holders import Holders
from .._inspect.peaks import Usage


@contextmanager
def history() -> Iterator[None]:
    """Record history inside the block. If it is on already, its events are kept."""
    with ExitStack() as stack:
        if not recording.is_on():
            record_history()
            stack.callback(record_history, False)
        yield


@contextmanager
def usage_by_device() -> Iterator[list[Usage]]:
    with ExitStack() as stack:
        yield [stack.enter_context(track(device)) for device in range(runtime.getDeviceCount())]


def peak_holders(usage: Usage) -> list[Holders]:
    """The table of holders at the peak, or none if the measured code switched history off."""
    return [usage.holders("peak")] if recording.is_on() else []


def name_of(device: int) -> str:
    return f"{'simulated ' * bool(sim.current())}device {device}"


def caveats() -> list[str]:
    return [f"Note: {note}." for note in simulator.notes] if (simulator := sim.current()) else []
