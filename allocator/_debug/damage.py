"""An array between its red zones, and the damage that has been found and not yet reported."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from .. import _core
from .._errors import CorruptionError
from .._sizes import round_up

# Floats read as NaN, and integers as -1.
POISON = 0xFF
# Red zones differ from the poison, so that an overrun shows even if it copies unwritten memory.
RED = 0xFB
_BYTES_SHOWN = 16
_MOST_LISTED = 10

_found: deque[CorruptionError] = deque()


class Stretch(NamedTuple):
    """A range of addresses that should all hold the same byte."""

    address: int
    size: int
    byte: int


class Change(NamedTuple):
    """The damaged part of a stretch, from the first byte that differs to the last."""

    address: int
    size: int
    first_bytes: bytes


def change_in(data: bytes, address: int, byte: int) -> Change | None:
    expected = bytes([byte])
    if data == expected * len(data):
        return None
    rest = data.lstrip(expected)
    changed = rest.rstrip(expected)
    return Change(address + len(data) - len(rest), len(changed), changed[:_BYTES_SHOWN])


@dataclass(eq=False)
class Array:
    address: int
    size: int
    device: int
    pool: str
    allocated_at: str
    freed_at: str | None = None

    @property
    def body(self) -> Stretch:
        return Stretch(self.address, self.size, POISON)

    @property
    def zones(self) -> tuple[Stretch, Stretch]:
        after = round_up(self.size, _core.HEAP_UNIT) - self.size + _core.RED_ZONE
        return (
            Stretch(self.address - _core.RED_ZONE, _core.RED_ZONE, RED),
            Stretch(self.address + self.size, after, RED),
        )

    @property
    def block_size(self) -> int:
        return round_up(self.size, _core.HEAP_UNIT) + 2 * _core.RED_ZONE

    def report(self, change: Change, writer: str = "Something") -> None:
        offset = change.address - self.address
        if offset < 0:
            where = f"{_count(-offset)} before the start of an array"
        elif offset >= self.size:
            where = f"{_count(offset - self.size)} after the end of an array"
        else:
            where = f"{_count(offset)} into a freed array"
        shown = change.first_bytes.hex(" ") + " ..." * (change.size > len(change.first_bytes))
        error = CorruptionError(
            f"{writer} wrote {_count(change.size)} ({shown}), beginning {where} of "
            f"{_count(self.size)} at {self.address:#x} in pool {self.pool!r} on device "
            f"{self.device}.\n  It was allocated at {self.allocated_at}\n  "
            + (f"It was freed at {self.freed_at}" if self.freed_at else "It has not been freed")
        )
        vars(error).update(vars(self), offset=offset, written=change.first_bytes)
        _found.append(error)


def _count(size: int) -> str:
    return f"{size:,} byte{'s' * (size != 1)}"


def raise_if_any() -> None:
    """Raise the first error found, with the others as its notes. Each is reported only once."""
    errors = []
    while _found:
        try:
            errors.append(_found.popleft())
        except IndexError:  # Another thread has taken it.
            break
    if not errors:
        return
    for other in errors[1:_MOST_LISTED]:
        errors[0].add_note(str(other))
    if len(errors) > _MOST_LISTED:
        errors[0].add_note(f"There is damage in {len(errors) - _MOST_LISTED} more places.")
    raise errors[0]
