"""Setting up one process under `run`, and writing its files and summary however it ends."""

import atexit
import multiprocessing.util
import os
import re
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core, sim
from .._api import attachment, installation
from .._api.inspection import record_history
from .._cuda.streams import HOST
from .._device.device import is_dormant
from .._history import recording
from .._history.readings import Readings
from .._inspect import summary
from .._inspect.findings import find
from .._inspect.report import write_report
from .._inspect.snapshot import plan_snapshot
from .._inspect.snapshot_file import write_snapshot
from .._replay.recorder import Recorder
from .._text import printable
from . import workers
from .arguments import UsageError, as_usage_error
from .gaps import Gaps
from .signals import DefaultActions

_REPORT_EVENTS = 1_000_000
_HOLDERS_NAMED = 5
_PATIENCE = 10  # seconds
# Seconds that SIGUSR1 holds up the main thread at most, since that thread may hold a needed lock.
_PAUSE = 0.25
_SUFFIX = re.compile(r"(?<=.)(\.\w+)?(\.(gz|xz))?$", re.IGNORECASE)


class Settings(NamedTuple):
    title: str
    options: dict[str, Any]
    simulated_bytes: int | None
    report: Path | None
    trace: Path | None
    attached: list[str]
    report_is_page: bool = True
    ignore: Sequence[str] = ()


class _Moment(NamedTuple):
    """The data for the summary, the report and the trace, all read at one moment."""

    tables: list[summary.Table]
    has_devices: bool
    snapshot: Callable[[], dict[str, Any]] | None
    save_trace: Callable[[], None] | None
    gaps: list[str]


