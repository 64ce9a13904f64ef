"""Which source lines are responsible for memory that no array uses but cannot be released."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from .._sizes import MiB
from .history import Allocation, History, Record, allocation_of

# Any program with a small array has a segment or two that are nearly empty.
WORTH_LISTING = 8 * MiB


def with_graph_stacks(history: History) -> list[Record]:
    """The segments, with each graph's idle blocks split by the allocation that last used them."""
    gaps = sorted(
        (block["address"], block["address"] + block["size"])
        for segment in history.segments
        for block in segment["blocks"]
        if _is_idle_in_graph(block)
    )
    if not gaps:
        return history.segments
    pieces: dict[int, tuple[int, Allocation | None]] = {}  # start -> (end, last user)
    for user in reversed(list(history.captured())):
        low, high = user.address, user.address + user.size
        index = bisect_left(gaps, (high,))
        while index and gaps[index - 1][1] > low:
            index -= 1
            start, end = gaps[index]
            pieces[max(start, low)] = min(end, high), user
            gaps[index : index + 1] = [(a, b) for a, b in ((start, low), (high, end)) if a < b]
    pieces |= {start: (end, None) for start, end in gaps}

    def cut(block: Record) -> Iterator[Record]:
        start, end = block["address"], block["address"] + block["size"]
        while _is_idle_in_graph(block) and start < end and start in pieces:
            stop, user = pieces.pop(start)
            origin = {"frames": user.frames, "label": user.label} if user else {}
            yield block | origin | {"address": start, "size": min(stop, end) - start}
            start = stop
        if start < end:
            yield block | {"address": start, "size": end - start}

    return [
        segment | {"blocks": [piece for block in segment["blocks"] for piece in cut(block)]}
        if any(map(_is_idle_in_graph, segment["blocks"]))
        else segment
        for segment in history.segments
    ]


def _is_idle_in_graph(block: Record) -> bool:
    return bool(block.get("held_for_graph")) and block["state"] == "inactive"


def held_for_graphs(segments: list[Record]) -> list[Allocation]:
    return [
        allocation_of(block, segment)
        for segment in segments
        for block in segment["blocks"]
        if block.get("held_for_graph")
    ]


def pinning(
    segments: list[Record], reserves: set[int]
) -> tuple[list[Allocation], list[Allocation]]:
    """The arrays in segments that are mostly cache, and each one's share of that cache.

    An expandable segment gives its idle pages back, and a reserve is meant to stay, so nothing
    pins either.
    """
    arrays, shares = [], []
    for segment in segments:
        blocks = [block for block in segment["blocks"] if not block.get("held_for_graph")]
        idle = sum(block["size"] for block in blocks if block["state"] == "inactive")
        live = [block for block in blocks if block["state"] == "active_allocated"]
        used = sum(block["size"] for block in live)
        if 0 < used < idle and not (segment.get("is_expandable") or segment["address"] in reserves):
            for block in live:
                arrays.append(allocation_of(block, segment))
                shares.append(replace(arrays[-1], size=idle * block["size"] // used))
    return (arrays, shares) if sum(each.size for each in shares) >= WORTH_LISTING else ([], [])
