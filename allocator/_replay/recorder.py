"""Recording every thread's allocations as a CSV trace."""

import gzip
import itertools
import lzma
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import _core
from .._api import attachment, named_pools
from .._api.installation import last_installed
from .._clients.cupy import hooks
from .._cuda.streams import Place
from .._device import captures
from .._files import atomic_write
from .._pools.pool import PoolState
from .._text import printable
from .graph_inputs import HeldBlocks, graph_bytes
from .observer import Observer, serving_pool
from .trace import DEFAULT_POOL

_ROWS_PER_WRITE = 10_000
_COPY_BYTES = 1 << 20
# Compressed pieces, one after another, are a valid file.
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {".gz": gzip.compress, ".xz": lzma.compress}


class Recorder:
    """A MemoryHook for all threads. A trace is of one device: the first that allocates."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._compress = _COMPRESSORS.get(path.suffix.lower(), bytes)
        # With no name and no buffer, neither a kill nor a forked child can leave anything behind.
        folder = path.parent if path.is_file() or not path.exists() else None
        self._spool = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self._spooled = 0
        self._lock = threading.RLock()
        self._busy = False  # A destructor may interrupt this very thread.
        self._rows: list[str] = ["op,id,size,stream,pool,options\n"]
        self._ids = itertools.count()
        self._live: dict[int, tuple[str, PoolState, int]] = {}  # with the capture that made it
        self._freeing: dict[int, tuple[str, _core.PoolCore, int]] = {}
        self._held = HeldBlocks()
        self._streams = {0: 0}
        self._device: int | None = None
        self._observer: Observer
        self._process = os.getpid()
        hooks.observe(self)
        named_pools.observers.append(self._pool_call)

    def malloc_preprocess(self, device_id: int, size: int, **_: int) -> None:
        if self._records(device_id, size):
            self._alone(self._observer.before_request, serving_pool())

    def malloc_postprocess(self, device_id: int, size: int, mem_ptr: int, **_: int) -> None:
        if not self._records(device_id, size):
            return
        place, pool = Place(*_core.cupy_place()), serving_pool()
        self._alone(self._observer.follow_captures, place, pool)
        if not mem_ptr:  # What its recovery released will show as a trim.
            if not (pool.closed or pool.is_halted):
                self._add("fail", size=size, stream=place.stream, pool=pool.name)
            return
        row = self._add("a", next(self._ids), size, place.stream, pool.name)
        self._live[mem_ptr] = "f" + row[1:], pool, place.capture
        self._alone(self._observer.after_request)
        if len(self._rows) >= _ROWS_PER_WRITE:
            self._alone(self._flush)

    def free_preprocess(self, mem_ptr: int, pmem_id: int, **_: int) -> None:
        if mem_ptr in self._live and os.getpid() == self._process:
            row, pool, capture = self._live.pop(mem_ptr)
            self._alone(self._observer.before_request, pool)
            self._alone(self._observer.follow_captures, None, serving_pool())
            may_be_input = captures.any_graph_lives() and capture not in self._observer.graphs
            if may_be_input and (core := self._observer.core_of(pool)):
                self._freeing[pmem_id] = row, core, graph_bytes(core)
            else:
                self._rows.append(row)

    def free_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, pmem_id: int) -> None:
        if pmem_id in self._freeing:
            row, core, before = self._freeing.pop(pmem_id)
            if core.paused or graph_bytes(core) >= before + mem_size:
                self._held.add(row, core, mem_ptr)
            else:
                self._rows.append(row)
        if self._device is not None and self._records(device_id, mem_size):
            self._alone(self._observer.after_request)

    def _ignore(self, **_: int) -> None:
        """The other two callbacks say nothing that a trace needs."""

    alloc_preprocess = alloc_postprocess = _ignore

    @contextmanager
    def _pool_call(self) -> Iterator[None]:
        if self._is_recording():
            self._alone(self._observer.before_request, last_installed().default)
        try:
            yield
        except MemoryError as error:
            facts = vars(error)
            if "pool" in facts and self._records(facts["device"], size := facts["requested_bytes"]):
                self._alone(self._observer.before_request, last_installed().default)
                self._add("fail", size=size, stream=0, pool=facts["pool"])
            raise
        if self._device is None:
            for device, budget in list(last_installed().budgets.items()):
                self._records(device, budget.core.reserved)
        if self._is_recording():
            self._alone(self._observer.follow_pools)

    def save(self) -> None:
        """Write the trace so far. Recording goes on."""
        with self._lock:
            end, rows = self._spooled, self._rows[:]
        rows += [f"attach,,,,,{name}\n" for name in list(attachment.attached)]
        with atomic_write(self.path) as file:
            for start in range(0, end, _COPY_BYTES):
                file.write(os.pread(self._spool.fileno(), min(_COPY_BYTES, end - start), start))
            file.write(self._compress("".join(rows).encode()))

    def stop(self) -> None:
        hooks.stop_observing(self)
        named_pools.observers.remove(self._pool_call)
        self._process = 0
        self._spool.close()

    def _is_recording(self) -> bool:
        return self._device is not None and os.getpid() == self._process

    def _records(self, device: int, size: int) -> bool:
        if not size or os.getpid() != self._process:
            return False
        if self._device is None:
            with self._lock:
                if self._device is None:
                    self._observer = Observer(device, self._add, self._free_released)
                    self._device = device
        return device == self._device

    def _free_released(self, graphs_changed: bool) -> None:
        if graphs_changed or self._held.may_be_released():
            self._rows += self._held.take_released()

    def _alone(self, step: Callable[..., None], *arguments: object) -> None:
        with self._lock:
            if not self._busy:
                try:
                    self._busy = True
                    step(*arguments)
                finally:
                    self._busy = False

    def _add(
        self,
        op: str,
        id: object = "",
        size: object = "",
        stream: int | None = None,
        pool: str = DEFAULT_POOL,
        options: str = "",
    ) -> str:
        with self._lock:
            number = "" if stream is None else self._streams.setdefault(stream, len(self._streams))
        name = (
            ""
            if pool == DEFAULT_POOL and op in ("a", "fail", "capture", "end", "destroy")
            else pool
        )
        row = f"{op},{id},{size},{number},{_cell(name)},{_cell(options)}\n"
        self._rows.append(row)
        return row

    def _flush(self) -> None:
        count = len(self._rows)
        data = self._compress("".join(self._rows[:count]).encode())
        end = self._spooled + len(data)
        while data:
            data = data[os.pwrite(self._spool.fileno(), data, end - len(data)) :]
        # In one step, since a signal's handler may save the trace at any point.
        self._spooled, self._rows[:count] = end, []


def _cell(text: str) -> str:
    return text if text.isalnum() or not text else '"' + printable(text).replace('"', '""') + '"'
