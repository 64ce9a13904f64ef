"""One process under `run`: it is set up, and writes its files and its summary however it ends."""

import atexit
import multiprocessing.spawn
import multiprocessing.util
import os
import re
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .. import sim
from .._api import attachment, installation
from .._api.inspection import record_history
from .._cuda.streams import HOST
from .._device.device import is_dormant
from .._history import recording
from .._inspect import summary
from .._inspect.findings import find
from .._inspect.report import write_report
from .._inspect.snapshot import take_snapshot
from .._replay.recorder import Recorder
from .._text import printable
from .arguments import UsageError, as_usage_error
from .signals import DefaultActions

_REPORT_EVENTS = 1_000_000
_HOLDERS_NAMED = 5
_PATIENCE = 10  # seconds
_SUFFIX = re.compile(r"(?<=.)(\.\w+)?(\.(gz|xz))?$", re.IGNORECASE)


class Settings(NamedTuple):
    title: str
    options: dict[str, Any]
    simulated_bytes: int | None
    report: Path | None
    trace: Path | None
    attached: list[str]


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
        if settings.report:
            record_history(max_entries=_REPORT_EVENTS)
        with as_usage_error():
            self._begin(is_worker)

        atexit.register(self._finish)  # after the program's threads and its own exit handlers
        os.register_at_fork(before=self._note_worker, after_in_child=lambda: self._begin(True))
        self._follow_spawned_workers()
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
        inherited, self._recorder = self._recorder, None
        if inherited:
            inherited.stop()
        if self._settings.trace and not self._finished:
            self._recorder = Recorder(self._own(self._settings.trace))

    def _own(self, path: Path) -> Path:
        if not self._worker or (path.exists() and not path.is_file()):
            return path
        return path.with_name(_SUFFIX.sub(rf".{self._worker}\g<0>", path.name, count=1))

    def _note_worker(self) -> None:
        self._has_workers = True

    def _finish_with_worker(self) -> None:
        """A forked worker runs no exit handlers but these."""
        multiprocessing.util.Finalize(None, self._finish, exitpriority=-sys.maxsize)
        self._signals.repeat_sigterm()

    def _follow_spawned_workers(self) -> None:
        """A worker unpickles this data before it imports the program."""
        original = multiprocessing.spawn.get_preparation_data

        def get_preparation_data(name: str) -> dict[str, Any]:
            self._note_worker()
            data = original(name)
            if name == "ignore" and self._settings.simulated_bytes:
                # That is the fork server, which must not import CuPy ahead of the simulator.
                data.pop("init_main_from_path", None)
            return data | {"allocator": _StartsSession(self._settings)}

        multiprocessing.spawn.get_preparation_data = get_preparation_data

    def _terminate(self) -> None:
        self._terminated = True
        if not self._finishing:  # Otherwise this has interrupted the writing, which goes on.
            self._finish()

    def _interim(self) -> None:
        def write() -> None:
            with self._writing:
                self._write()

        with suppress(RuntimeError):  # No thread starts once Python is exiting.
            threading.Thread(target=write, name="allocator report").start()

    def _finish(self) -> None:
        self._finishing = True
        # An earlier report may be waiting for a lock that the signal has interrupted.
        self._writing.acquire(timeout=_PATIENCE if self._terminated else -1)
        try:
            self._write(last=True)
        finally:
            with suppress(RuntimeError):
                self._writing.release()
            self._finishing = False
            if self._terminated:
                self._signals.die_of(signal.SIGTERM)

    def _write(self, last: bool = False) -> None:
        if self._finished:
            return
        self._finished = last
        allocator = installation.last_installed()
        used = summary.devices_used(allocator)
        if self._worker and not used:
            return
        # With none in use, a snapshot would start CUDA, and spoil the program's later forks.
        wanted = (self._settings.report and (used or last)) or (used and recording.is_on())
        snapshot = take_snapshot(allocator) if wanted else None
        outcomes = self._write_files(snapshot)

        shown = used + [HOST] * bool(allocator.pinned and allocator.pinned.core.served)
        lines = [self._table(summary.Table(allocator, device)) for device in shown]
        if used and snapshot and recording.is_on():
            lines += [f"\n{each.holders_as_text()}" for each in find(snapshot, _HOLDERS_NAMED)]
        remarks = list(simulator.notes) if (simulator := sim.current()) else []
        if not used and not self._has_workers:
            remarks.append("the program allocated no device memory")
        lines += [f"allocator: {printable(remark)}" for remark in remarks + outcomes]
        # In one piece, since workers end together.
        sys.stderr.write("".join(f"{line}\n" for line in lines))
        sys.stderr.flush()
        installation.warn_if_displaced()

    def _table(self, table: summary.Table) -> str:
        worker = f"worker {self._worker}, " * bool(self._worker)
        table.title = (
            f"allocator: {worker}{'simulated ' * bool(sim.current())}{table.title.lower()}"
        )
        return table.as_text()

    def _write_files(self, snapshot: dict[str, Any] | None) -> list[str]:
        outcomes = []

        def attempt(kind: str, path: Path, write: Any) -> None:
            try:
                with as_usage_error():
                    write()
                outcomes.append(f"wrote the {kind} to {path}")
            except UsageError as error:
                outcomes.append(str(error))

        if self._recorder:
            attempt("trace", self._recorder.path, self._recorder.save)
            if attachment.attached:
                names = " or ".join(attachment.attached)
                outcomes.append(f"the trace has only CuPy's arrays, and none of {names}")
        if self._settings.report and snapshot:
            path = self._own(self._settings.report)
            attempt("report", path, lambda: write_report(snapshot, path, self._settings.title))
        return outcomes


class _StartsSession(NamedTuple):
    settings: Settings

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.settings, True)
