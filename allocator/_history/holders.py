"""Blocks, grouped by the source line that they are charged to."""

import dataclasses
import html
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._sizes import format_bytes
from .._text import printable
from .frames import UNKNOWN, Attribution, Frames, short_names, without_launcher


class Held(NamedTuple):
    """A block, with the stack that allocated it."""

    size: int
    frames: Frames
    pool: str
    label: str | None


def holder_key(block: Held, attribution: Attribution) -> object:
    """The key that groups blocks into a holder: the file, the line and the pool.

    The function is left out, so that a comprehension and the code around it are one holder. It
    stands in for the line only in native code that has none.
    """
    site = attribution.site(block.frames)
    return site["filename"], site["line"] or site["name"], block.pool


class StackFrame(NamedTuple):
    filename: str
    line: int
    name: str


@dataclasses.dataclass(frozen=True)
class Holder:
    """The memory that one source line holds, in one pool.

    `label` is None unless all of it has the same one. `labels` has the bytes under each.
    `stacks` has each way that the line was reached, the largest first. A stack's frames are
    `(filename, line, name)`, innermost first.
    """

    __module__ = "allocator"

    filename: str
    line: int
    name: str
    pool: str
    label: str | None
    bytes: int
    blocks: int
    stacks: tuple[tuple[StackFrame, ...], ...] = dataclasses.field(repr=False)
    labels: tuple[tuple[str, int], ...] = dataclasses.field(default=(), repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        stacks = [[frame._asdict() for frame in stack] for stack in self.stacks]
        return {**vars(self), "stacks": stacks, "labels": dict(self.labels)}


class Holders(list[Holder]):
    """Holders, largest first, which print as a table. The totals include those beyond `top`."""

    title = "Held"
    total_bytes = 0
    total_blocks = 0
    note = ""

    @classmethod
    def of(
        cls,
        blocks: Iterable[Held],
        title: str,
        attribution: Attribution,
        top: int | None,
        by_label: bool = False,
    ) -> "Holders":
        # Many blocks share one list of frames, which is looked at once.
        alike: defaultdict[object, list[Held]] = defaultdict(list)
        for block in blocks:
            alike[id(block.frames), block.pool, block.label].append(block)
        lines: defaultdict[object, list[list[Held]]] = defaultdict(list)
        for group in alike.values():
            lines[holder_key(group[0], attribution), by_label and group[0].label].append(group)
        found = sorted(
            (_holder(groups, attribution) for groups in lines.values()),
            key=lambda each: (-each.bytes, each.filename, each.line, each.pool, each.label or ""),
        )
        holders = cls(found[:top])
        holders.title = title
        holders.total_bytes = sum(holder.bytes for holder in found)
        holders.total_blocks = sum(holder.blocks for holder in found)
        return holders

    def _places(self) -> list[str]:
        short = short_names(holder.filename for holder in self)
        return [
            "(no stack)"
            if holder.filename == UNKNOWN["filename"]
            else printable(f"{short[holder.filename]}:{holder.line}")
            for holder in self
        ]

    def _heading(self) -> str:
        if not self.total_blocks:
            return f"{self.title}: nothing"
        return f"{self.title}: {format_bytes(self.total_bytes)} in {_blocks(self.total_blocks)}"

    def _rows(self) -> list[list[str]]:
        rows = [["size", "blocks", "line", "function", "pool", "label"]]
        for each, place in zip(self, self._places(), strict=True):
            names = map(printable, (each.name, each.pool, _labels(each)))
            rows.append([format_bytes(each.bytes), f"{each.blocks:,}", place, *names])
        if blocks := self.total_blocks - sum(holder.blocks for holder in self):
            size = self.total_bytes - sum(holder.bytes for holder in self)
            rows.append([format_bytes(size), f"{blocks:,}", "(others)", "", "", ""])
        labelled = any(holder.labels for holder in self)
        return [row if labelled else row[:-1] for row in rows] if len(rows) > 1 else []

    def in_one_line(self) -> str:
        several = len({holder.pool for holder in self}) > 1
        return "; ".join(
            f"{place} holds {format_bytes(holder.bytes)} in {_blocks(holder.blocks)}"
            + f" of pool {holder.pool!r}" * several
            for holder, place in zip(self, self._places(), strict=True)
        )

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(["", *map(str.rjust, row[:2], widths), *map(str.ljust, row[2:], widths[2:])])
            for row in rows
        ]
        return "\n".join(filter(None, [self._heading(), *map(str.rstrip, lines), self.note]))

    def _repr_html_(self) -> str:
        body = "".join(
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for number, row in enumerate(self._rows())
            for tag in ["td" if number else "th"]
        )
        caption = html.escape(". ".join(filter(None, [self._heading(), self.note])))
        return f"<table><caption>{caption}</caption>{body}</table>"


def _labels(holder: Holder) -> str:
    if holder.label or not holder.labels:
        return holder.label or ""
    (largest, size), *others = holder.labels
    return f"{largest} ({format_bytes(size)})" + f" and {len(others):,} more" * bool(others)


def _blocks(count: int) -> str:
    return f"{count:,} block" + "s" * (count != 1)


def _holder(groups: list[list[Held]], attribution: Attribution) -> Holder:
    sizes = [sum(block.size for block in group) for group in groups]
    stacks: Counter[tuple[StackFrame, ...]] = Counter()
    labels: Counter[str | None] = Counter()
    for group, size in zip(groups, sizes, strict=True):
        labels[group[0].label] += size
        frames = without_launcher(group[0].frames)
        stacks[tuple(StackFrame(f["filename"], f["line"], f["name"]) for f in frames)] += size
    largest = groups[sizes.index(max(sizes))][0]
    site = attribution.site(largest.frames)
    return Holder(
        site["filename"],
        site["line"],
        site["name"],
        largest.pool,
        largest.label if len(labels) == 1 else None,
        sum(sizes),
        sum(map(len, groups)),
        tuple(stack for stack, _ in stacks.most_common() if stack),
        tuple((label, size) for label, size in labels.most_common() if label),
    )
