"""The rows of one device's trace."""

import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import _core
from .._api.installation import last_installed
from .._cuda.streams import Place
from .._device import captures
from .._history.readings import Readings
from .._pools.pool import PoolState
from .._text import printable
from .graph_inputs import HeldBlocks, graph_bytes
from .observer import Observer, serving_pool
from .trace import DEFAULT_POOL

_ROWS_PER_WRITE = 10_000
_COPY_BYTES = 1 << 20


class DeviceLog:
    """Collects one device's rows, and spools them to a temporary file. It is thread-safe."""

    def __init__(
        self, device: int, folder: Path | None, compress: Callable[[bytes], bytes]
    ) -> None:
        self._compress = compress
        # With no name and no buffer, neither a kill nor a forked child can leave anything behind.
        self._spool = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self._spooled = [0]
        self._lock = threading.RLock()
        self._busy = False  # A destructor may interrupt this very thread.
        self._rows: list[str] = [f"device,{device},,,,\n"]
        self._ids = itertools.count()
        self._live: dict[int, tuple[str, PoolState, int]] = {}  # free row, pool and capture
        self._freeing: dict[int, tuple[str, _core.PoolCore, int]] = {}
        self._held = HeldBlocks()
        self._graph_bytes: dict[_core.PoolCore, int] = {}  # at the last call of `freed_earlier`
        self._streams = {0: 0}
        self._observer = Observer(device, self._add, self._free_released)

    def before_request(self, pool: PoolState) -> None:
        self._alone(self._observer.before_request, pool)

    def allocated(self, address: int, size: int, place: Place, pool: PoolState) -> None:
        """Record a request. Address 0 is a failure; what its recovery released shows as a trim."""
        self._alone(self._observer.follow_captures, place, pool)
        if not address:
            if not (pool.closed or pool.is_halted):
                self._add("fail", size=size, stream=place.stream, pool=pool.name)
            return
        row = self._add("a", next(self._ids), size, place.stream, pool.name)
        self._live[address] = "f" + row[1:], pool, place.capture
        self._alone(self._observer.after_request)
        if len(self._rows) >= _ROWS_PER_WRITE:
            self._alone(self._flush)

    def before_free(self, address: int, identity: int) -> None:
        if address in self._live:
            row, pool, capture = self._live.pop(address)
            self.before_request(pool)
            self._alone(self._observer.follow_captures, None, serving_pool())
            if core := self._core_if_graph_may_hold(pool, capture):
                self._freeing[identity] = row, core, graph_bytes(core)
            else:
                self._rows.append(row)

    def after_free(self, address: int, identity: int, size: int) -> None:
        if identity in self._freeing:
            row, core, before = self._freeing.pop(identity)
            if core.paused or graph_bytes(core) >= before + size:
                self._held.add(row, core, address)
            else:
                self._rows.append(row)
        self._alone(self._observer.after_request)

    def freed_earlier(self, addresses: list[int]) -> None:
        """Record an attached library's frees, which are reported only after they happen."""
        now: dict[_core.PoolCore, int] = {}
        for address in addresses:
            row, pool, capture = self._live.pop(address)
            core = self._core_if_graph_may_hold(pool, capture)
            if core and core not in now:
                now[core] = graph_bytes(core)
            if core and (core.paused or now[core] != self._graph_bytes.get(core, 0)):
                self._held.add(row, core, address)
            else:
                self._rows.append(row)
        if not now.items() <= self._graph_bytes.items():
            self._graph_bytes |= now
            self._alone(self._free_released, True)

    def _core_if_graph_may_hold(self, pool: PoolState, capture: int) -> _core.PoolCore | None:
        may_be_input = captures.any_graph_lives() and capture not in self._observer.graphs
        return self._observer.core_of(pool) if may_be_input else None

    def pool_call_failed(self, size: int, pool: str) -> None:
        self.before_request(last_installed().default)
        self._add("fail", size=size, stream=0, pool=pool)

    def follow_pools(self) -> None:
        self._alone(self._observer.follow_pools)

    def mark_gap(self, text: str) -> None:
        self._add("gap", options=text)

    def plan_contents(self, readings: Readings) -> Callable[[], Iterator[bytes]]:
        spooled, rows = readings.add(self._spooled.copy), readings.add(self._rows.copy)

        def contents() -> Iterator[bytes]:
            (end,) = spooled()
            for start in range(0, end, _COPY_BYTES):
                yield os.pread(self._spool.fileno(), min(_COPY_BYTES, end - start), start)
            yield self._compress("".join(rows()).encode())

        return contents

    def close(self) -> None:
        self._spool.close()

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
            if pool == DEFAULT_POOL and op in ("a", "fail", "capture", "end", "destroy", "gap")
            else pool
        )
        row = f"{op},{id},{size},{number},{_cell(name)},{_cell(options)}\n"
        self._rows.append(row)
        return row

    def _flush(self) -> None:
        count = len(self._rows)
        data = self._compress("".join(self._rows[:count]).encode())
        end = self._spooled[0] + len(data)
        while data:
            data = data[os.pwrite(self._spool.fileno(), data, end - len(data)) :]
        # Both change in one statement, since a signal handler may save the trace at any point.
        self._spooled[0], self._rows[:count] = end, []


def _cell(text: str) -> str:
    return text if text.isalnum() or not text else '"' + printable(text).replace('"', '""') + '"'
