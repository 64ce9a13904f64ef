"""The waits: bounded ones for the caller's own stream and for captures, and one for the device.

They poll without the device's lock, since the work may be waiting for this thread, or for another
thread's miss. Only the wait for the whole device ends by blocking in the driver.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from .. import _core
from .._cuda import driver
from .._cuda.events import Event
from .._cuda.streams import NO_STREAM, Place
from . import captures, unmet
from .device import Backoff, Device, get_device

# How long to wait for what usually takes no time, such as a peer or news that a graph is gone
BRIEFLY = 0.25
# How long to wait for another thread's capture to end, or for work fenced before a capture began
DURING_CAPTURE = 1.0
# How long to spin before sleeping, since even the shortest sleep takes tens of microseconds
_SPIN = 0.001

_Result = TypeVar("_Result")


def poll(condition: Callable[[], object], timeout: float | None) -> bool:
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            return False
        if waited < _SPIN:
            os.sched_yield()
        else:
            time.sleep(min(waited / 8, 0.002))
    return True


class _Unfinished(NamedTuple):
    device: int
    key: int
    marks: int
    holds: int


def unfinished(device: int, epoch: int) -> list[_Unfinished]:
    """List the streams, on any device, not yet seen to pass the epoch. It queries only events."""
    with driver.relaxed(device):
        _core.fence(_core.ASK_NONE, Place(device, NO_STREAM))
    return list(map(_Unfinished._make, _core.unfinished_streams(epoch)))


def is_busy(device: int, epoch: int, key: int | None = None) -> bool:
    """Say whether work that a fence has marked is unfinished, on one stream or on any."""
    marked = [
        each.key for each in unfinished(device, epoch) if each.device == device and each.marks
    ]
    return bool(marked) if key is None else key in marked


def may_wait_for_own(device: Device) -> bool:
    """Whether the last fence found only the caller's stream busy. Needs the lock."""
    backoff = device.backoff
    if device.found != _core.FOUND_OWN_BUSY or (backoff.stalled and is_busy(*backoff.stalled)):
        return False
    backoff.stalled, backoff.to_skip = None, backoff.to_skip - 1
    return backoff.to_skip < 0


def wait_for_own(device: Device, key: int, timeout: float) -> None:
    work, backoff = (device.index, device.fenced_at, key), device.backoff
    if poll(lambda: not is_busy(*work), timeout):
        device.backoff = Backoff()
    else:
        backoff.stalled, backoff.to_skip = work, 2 ** min(backoff.timeouts, 6) - 1
        backoff.timeouts += 1


def outlast_captures(device: Device, timeout: float) -> bool:
    """Wait until no capture is open, and return whether that happened.

    It does not wait for the caller's own capture, or for one that has already outlasted a wait.
    """

    def none_is_open() -> bool:
        with device.locked():
            return not device.capture_is_open()

    open_now = {capture.key for capture in captures.open_now()}
    if _is_in_the_way(device) or open_now & device.outlasting:
        timeout = 0
    if not (has_ended := poll(none_is_open, timeout)) and timeout:
        device.outlasting = open_now
    return has_ended


def ahead_of_captures(devices: Sequence[Device], recover: Callable[[], _Result]) -> _Result:
    """Run `recover` while new captures give way to it. Threads that capture in turn could otherwise
    leave no moment at which to release memory."""
    token, thread = object(), _core.thread_serial()
    try:
        for device in devices:
            device.recovering[token] = thread
        return recover()
    finally:
        for device in devices:
            device.recovering.pop(token, None)


def give_way(device: Device) -> None:
    """Let requests that are out of memory finish before a capture begins."""
    if device.recovering and not _is_in_the_way(device):
        own = {_core.thread_serial()}
        poll(lambda: own.issuperset(device.recovering.copy().values()), DURING_CAPTURE)


def _is_in_the_way(device: Device) -> bool:
    """Whether the caller holds the lock or has a capture open, so that others may wait for it."""
    return bool(device.lock.depth or captures.open_now(_core.thread_serial()))


def finish_work(
    device: Device, cores: list[_core.PoolCore], is_blocked: Callable[[], bool], for_peers: float
) -> None:
    """Wait for the device as CuPy's cudaFree would, unless a capture is open.

    It also waits for other devices: without limit while they hold a pending block, and for up to
    `for_peers` seconds while `is_blocked()` says that cache is still in use.
    """

    def holding() -> list[_Unfinished]:
        any_pending = any(core.pending for core in cores)
        return [each for each in unfinished(index, epoch) if each.holds and any_pending]

    with device.locked():
        if not device.fence():
            return
        index, epoch = device.index, device.fenced_at
    poll(lambda: not (is_busy(index, epoch) or any(each.marks for each in holding())), None)
    poll(lambda: not (any(e.marks for e in unfinished(index, epoch)) and is_blocked()), for_peers)
    # Only a synchronise covers other libraries' streams and other threads' default streams.
    for each in {each.device for each in holding()} | ({index} if is_blocked() else set()):
        synchronize(get_device(each))
    device.backoff = Backoff()
    with device.locked():
        device.process_events()


def synchronize(device: Device) -> bool:
    """Wait for the whole device. Return False if a capture forbade that."""
    if device.lock.depth:  # A thread in `no_new_captures` may be waiting for this lock.
        return bool(device.no_new_captures.run_if_free(partial(_synchronize, device), 0))
    with device.no_new_captures:
        return _synchronize(device)


def _synchronize(device: Device) -> bool:
    with device.locked():
        epoch = 0 if device.capture_is_open() else _core.tick()
    if not epoch:
        return False
    with driver.relaxed(device.index):
        if all(each.has_ended for each in captures.living()) and not unmet.may_be_open():
            driver.synchronize()
        elif not _wait_without_synchronizing(device):
            return False
    _core.note_sync(device.index, epoch)
    return True


def _wait_without_synchronizing(device: Device) -> bool:
    """Wait for the device without breaking a capture: first for events, then by a free.

    CUDA does not promise that a free waits, so it is relied on only for streams without an event.
    """
    with device.locked():
        if not device.fence():
            return False
        epoch, blocking_streams = device.fenced_at, Event(device.index, 0)
    poll(lambda: blocking_streams.done() and not is_busy(device.index, epoch), None)
    driver.wait_by_freeing(on_device=True)
    return True


def finish_work_despite_capture(device: Device) -> None:
    """Wait for the device during a capture, as CuPy's pool would. It is a request's last resort."""
    epoch = _core.tick()
    poll(lambda: not is_busy(device.index, epoch), None)
    with driver.relaxed(device.index):
        driver.wait_by_freeing(on_device=False)
    _core.note_sync(device.index, epoch)