class Session:
    def __init__(self, settings: Settings, is_worker: bool = False) -> None:
        self._settings = settings
        self._recorder: Recorder | None = None
        with as_usage_error():
            if settings.simulated_bytes:
                sim.install(settings.simulated_bytes)
        installation.install_for_launcher(settings.options)
        if settings.attached:
            try:
                attachment.attach(*settings.attached)
            except (ValueError, ImportError, RuntimeError) as error:
                raise UsageError(str(error)) from None
        recording.always_ignored[:] = settings.ignore
        if settings.ignore:  # The program's own lines may lie below many of the library's.
            record_history(max_entries=_REPORT_EVENTS, max_frames=_core.MAX_FRAMES)
        elif settings.report:
            record_history(max_entries=_REPORT_EVENTS)
        self._gaps = Gaps(lambda text: self._recorder.mark_gap(text) if self._recorder else None)
        with as_usage_error():
            self._begin(is_worker)

        atexit.register(self._finish)  # after the program's threads and its own exit handlers
        os.register_at_fork(before=self._note_worker, after_in_child=lambda: self._begin(True))
        start_worker = partial(Session, settings, is_worker=True)
        workers.follow_spawned(start_worker, bool(settings.simulated_bytes), self._note_worker)
        multiprocessing.util.register_after_fork(self, Session._finish_with_worker)
        self._signals = DefaultActions(
            {signal.SIGTERM: self._terminate, signal.SIGUSR1: self._interim}
        )
        if is_worker:
            self._finish_with_worker()

    def _begin(self, is_worker: bool) -> None:
        self._worker = os.getpid() if is_worker else None
        self._has_workers = self._finishing = self._terminated = False
        self._finished = is_dormant()  # A child forked after CUDA started cannot use it.
        self._writing = threading.Lock()
        self._unwritten: deque[_Moment] = deque(maxlen=1)  # Only the latest is kept.
        inherited, self._recorder = self._recorder, None
        if inherited:
            inherited.stop()
        if self._settings.trace and not self._finished:
            self._recorder = Recorder(self._own(self._settings.trace))
            for text in self._gaps.texts:
                self._recorder.mark_gap(text)

    def _own(self, path: Path) -> Path:
        if not self._worker or (path.exists() and not path.is_file()):
            return path
        return path.with_name(_SUFFIX.sub(rf".{self._worker}\g<0>", path.name, count=1))

    def _note_worker(self) -> None:
        self._has_workers = True

    def _finish_with_worker(self) -> None:
        workers.at_exit(self._finish)
        self._signals.repeat_sigterm()

    def _terminate(self) -> None:
        self._terminated = True
        if not self._finishing:  # A `_finish` that the signal interrupted goes on by itself.
            self._finish()

    def _interim(self) -> None:
        taken = threading.Event()

        def write() -> None:
            try:
                moment = self._take_moment()
            finally:
                taken.set()
            if moment:
                self._unwritten.append(moment)
                _say([self._table(table) for table in moment.tables])
                with self._writing:
                    if self._unwritten and not self._finished:
                        self._write(self._unwritten.pop(), [])

        with suppress(RuntimeError):  # No thread starts once Python is exiting.
            threading.Thread(target=write, name="allocator report").start()
            if not (self._recorder and self._recorder.gate.caller_is_inside()):
                taken.wait(_PAUSE)

    def _finish(self) -> None:
        self._finishing = True
        # An earlier report may be waiting for a lock that the signal has interrupted.
        self._writing.acquire(timeout=_PATIENCE if self._terminated else -1)
        try:
            moment, self._finished = self._take_moment(last=True), True
            if moment:
                self._write(moment, [self._table(table) for table in moment.tables])
        finally:
            with suppress(RuntimeError):
                self._writing.release()
            self._finishing = False
            if self._terminated:
                self._signals.die_of(signal.SIGTERM)

    def _take_moment(self, last: bool = False) -> _Moment | None:
        allocator, recorder = installation.last_installed(), self._recorder
        if self._finished:
            return None
        with recorder.gate.closed() if recorder else nullcontext():
            used, readings = summary.devices_used(allocator), Readings()
            if self._worker and not used:
                return None
            shown = used + [HOST] * bool(allocator.pinned and allocator.pinned.core.served)
            tables = [summary.Table(allocator, device, readings) for device in shown]
            save_trace = recorder.plan_save(readings) if recorder else None
            # With no device in use, a snapshot would start CUDA and spoil later forks.
            wanted = (self._settings.report and (used or last)) or (used and recording.is_on())
            # The snapshot is last: its many objects may start the collector, and so run Python.
            snapshot = plan_snapshot(readings, allocator) if wanted else None
            readings.take()
        return _Moment(tables, bool(used), snapshot, save_trace, self._gaps.texts[:])

    def _write(self, moment: _Moment, lines: list[str]) -> None:
        outcomes = []
        if self._recorder and moment.save_trace:
            outcomes.append(_attempt("trace", self._recorder.path, moment.save_trace))
        snapshot = moment.snapshot() | {"gaps": moment.gaps} if moment.snapshot else None
        if self._settings.report and snapshot:
            outcomes.append(self._write_report(snapshot, self._own(self._settings.report)))
        if moment.has_devices and snapshot and snapshot["history_is_on"]:
            found = find(snapshot, _HOLDERS_NAMED, self._settings.ignore)
            lines += [f"\n{each.holders_as_text()}" for each in found]
        remarks = list(simulator.notes) if (simulator := sim.current()) else []
        remarks += [f"these figures are not complete: {gap}" for gap in moment.gaps]
        if not (moment.has_devices or self._has_workers or moment.gaps):
            remarks.append("the program allocated no device memory")
        _say(lines + [f"allocator: {printable(remark)}" for remark in remarks + outcomes])
        installation.warn_if_displaced()

    def _table(self, table: summary.Table) -> str:
        worker = f"worker {self._worker}, " * bool(self._worker)
        table.title = (
            f"allocator: {worker}{'simulated ' * bool(sim.current())}{table.title.lower()}"
        )
        return table.as_text()

    def _write_report(self, snapshot: dict[str, Any], path: Path) -> str:
        title, ignore = self._settings.title, self._settings.ignore
        if self._settings.report_is_page:
            return _attempt("report", path, lambda: write_report(snapshot, path, title, ignore))
        return _attempt("snapshot", path, lambda: write_snapshot(snapshot, path))


def _attempt(kind: str, path: Path, write: Callable[[], None]) -> str:
    try:
        with as_usage_error():
            write()
    except UsageError as error:
        return str(error)
    return f"wrote the {kind} to {path}"


def _say(lines: list[str]) -> None:
    """Print the lines in one write, so that those of several workers do not interleave."""
    sys.stderr.write("".join(f"{line}\n" for line in lines))
    sys.stderr.flush()
