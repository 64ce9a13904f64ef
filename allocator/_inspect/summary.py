"""The statistics as a table for people."""

import html

from .._cuda.streams import HOST
from .._device.device import devices
from .._history.readings import Readings
from .._pools.pool import Allocator, PoolState
from .._sizes import format_bytes
from .._text import printable
from .stats import MemoryStats, plan_stats

_COLUMNS = {
    "allocated": "allocated_bytes",
    "peak": "peak_allocated_bytes",
    "reserved": "reserved_bytes",
    "peak reserved": "peak_reserved_bytes",
    "cached": "cached_bytes",
    "pending": "pending_bytes",
    "graphs": "graph_bytes",
}
HEADER = ["pool", *_COLUMNS]


class Table:
    """One device's figures, as text."""

    def __init__(self, allocator: Allocator, device: int, readings: Readings | None = None) -> None:
        """The figures are read now or, given `readings`, when the caller takes those."""
        own = readings or Readings()
        self.title = "Host" if device == HOST else f"Device {device}"
        self._total = plan_stats(own, allocator, device)
        pools = [] if device == HOST else _pools(allocator, device)
        self._rows = [
            (_name(allocator, device, pool), plan_stats(own, allocator, device, pool))
            for pool in pools
        ]
        if len(pools) != 1:
            self._rows.append(("all pools" if pools else "pinned", self._total))
        for pool in [] if device == HOST else list(allocator.device_pools.get(device, ())):
            if pool.is_overflow:  # Overflow is host memory, so it follows the device's total.
                self._rows.append((printable(pool.name), plan_stats(own, allocator, device, pool)))
        if not readings:
            own.take()

    @property
    def rows(self) -> list[list[str]]:
        return [_row(name, stats()) for name, stats in self._rows]

    @property
    def footer(self) -> str:
        total = self._total()
        return (
            f"{total.allocations:,} live in {_count(total.segments, 'segment')}, "
            f"{format_bytes(total.fragmented_bytes)} fragmented; {_count(total.hits, 'hit')}, "
            f"{_count(total.misses, 'miss', 'es')}, "
            f"{_count(total.device_allocs + total.device_frees, 'device call')}, "
            f"{_count(total.waits, 'wait')} ({total.wait_seconds:.3f} s), "
            f"{total.ooms:,} out of memory"
        )

    def as_text(self) -> str:
        rows = [HEADER, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        return "\n".join([self.title, lines[0], "-" * len(lines[0]), *lines[1:], self.footer])

    def as_html(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        body = row("th", HEADER) + "".join(row("td", cells) for cells in self.rows)
        return f"<table><caption>{self.title}</caption>{body}</table><p>{self.footer}</p>"


def _count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number:,} {noun}{ending * (number != 1)}"


def _pools(allocator: Allocator, device: int) -> list[PoolState]:
    present = list(allocator.device_pools.get(device, ()))
    closed = [pool for pool in present if pool.closed and not pool.is_overflow]
    return [allocator.default, *list(allocator.named.values()), *closed]


def _name(allocator: Allocator, device: int, pool: PoolState) -> str:
    core = allocator.budget(device, pool).core
    notes = {
        "closed": pool.closed,
        f"{format_bytes(core.reserve)} reserve": core.reserve,
        f"{format_bytes(core.paused_bytes)} paused": pool.is_paused,
    }
    return printable(pool.name) + "".join(f" ({note})" for note in notes if notes[note])


def _row(name: str, stats: MemoryStats) -> list[str]:
    return [name, *(format_bytes(getattr(stats, field)) for field in _COLUMNS.values())]


def devices_used(allocator: Allocator) -> list[int]:
    return sorted(index for index in list(devices) if allocator.pools_on(index))


class Summary(str):
    """Text that shows as itself at a prompt, and as a table in a notebook."""

    __slots__ = ("_html",)
    _html: str

    @classmethod
    def of(cls, tables: list[Table]) -> "Summary":
        summary = cls("\n\n".join(table.as_text() for table in tables))
        summary._html = "".join(table.as_html() for table in tables)
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html
