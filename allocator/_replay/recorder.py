"""Recording the allocations of every thread, device and attached library as a CSV trace."""

import gzip
import lzma
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import _core
from .._api import named_pools
from .._api.installation import last_installed
from .._clients.cupy import hooks
from .._cuda.streams import Place
from .._files import atomic_write
from .._history import tracing
from .._history.readings import Readings
from .device_log import DeviceLog
from .gate import Gate
from .observer import entered_pool, serving_pool

_HEADER = b"op,id,size,stream,pool,options\n"
# In both formats, separately compressed pieces can be joined into a valid file.
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {".gz": gzip.compress, ".xz": lzma.compress}


class Recorder:
    """A MemoryHook for all threads, which also hears from attached libraries."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.gate = Gate()
        self._compress = _COMPRESSORS.get(path.suffix.lower(), bytes)
        self._folder = path.parent if path.is_file() or not path.exists() else None
        self._lock = threading.RLock()
        # Device 0's log is made now, so that an unwritable folder fails before the work.
        self._unused = {0: DeviceLog(0, self._folder, self._compress)}
        self._logs: dict[int, DeviceLog] = {}
        self._attached: dict[int, DeviceLog] = {}  # by address, the blocks that are not CuPy's
        self._gaps: list[str] = []
        self._process = os.getpid()
        hooks.observe(self)
        tracing.start(self)
        named_pools.observers.append(self._pool_call)

    def malloc_preprocess(self, device_id: int, size: int, **_: int) -> None:
        if log := self._enter(device_id, size):
            log.before_request(serving_pool())

    def malloc_postprocess(self, device_id: int, size: int, mem_ptr: int, **_: int) -> None:
        if log := self._log_of(device_id, size):
            try:
                self._take_frees()
                log.allocated(mem_ptr, size, Place(*_core.cupy_place()), serving_pool())
            finally:
                self.gate.leave()

    def free_preprocess(self, device_id: int, mem_size: int, mem_ptr: int, pmem_id: int) -> None:
        if device_id in self._logs and (log := self._enter(device_id, mem_size)):
            log.before_free(mem_ptr, pmem_id)

    def free_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, pmem_id: int) -> None:
        if device_id in self._logs and (log := self._log_of(device_id, mem_size)):
            try:
                log.after_free(mem_ptr, pmem_id, mem_size)
            finally:
                self.gate.leave()

    def _ignore(self, **_: int) -> None:
        """The other two callbacks say nothing that a trace needs."""

    alloc_preprocess = alloc_postprocess = _ignore

    def begin_request(self, place: Place, size: int) -> tracing.Finish:
        if not (log := self._enter(place.device, size)):
            return lambda address: None
        log.before_request(pool := entered_pool())

        def finish(address: int) -> None:
            try:
                with self._lock:
                    self._take_frees()
                    log.allocated(address, size, place, pool)
                    if address:
                        self._attached[address] = log
            finally:
                self.gate.leave()

        return finish

    def catch_up(self) -> None:
        self._take_frees()
        for log in self._own_logs():
            log.before_request(last_installed().default)

    def mark_gap(self, text: str) -> None:
        """Say that requests may be missing from here on."""
        with self._lock:
            self._gaps.append(text)
            for log in self._own_logs():
                log.mark_gap(text)

    @contextmanager
    def _pool_call(self) -> Iterator[None]:
        self.catch_up()
        try:
            yield
        except MemoryError as error:
            facts = vars(error)
            if "pool" in facts and (log := self._log_of(facts["device"], facts["requested_bytes"])):
                log.pool_call_failed(facts["requested_bytes"], facts["pool"])
            raise
        for device, budget in list(last_installed().budgets.items()):
            self._log_of(device, budget.core.reserved)
        for log in self._own_logs():
            log.follow_pools()

    def plan_save(self, readings: Readings) -> Callable[[], None]:
        """Return a function that writes the trace up to the moment of the readings."""
        self._take_frees()
        parts = [log.plan_contents(readings) for _, log in sorted(self._logs.copy().items())]

        def save() -> None:
            with atomic_write(self.path) as file:
                file.write(self._compress(_HEADER))
                for contents in parts:
                    file.writelines(contents())

        return save

    def save(self) -> None:
        """Write the trace so far. Recording goes on."""
        Readings.one(self.plan_save)

    def stop(self) -> None:
        hooks.stop_observing(self)
        tracing.stop(self)
        named_pools.observers.remove(self._pool_call)
        self._process = 0
        for log in (self._logs | self._unused).values():
            log.close()

    def _own_logs(self) -> list[DeviceLog]:
        return list(self._logs.values()) if os.getpid() == self._process else []

    def _log_of(self, device: int, size: int) -> DeviceLog | None:
        if not size or os.getpid() != self._process:
            return None
        if device not in self._logs:
            with self._lock:
                if device not in self._logs:
                    log = self._unused.pop(device, None)
                    self._logs[device] = log or DeviceLog(device, self._folder, self._compress)
                    for text in self._gaps:
                        self._logs[device].mark_gap(text)
        return self._logs[device]

    def _enter(self, device: int, size: int) -> DeviceLog | None:
        if log := self._log_of(device, size):
            self.gate.enter()
            if self._attached:
                self._take_frees()
        return log

    def _take_frees(self) -> None:
        """Record attached libraries' frees. Allocations call it first, as addresses are reused."""
        with self._lock:
            freed = defaultdict(list)
            for address in _core.take_freed():
                if log := self._attached.pop(address, None):
                    freed[log].append(address)
            for log, addresses in freed.items():
                log.freed_earlier(addresses)
