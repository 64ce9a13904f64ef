"""A program's allocations and frees, in the form that a replay walks fastest."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

FREE = -1
DEFAULT_STREAM = 0

_MAX_SIZE = 2**63 - 1


class TraceError(ValueError):
    """A file cannot be read as a trace. The message is one line: the file, the place, the cause."""


@dataclass(frozen=True)
class Trace:
    """Events as three parallel arrays, 16 bytes an event.

    `slots` numbers the blocks. A number is used again after its block is freed, so a replay keeps
    its blocks in a list of `slot_count` entries. `sizes` holds the bytes requested, never zero, or
    `FREE`. `streams` holds the stream that the block was allocated on: 0 is the default stream,
    used or not, and the others follow in order of first use.
    """

    name: str
    slots: array[int] = field(repr=False)
    sizes: array[int] = field(repr=False)
    streams: array[int] = field(repr=False)
    slot_count: int
    stream_count: int
    peak_live_bytes: int

    def __len__(self) -> int:
        return len(self.sizes)


class TraceBuilder:
    """Collects events whose blocks and streams go by any hashable names.

    An event that cannot have happened raises `ValueError` and changes nothing.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._slots = array("I")
        self._sizes = array("q")
        self._streams = array("I")
        self._stream_numbers: dict[Hashable, int] = {DEFAULT_STREAM: 0}
        # Each live block's allocation event. An empty block has none: it never reaches a device.
        self._live: dict[Hashable, int | None] = {}
        self._vacant_slots: list[int] = []
        self._slot_count = 0
        self._live_bytes = 0
        self._peak_live_bytes = 0

    def allocate(self, block: Hashable, size: int, stream: Hashable = DEFAULT_STREAM) -> None:
        if block in self._live:
            raise ValueError(f"block {block} is allocated again before it is freed")
        if not 0 <= size <= _MAX_SIZE:
            raise ValueError(f"size {size} is not between 0 and 2**63 - 1")
        if size == 0:
            self._live[block] = None
            return
        self._live[block] = len(self._sizes)
        self._slots.append(self._vacant_slots.pop() if self._vacant_slots else self._new_slot())
        self._sizes.append(size)
        self._streams.append(self._stream_numbers.setdefault(stream, len(self._stream_numbers)))
        self._live_bytes += size
        if self._live_bytes > self._peak_live_bytes:
            self._peak_live_bytes = self._live_bytes

    def free(self, block: Hashable) -> int:
        """Free a block, and return the size that it was allocated with."""
        if block not in self._live:
            raise ValueError(f"block {block} is freed, but was never allocated or is already free")
        event = self._live.pop(block)
        if event is None:
            return 0
        slot, size = self._slots[event], self._sizes[event]
        self._slots.append(slot)
        self._sizes.append(FREE)
        self._streams.append(self._streams[event])
        self._vacant_slots.append(slot)
        self._live_bytes -= size
        return size

    def build(self) -> Trace:
        """The finished trace. It takes over the builder's arrays, so add nothing afterwards."""
        return Trace(
            name=self._name,
            slots=self._slots,
            sizes=self._sizes,
            streams=self._streams,
            slot_count=self._slot_count,
            stream_count=len(self._stream_numbers),
            peak_live_bytes=self._peak_live_bytes,
        )

    def _new_slot(self) -> int:
        self._slot_count += 1
        return self._slot_count - 1
