"""The allocator's state in PyTorch's snapshot format, and a digest of its placement."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from .. import _core
from .._cuda import driver
from .._cuda.libraries import simulator
from .._device.device import devices
from .._history import recording, uncaught
from .._history.frames import library_folders
from .._history.readings import Readings
from .._history.recording import Block, Origin, Selection
from .._options import show
from .._pools.device_pool import DevicePool
from .._pools.pool import Allocator
from . import events
from .snapshot_file import FORMAT_VERSION
from .stats import up_to_date_pools

_UNMAPPED = _core.ARENA_UNMAPPED, _core.ARENA_TRANSIT

_Record = dict[str, Any]


class _Segment(NamedTuple):
    pool: DevicePool
    serial: int
    address: int
    large: int
    expandable: int
    stream: int
    stretches: list[list[Block]]  # runs of mapped blocks


def _pools_on(allocator: Allocator, indices: list[int]) -> list[DevicePool]:
    return [pool for index in indices for pool in up_to_date_pools(allocator, index)]


def _layout(pools: list[DevicePool], dump: recording.Dump) -> list[_Segment]:
    stretches = {
        serial: list(_mapped_stretches(list(blocks)))
        for serial, blocks in itertools.groupby(dump.blocks, lambda block: block.segment)
    }
    return [
        _Segment(pools[owner], serial, address, large, expandable, stream, stretches[serial])
        for owner, serial, address, large, expandable, stream in dump.segments
    ]


def pool_id(allocator: Allocator, pool: int) -> tuple[int, int]:
    return 0, pool - allocator.default.id


def take_snapshot(allocator: Allocator, only: Selection | None = None) -> _Record:
    """With `only`, other allocations are left out of the history, and their blocks look free."""
    return Readings.one(lambda readings: plan_snapshot(readings, allocator, only))


def plan_snapshot(
    readings: Readings, allocator: Allocator, only: Selection | None = None
) -> Callable[[], _Record]:
    """Return a function that builds the snapshot. It is slow, but reads no changing state."""
    pools = _pools_on(allocator, sorted(devices))
    dump = recording.plan_dump(readings, [pool.core for pool in pools], only.start if only else 0)
    names = dict(allocator.pool_names)
    pool_ids = {pool: pool_id(allocator, pool) for pool in names}
    device_count = max(driver.device_count(), 1 + max(devices, default=0))
    used = [index for index in list(devices) if index in allocator.device_pools] or [0]
    set_aside, fatal = _set_aside(allocator, device_count), uncaught.so_far()
    facts = {
        "format_version": FORMAT_VERSION,
        "simulated": bool(simulator()),
        "allocator_settings": {
            name: show(value) if isinstance(value, Fraction) else value
            for name, value in dataclasses.asdict(allocator.options).items()
        },
        "library_folders": library_folders(),
        "history_is_on": recording.is_on(),
        "pools": [
            {"id": pool_ids[pool], "name": name, **set_aside.get(pool, {})}
            for pool, name in names.items()
        ],
    }
    return lambda: facts | _contents(pools, dump(), pool_ids, only, fatal, used, device_count)


def _contents(
    pools: list[DevicePool],
    dump: recording.Dump,
    pool_ids: dict[int, tuple[int, int]],
    only: Selection | None,
    fatal: list[uncaught.Uncaught],
    used: list[int],
    device_count: int,
) -> _Record:
    layout = _layout(pools, dump)
    origins = {key: each for key, each in dump.origins.items() if not only or only.admits(each)}

    segments = [
        _segment(segment, pool_ids[segment.pool.core.pool_id], stretch, origins)
        for segment in layout
        for stretch in segment.stretches
    ]
    segments.sort(key=lambda segment: (segment["device"], segment["address"]))

    captures = {
        (segment.pool.device.index, segment.address + block.offset): block.capture
        for segment in layout
        for block in itertools.chain(*segment.stretches)
        if block.capture and block.state == _core.BLOCK_ALLOCATED
    }
    traces: list[list[_Record]] = [[] for _ in range(device_count)]
    for device, entry in events.entries(dump.events, origins, pool_ids, captures, fatal):
        if device is not None:
            traces[device].append(entry)
            continue
        for index in used:
            traces[index].append(dict(entry))  # PyTorch's viewer changes entries in place.
    return {"dropped_events": dump.dropped, "segments": segments, "device_traces": traces}


def _set_aside(allocator: Allocator, device_count: int) -> dict[int, dict[str, list[int]]]:
    """The reserve and paused bytes on each device, for the pools that have any."""
    found: dict[int, dict[str, list[int]]] = {}
    for index in range(device_count):
        for core in (pool.core for pool in allocator.pools_on(index)):
            for key, size in ("reserve_bytes", core.reserve), ("paused_bytes", core.paused_bytes):
                if size:
                    figures = found.setdefault(core.pool_id, {})
                    figures.setdefault(key, [0] * device_count)[index] = size
    return found


def _mapped_stretches(blocks: list[Block]) -> Iterator[list[Block]]:
    for unmapped, stretch in itertools.groupby(blocks, lambda b: b.kind in _UNMAPPED):
        if not unmapped:
            yield list(stretch)


def _segment(
    segment: _Segment,
    pool_id: tuple[int, int],
    stretch: list[Block],
    origins: dict[int, Origin],
) -> _Record:
    blocks = [_block(segment.address, block, origins.get(block.stack)) for block in stretch]
    allocated = [block for block in blocks if block["state"] == "active_allocated"]
    return {
        "device": segment.pool.device.index,
        "address": blocks[0]["address"],
        "total_size": sum(block["size"] for block in blocks),
        "allocated_size": sum(block["size"] for block in allocated),
        "active_size": sum(block["size"] for block in blocks if block["state"] != "inactive"),
        "requested_size": sum(block["requested_size"] for block in allocated),
        "stream": events.stream_number(segment.stream),
        "segment_type": "large" if segment.large else "small",
        "segment_pool_id": pool_id,
        "pool_name": segment.pool.name,
        "is_expandable": bool(segment.expandable),
        "frames": [],
        "blocks": blocks,
    }


def _block(base: int, row: Block, origin: Origin | None) -> _Record:
    states = {_core.BLOCK_FREE: "inactive", _core.BLOCK_ALLOCATED: "active_allocated"}
    block = {
        "address": base + row.offset,
        "size": row.size,
        "requested_size": row.requested,
        "state": states.get(row.state, "active_pending_free") if origin else "inactive",
        "frames": origin.frames if origin else [],
    }
    if origin and origin.label is not None:
        block["label"] = origin.label
    idle_in_graph = row.state == _core.BLOCK_FREE and row.kind == _core.ARENA_GRAPH
    if idle_in_graph or row.state == _core.BLOCK_HELD:
        block["held_for_graph"] = True
    return block


def layout_digest(allocator: Allocator, device_indices: list[int]) -> str:
    """Hash the layout, leaving out addresses, serials and stream handles, which vary by run."""
    descriptions = []
    pools = _pools_on(allocator, device_indices)
    layout = _layout(pools, recording.dump([pool.core for pool in pools]))
    for pool, members in itertools.groupby(layout, lambda segment: segment.pool):
        streams: dict[int, int] = {}
        segments = [
            [
                (*block[1:5], streams.setdefault(block.stream, len(streams)))
                for block in itertools.chain(*segment.stretches)
            ]
            for segment in sorted(members, key=lambda segment: segment.serial)
            if segment.stretches
        ]
        if segments:
            descriptions.append(ascii((pool.device.index, pool.name, segments)))
    return hashlib.sha256("\n".join(sorted(descriptions)).encode()).hexdigest()[:32]
