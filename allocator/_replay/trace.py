"""A program's allocations and frees, in the form that a replay walks fastest."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._sizes import format_bytes

FREE = -1
DEFAULT_STREAM = 0
DEFAULT_POOL = "default"

_MAX_SIZE = 2**63 - 1


class TraceError(ValueError):
    """A file cannot be read as a trace. The message is one line: the file, the place, the cause."""


class Step(NamedTuple):
    """Something rarer than an allocation or a free. It comes after `position` events."""

    position: int
    op: Literal[
        "pool", "trim", "close", "pause", "resume", "capture", "fork", "end", "destroy", "fail"
    ]
    pool: int = 0
    stream: int = 0
    graph: Hashable = None
    shared: bool = False  # The graph shares memory with the pool's others.
    size: int = 0
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Trace:
    """Events as four parallel arrays, 20 bytes an event, and the steps between them.

    `slots` numbers the blocks. A number is used again after its block is freed, so a replay keeps
    its blocks in a list of `slot_count` entries. `sizes` holds the bytes requested, never zero, or
    `FREE`. `streams` holds the stream that the block was allocated on: 0 is the default stream,
    used or not, and the others follow in order of first use. `pools` indexes `pool_names`, in
    which a name that was closed and opened again is there twice. A paused block is not live.

    `steps` has at most one failed request: the last, if no allocation follows it. `needed_bytes` is
    the live peak including that request. `notes` say what the trace is known to lack.
    """

    name: str
    slots: array[int] = field(repr=False)
    sizes: array[int] = field(repr=False)
    streams: array[int] = field(repr=False)
    pools: array[int] = field(repr=False)
    slot_count: int
    stream_count: int
    peak_live_bytes: int
    needed_bytes: int
    pool_names: tuple[str, ...]
    options: dict[str, Any]
    steps: tuple[Step, ...] = field(repr=False)
    notes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def pausing_pools(self) -> set[int]:
        return {step.pool for step in self.steps if step.op == "pause"}


class TraceBuilder:
    """Collects events whose blocks, streams and graphs go by any hashable names.

    An event that cannot have happened raises `ValueError` and changes nothing.
    """

    def __init__(self, name: str) -> None:
        self.notes: list[str] = []
        self._name = name
        self._slots = array("I")
        self._sizes = array("q")
        self._streams = array("I")
        self._pools = array("I")
        self._pool_numbers = {DEFAULT_POOL: 0}  # open pools only
        self._pool_names = [DEFAULT_POOL]
        self._pool_bytes = [0]
        self._paused: list[int] = []
        self._stream_numbers: dict[Hashable, int] = {DEFAULT_STREAM: 0}
        # Each live block's allocation event. An empty block has none: it never reaches a device.
        self._live: dict[Hashable, int | None] = {}
        self._vacant_slots: list[int] = []
        self._slot_count = 0
        self._live_bytes = 0
        self._peak_live_bytes = 0
        self._older: list[tuple[int, int, int]] = []  # slot, size and stream
        self._options: dict[str, Any] | None = None
        self._steps: list[Step] = []
        self._captures: dict[Hashable, list[int]] = {}  # each open capture's streams
        self._graphs: set[Hashable] = set()
        self._failures = 0
        self._last_failure: tuple[int, Step, int] | None = None  # with its index, and bytes needed

    def allocate(
        self,
        block: Hashable,
        size: int,
        stream: Hashable = DEFAULT_STREAM,
        pool: str = DEFAULT_POOL,
    ) -> None:
        if block in self._live:
            raise ValueError(f"block {block} is allocated again before it is freed")
        _check(size)
        if size == 0:
            self._live[block] = None
            return
        if (number := self._pool(pool)) in self._paused:  # A thread's row may be a little early.
            self.resume(pool)
        self._live[block] = len(self._sizes)
        slot = self._vacant_slots.pop() if self._vacant_slots else self._new_slot()
        self._append(slot, size, self._stream(stream), number)
        self._pool_bytes[number] += size
        self._grow(size)

    def free(self, block: Hashable) -> int:
        """Free a block, and return the size that it was allocated with."""
        if block not in self._live:
            raise ValueError(f"block {block} is freed, but was never allocated or is already free")
        event = self._live.pop(block)
        if event is None:
            return 0
        slot, size, pool = self._slots[event], self._sizes[event], self._pools[event]
        self._append(slot, FREE, self._streams[event], pool)
        self._vacant_slots.append(slot)
        self._pool_bytes[pool] -= size
        if pool not in self._paused:
            self._live_bytes -= size
        return size

    def is_live(self, block: Hashable) -> bool:
        return block in self._live

    def free_older(self, size: int, stream: Hashable) -> None:
        """Free a block that has been live since before the first event."""
        if _check(size):
            self._older.append((slot := self._new_slot(), size, number := self._stream(stream)))
            self._append(slot, FREE, number, 0)
            self._peak_live_bytes += size
            if self._last_failure:
                self._last_failure = *self._last_failure[:2], self._last_failure[2] + size

    def fail(self, size: int, stream: Hashable = DEFAULT_STREAM, pool: str = DEFAULT_POOL) -> None:
        """Note a failed request. In a paused pool, it stands for a failed `resume()`."""
        if size := min(size, _MAX_SIZE):
            step = Step(len(self._sizes), "fail", self._pool(pool), self._stream(stream), size=size)
            self._last_failure = len(self._steps), step, self._live_bytes + size
            self._failures += 1

    def set_options(self, pool: str, options: dict[str, Any]) -> None:
        """Set a pool's options, or the overall ones for the default pool.

        Once a pool is open, only its limit changes.
        """
        if pool == DEFAULT_POOL and self._options is None:
            self._options = options
        else:
            self._step("pool", pool=self._pool(pool), options=options)

    def mark_gap(self, cause: str) -> None:
        self.notes.append(f"from event {len(self._sizes) + 1:,} on, it is not complete: {cause}")

    def trim(self, pool: str) -> None:
        self._step("trim", pool=self._pool(pool))

    def close(self, pool: str) -> None:
        if pool == DEFAULT_POOL:
            raise ValueError("the default pool cannot be closed")
        self._step("close", pool=self._pool(pool))
        del self._pool_numbers[pool]

    def pause(self, pool: str) -> None:
        if self._captures:
            raise ValueError("a pool cannot be paused while a capture is open")
        if (number := self._pool(pool)) not in self._paused:
            self._paused.append(number)
            self._live_bytes -= self._pool_bytes[number]
            self._step("pause", pool=number)

    def resume(self, pool: str) -> None:
        """Resume the last pool of that name to be paused, even if it has been closed since."""
        if numbers := [number for number in self._paused if self._pool_names[number] == pool]:
            self._paused.remove(number := numbers[-1])
            self._grow(self._pool_bytes[number])
            self._step("resume", pool=number)

    def capture(
        self, graph: Hashable, stream: Hashable, pool: str = DEFAULT_POOL, shared: bool = False
    ) -> None:
        """Begin a capture, or fork one that is open to another stream."""
        number = self._stream_numbers.get(stream)
        if number == 0:
            raise ValueError("the default stream cannot be captured")
        if graph in self._graphs:
            raise ValueError(f"graph {graph} is captured again before it is destroyed")
        if any(number in streams for streams in self._captures.values()):
            raise ValueError(f"stream {stream} is being captured already")
        streams, number = self._captures.setdefault(graph, []), self._stream(stream)
        op = "fork" if streams else "capture"
        self._step(op, pool=self._pool(pool), stream=number, graph=graph, shared=shared)
        streams.append(number)

    def end_capture(self, graph: Hashable) -> None:
        if not self._captures.pop(graph, None):
            raise ValueError(f"the capture of graph {graph} ends, but is not open")
        self._graphs.add(graph)
        self._step("end", graph=graph)

    def destroy(self, graph: Hashable) -> None:
        if graph not in self._graphs:
            raise ValueError(f"graph {graph} is destroyed, but no capture of it has ended")
        self._graphs.remove(graph)
        self._step("destroy", graph=graph)

    def build(self) -> Trace:
        """The finished trace. It takes over the builder's arrays, so add nothing afterwards."""
        needed = self._peak_live_bytes
        if self._last_failure:
            index, step, with_request = self._last_failure
            self._steps.insert(index, step)
            needed = max(needed, with_request)
            self.notes.append(
                f"the recording ends in a failed request for {format_bytes(step.size)}; it is "
                "replayed, and must fit, but the peaks and device calls leave it out"
            )
        if earlier := self._failures - bool(self._last_failure):
            self.notes.append(
                f"failed requests that the program went on from are left out: {earlier:,}"
            )
        if older := len(self._older):
            firsts = *zip(*self._older, strict=True), [0] * older
            columns = self._slots, self._sizes, self._streams, self._pools
            for column, first in zip(columns, firsts, strict=True):
                column[:0] = array(column.typecode, first)
            self.notes.append(
                f"the log starts after the program did, so earlier peaks are missing; blocks that "
                f"it frees without allocating are taken as live from the start: {older:,}"
            )
        return Trace(
            name=self._name,
            slots=self._slots,
            sizes=self._sizes,
            streams=self._streams,
            pools=self._pools,
            slot_count=self._slot_count,
            stream_count=len(self._stream_numbers),
            peak_live_bytes=self._peak_live_bytes,
            needed_bytes=needed,
            pool_names=tuple(self._pool_names),
            options=self._options or {},
            steps=tuple(step._replace(position=step.position + older) for step in self._steps),
            notes=tuple(self.notes),
        )

    def _grow(self, size: int) -> None:
        self._last_failure = None
        self._live_bytes += size
        if self._live_bytes > self._peak_live_bytes:
            self._peak_live_bytes = self._live_bytes

    def _append(self, slot: int, size: int, stream: int, pool: int) -> None:
        self._slots.append(slot)
        self._sizes.append(size)
        self._streams.append(stream)
        self._pools.append(pool)

    def _step(self, op: Any, **facts: Any) -> None:
        self._steps.append(Step(len(self._sizes), op, **facts))

    def _stream(self, name: Hashable) -> int:
        return self._stream_numbers.setdefault(name, len(self._stream_numbers))

    def _pool(self, name: str) -> int:
        if name not in self._pool_numbers:
            self._pool_numbers[name] = len(self._pool_names)
            self._pool_names.append(name)
            self._pool_bytes.append(0)
        return self._pool_numbers[name]

    def _new_slot(self) -> int:
        self._slot_count += 1
        return self._slot_count - 1


def _check(size: int) -> int:
    if not 0 <= size <= _MAX_SIZE:
        raise ValueError(f"size {size} is not between 0 and 2**63 - 1")
    return size
