"""Interprocess events.

Work runs only when something waits for it. So a waiting process sets a flag in the ledger of the
process that recorded the event, where a thread polls those flags and runs the work.
"""

from _thread import start_new_thread
from dataclasses import dataclass
from functools import partial
from itertools import count
from time import sleep

from allocator.sim import _ledger, _libcuda
from allocator.sim._contexts import Context
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._ledger import PROGRESS, Ledger, Reference
from allocator.sim._monitor import Monitor
from allocator.sim._work import Lane, Operation, Scheduler, Work

# An event's record is the tag, and a reference to the progress of its last recording. Progress is
# two bytes: whether the work has finished, and whether another process waits for it.
_TAG = b"event\0\0\0"
_NOTHING = Reference(0, 0, 0, 0)
_YES = b"\1"
_POLL_SECONDS = 0.001


@dataclass(eq=False)
class SharedEvent:
    ledger: Ledger
    reference: Reference
    is_imported: bool
    recording: Reference = _NOTHING  # the last that this process knows of


class IpcEvents:
    def __init__(self, monitor: Monitor, scheduler: Scheduler) -> None:
        self._monitor = monitor
        self._scheduler = scheduler
        self._offsets = count(PROGRESS, 2)
        self._unfinished: dict[int, Operation] = {}  # by offset, ascending
        self._is_watching = False

    def create(self) -> SharedEvent:
        return SharedEvent(_ledger.own(), _ledger.own().add(_TAG), False)

    def open(self, handle: bytes) -> SharedEvent:
        ledger = _ledger.find(reference := Reference.unpack(handle))
        require(ledger is not _ledger.own(), Status.INVALID_CONTEXT)
        require(ledger.read(reference.offset).startswith(_TAG), Status.INVALID_HANDLE)
        return SharedEvent(ledger, reference, True)

    def destroy(self, event: SharedEvent) -> None:
        if not event.is_imported:
            event.ledger.write(event.reference.offset, bytes(len(_TAG)))

    def record(self, event: SharedEvent, marker: Operation | None) -> None:
        self._read(event)
        event.recording = _NOTHING
        if marker:
            event.recording = _ledger.own().at(offset := next(self._offsets))
            self._unfinished[offset] = marker
            marker.on_finish = partial(self._finish, offset)
            if not self._is_watching:
                self._is_watching = True
                start_new_thread(self._watch, ())
        event.ledger.write(event.reference.offset, _TAG + event.recording.pack())

    def latest(
        self, event: SharedEvent, context: Context, known: Operation | None
    ) -> Operation | None:
        """Return a local operation for the event's last recording, whichever process made it."""
        recording = self._read(event)
        if recording == event.recording:
            return known
        event.recording = recording
        if recording == _NOTHING:
            return None
        try:
            ledger = _ledger.find(recording)
        except CudaError:  # Its process has ended, and has no work left.
            return None
        if ledger.read(recording.offset, 1) == _YES:
            return None
        has_finished = partial(self._ask, ledger, recording.offset)
        work = Work("another process's work", may_start=has_finished)
        return self._scheduler.add(Lane(context), work, [])

    def _read(self, event: SharedEvent) -> Reference:
        record = event.ledger.read(event.reference.offset)
        if not record.startswith(_TAG):
            self._monitor.forbid("use of an imported event that its exporter has destroyed")
        return Reference.unpack(record[len(_TAG) :])

    def _ask(self, ledger: Ledger, offset: int) -> bool:
        ledger.write(offset + 1, _YES)
        has_died = ledger.has_died  # Read this first: the process may finish and then exit.
        if ledger.read(offset, 1) == _YES:
            return True
        if has_died:
            self._monitor.fault("a wait for the work of a process that died before it was done")
        return has_died

    def _finish(self, offset: int) -> None:
        _ledger.own().write(offset, _YES)
        del self._unfinished[offset]

    def _watch(self) -> None:
        while _libcuda.locked(self._run_what_is_wanted):
            sleep(_POLL_SECONDS)

    def _run_what_is_wanted(self) -> bool:
        if self._unfinished:
            first, last = next(iter(self._unfinished)), next(reversed(self._unfinished))
            progress = _ledger.own().read(first, last - first + 2)
            wanted = [op for at, op in self._unfinished.items() if progress[at - first + 1]]
            self._scheduler.hurry(wanted)
        self._is_watching = bool(self._unfinished)
        return self._is_watching
