"""The allocator's state in PyTorch's snapshot format, and a digest of its placement."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from .. import _core
from .._backing import driver
from .._options import show
from .._pools.device import devices
from .._pools.heap import Heap
from .._pools.pool import Allocator
from .._pools.reach import NO_STREAM
from .snapshot_file import FORMAT_VERSION
from .stats import up_to_date_heaps

# In the order of `Action` in csrc/binding/history.h
_ACTIONS = (
    *("alloc", "free_requested", "free_completed"),
    *("segment_alloc", "segment_free", "segment_map", "segment_unmap"),
    *("oom", "annotate", "annotate"),
)
_ANNOTATIONS = {
    _core.ACTION_CAPTURE_BEGIN: "capture_begin",
    _core.ACTION_CAPTURE_END: "capture_end",
}

_Record = dict[str, Any]
_Row = tuple[int, int, int, int, int, int, int]


def take_snapshot(allocator: Allocator) -> _Record:
    heaps = [heap for index in sorted(devices) for heap in up_to_date_heaps(allocator, index)]
    layouts, events, stacks = _core.dump(tuple(heap.account for heap in heaps), True)
    frames = {
        key: [{"filename": file, "line": line, "name": name} for file, line, name in stack]
        for key, stack in stacks.items()
    }
    names = dict(allocator.pool_names)
    pool_ids = {pool: (0, pool - allocator.default.id) for pool in names}

    segments = [
        _segment(heap, pool_ids[heap.pool.id], segment, stream, rows, frames)
        for heap, layout in zip(heaps, layouts, strict=True)
        for segment, stream, all_rows in layout
        for rows in _mapped_stretches(all_rows)
    ]
    segments.sort(key=lambda segment: (segment["device"], segment["address"]))

    device_count = max(driver.device_count(), 1 + max(devices, default=0))
    traces: list[list[_Record]] = [[] for _ in range(device_count)]
    for action, device, pool, address, size, stream, time_us, stack in events:
        if pool not in pool_ids and action not in _ANNOTATIONS:
            continue  # another allocator's
        entry = {
            "action": _ACTIONS[action],
            "device_free" if action == _core.ACTION_OOM else "addr": address,
            "size": size,
            "stream": _stream(stream),
            "frames": frames[stack],
            "time_us": time_us,
            "pool_id": pool_ids.get(pool, (0, 0)),
        }
        if action in _ANNOTATIONS:
            entry["name"] = entry["user_metadata"] = _ANNOTATIONS[action]
        traces[device].append(entry)

    return {
        "format_version": FORMAT_VERSION,
        "allocator_settings": {
            name: show(value) if isinstance(value, Fraction) else value
            for name, value in dataclasses.asdict(allocator.options).items()
        },
        "pools": [{"id": pool_ids[pool], "name": name} for pool, name in names.items()],
        "segments": segments,
        "device_traces": traces,
    }


def _stream(key: int) -> int:
    """Per-thread streams, which share one handle, get small numbers that no real handle has."""
    return 0 if key == NO_STREAM else key if key >= 0 else driver.PER_THREAD_STREAM - 1 - key


def _mapped_stretches(rows: list[_Row]) -> Iterator[list[_Row]]:
    for unmapped, stretch in itertools.groupby(rows, lambda row: row[3] == _core.ARENA_UNMAPPED):
        if not unmapped:
            yield list(stretch)


def _segment(
    heap: Heap,
    pool_id: tuple[int, int],
    segment: _core.Segment,
    stream: int,
    rows: list[_Row],
    frames: dict[int, list[_Record]],
) -> _Record:
    blocks = [_block(segment.address, row, frames) for row in rows]
    allocated = [block for block in blocks if block["state"] == "active_allocated"]
    return {
        "device": heap.device.index,
        "address": blocks[0]["address"],
        "total_size": sum(block["size"] for block in blocks),
        "allocated_size": sum(block["size"] for block in allocated),
        "active_size": sum(block["size"] for block in blocks if block["state"] != "inactive"),
        "requested_size": sum(block["requested_size"] for block in allocated),
        "stream": _stream(rows[0][4] if segment.expandable else stream),
        "segment_type": "large" if segment.large else "small",
        "segment_pool_id": pool_id,
        "pool_name": heap.pool.name,
        "is_expandable": segment.expandable,
        "frames": [],
        "blocks": blocks,
    }


def _block(base: int, row: _Row, frames: dict[int, list[_Record]]) -> _Record:
    offset, size, state, kind, _, requested, stack = row
    states = {_core.BLOCK_FREE: "inactive", _core.BLOCK_ALLOCATED: "active_allocated"}
    block = {
        "address": base + offset,
        "size": size,
        "requested_size": requested,
        "state": states.get(state, "active_pending_free"),
        "frames": frames[stack],
    }
    if state == _core.BLOCK_HELD or (state == _core.BLOCK_FREE and kind == _core.ARENA_GRAPH):
        block["held_for_graph"] = True
    return block


def layout_digest(allocator: Allocator, device_indices: list[int]) -> str:
    """It leaves out addresses, serial numbers and stream handles, which differ between runs."""
    heaps = [heap for index in device_indices for heap in up_to_date_heaps(allocator, index)]
    layouts, _, _ = _core.dump(tuple(heap.account for heap in heaps), False)
    descriptions = []
    for heap, layout in zip(heaps, layouts, strict=True):
        streams: dict[int, int] = {}
        segments = [
            [
                (offset, size, state, kind, streams.setdefault(stream, len(streams)))
                for stretch in _mapped_stretches(rows)
                for offset, size, state, kind, stream, *_ in stretch
            ]
            for _, _, rows in sorted(layout, key=lambda entry: entry[0].serial)
        ]
        if segments := [segment for segment in segments if segment]:
            descriptions.append(ascii((heap.device.index, heap.pool.name, segments)))
    return hashlib.sha256("\n".join(sorted(descriptions)).encode()).hexdigest()[:32]
