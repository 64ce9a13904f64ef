"""Segments as rows of pieces, few enough for a browser to draw."""

from collections.abc import Iterator
from typing import Any

from allocator._inspect.history import PoolId, Record, pool_of
from allocator._inspect.report.stacks import StackTable

# In the order of STATES in segment_map.js.
STATES = ALLOCATED, PENDING, HELD_FOR_GRAPH, CACHED = range(4)

MAX_SEGMENTS = 20_000
_MAX_PIECES = 100_000
_MAX_PIECES_PER_SEGMENT = 2_000


def bytes_by_state(blocks: list[Record]) -> list[int]:
    totals = [0] * len(STATES)
    for block in blocks:
        totals[_state(block)] += block["size"]
    return totals


def describe_segments(
    segments: list[Record], pool_numbers: dict[PoolId, int], stacks: StackTable, reserves: set[int]
) -> list[Record]:
    """The largest segments, largest first."""
    shown = sorted(segments, key=lambda segment: -segment["total_size"])[:MAX_SEGMENTS]
    blocks = sum(len(segment["blocks"]) for segment in shown)
    kept_share = _MAX_PIECES / max(blocks, _MAX_PIECES)
    return [
        {
            "pool": pool_numbers[pool_of(segment)],
            # As text: JavaScript's numbers stop being exact at 2**53.
            "address": hex(segment["address"]),
            "stream": hex(segment["stream"]),
            "size": segment["total_size"],
            "expandable": bool(segment.get("is_expandable")),
            "reserve": segment["address"] in reserves,
            "pieces": [_piece(run, stacks) for run in _runs(segment, kept_share)],
        }
        for segment in shown
    ]


def _state(block: Record) -> int:
    if block["state"] == "active_allocated":
        return ALLOCATED
    if block.get("held_for_graph"):
        return HELD_FOR_GRAPH
    return CACHED if block["state"] == "inactive" else PENDING


def _runs(segment: Record, kept_share: float) -> Iterator[list[Record]]:
    """Group neighbouring blocks that are too small to see. Larger ones stay on their own."""
    blocks = segment["blocks"]
    allowance = min(max(int(len(blocks) * kept_share), 4), _MAX_PIECES_PER_SEGMENT)
    grain = segment["total_size"] // allowance + 1 if len(blocks) > allowance else 0
    run: list[Record] = []
    run_size = 0
    for block in blocks:
        if run and max(run_size, block["size"]) >= grain:
            yield run
            run, run_size = [], 0
        run.append(block)
        run_size += block["size"]
    if run:
        yield run


def _piece(run: list[Record], stacks: StackTable) -> dict[str, Any]:
    if len(run) > 1:
        by_state = bytes_by_state(run)
        return {"size": sum(by_state), "blocks": len(run), "byState": by_state}
    block = run[0]
    piece = {"size": block["size"], "state": _state(block)}
    if piece["state"] != CACHED:
        piece["requested"] = block.get("requested_size", 0)
        piece["stack"] = stacks.number(block.get("frames", ()))
    return piece
