"""Everything the page shows, in a form that a browser reads quickly."""

from collections import Counter, defaultdict
from itertools import pairwise

from allocator._history.frames import Attribution, Ignore, short_names
from allocator._history.reasons import to_show
from allocator._inspect import idle, segment_lives
from allocator._inspect.findings import has_history, pool_notes
from allocator._inspect.history import (
    Failure,
    History,
    PoolId,
    Record,
    histories,
    pool_names,
    pool_of,
)
from allocator._inspect.report.allocations import Sources
from allocator._inspect.report.segment_map import bytes_by_state, describe_segments
from allocator._inspect.report.stacks import StackTable, label
from allocator._inspect.series import Series
from allocator._text import printable

_MAX_FAILURES = 1000


def describe_snapshot(snapshot: Record, ignore: Ignore = ()) -> Record:
    names = _told_apart(pool_names(snapshot))
    stacks = StackTable(Attribution(snapshot.get("library_folders"), ignore))
    devices = [
        _device(history, names, stacks, segment_lives.reserves(history, snapshot, device))
        | {"index": device}
        for device, history in histories(snapshot).items()
    ]
    return {
        "simulated": bool(snapshot.get("simulated")),
        "fromPyTorch": "format_version" not in snapshot,
        "droppedEvents": snapshot.get("dropped_events", 0),
        "hasHistory": has_history(snapshot),
        "gaps": list(map(label, snapshot.get("gaps", ()))),
        "leastPinned": idle.WORTH_LISTING,
        "poolNotes": pool_notes(snapshot),
        "devices": devices,
        "frames": stacks.frames,
        "libraryFrames": stacks.library_frames,
        "shortNames": list(short_names(file for file, *_ in stacks.frames).items()),
        "stacks": stacks.stacks,
        "sites": stacks.sites,
    }


def _told_apart(names: dict[PoolId, str]) -> dict[PoolId, str]:
    """Number the pools that share a name, as a pool that was closed and opened again does."""
    uses: Counter[str] = Counter(names.values())
    seen: Counter[str] = Counter()
    numbered = {}
    for pool, name in sorted(names.items()):
        seen[name] += 1
        numbered[pool] = f"{name} #{seen[name]}" if uses[name] > 1 else name
    return numbered


def _device(
    history: History, names: dict[PoolId, str], stacks: StackTable, reserves: set[int]
) -> Record:
    segments = idle.with_graph_stacks(history)
    failures, captures = history.failures(), history.captures()
    known = {*history.pools, *(each.pool for each in failures if each.pool)}
    pools = sorted(known, key=lambda pool: (-max(history.pools[pool].reserved), pool))
    numbers = {pool: number for number, pool in enumerate(pools)}
    pool_segments: defaultdict[PoolId, list[Record]] = defaultdict(list)
    for segment in segments:
        pool_segments[pool_of(segment)].append(segment)
    sources = Sources(numbers, stacks)
    arrays, shares = map(sources.totals, idle.pinning(segments, reserves))
    lives = segment_lives.lives(history, reserves)
    homes = segment_lives.homes(lives, history.allocations)
    for each in history.captured():
        if id(each) in homes:
            lives[homes[id(each)]].is_set_aside = True
    pauses = [
        (first, last, numbers[pool]) for first, last, pool in history.pauses() if pool in known
    ]
    active = history.pools_with_events()
    return {
        **_usage(history.total, segments),
        "events": len(history.events),
        "timeGaps": [later - earlier for earlier, later in pairwise(history.times)],
        "pools": [
            {
                **_usage(history.pools[pool], pool_segments[pool]),
                "name": label(names.get(pool) or f"pool {pool}"),
                "hasEvents": pool in active,
                "reservedChanges": _reserved_changes(history.pools[pool]),
            }
            for pool in pools
        ],
        "failureCount": len(failures),
        "failures": [_failure(each, numbers, stacks) for each in failures[-_MAX_FAILURES:]],
        "captureCount": len(captures),
        "captures": captures,
        "labels": [(first, last, label(name)) for first, last, name in history.labels()],
        "allocations": sources.columns(history.allocations, homes),
        "pauses": pauses,
        "pinnableSizes": [0 if life.is_set_aside else life.size for life in lives],
        "heldForGraphs": sources.totals(idle.held_for_graphs(segments)),
        "pinning": [
            share | {"arrays": own["size"]} for own, share in zip(arrays, shares, strict=True)
        ],
        "sources": sources.rows,
        "segments": describe_segments(segments, numbers, stacks, reserves),
    }


def _usage(series: Series, segments: list[Record]) -> Record:
    return {
        "peakAllocated": max(series.allocated),
        "peakStep": series.peak_step(),
        "peakReserved": max(series.reserved),
        "reserved": series.reserved[-1],
        "byState": bytes_by_state([block for segment in segments for block in segment["blocks"]]),
        "segmentCount": len(segments),
    }


def _reserved_changes(series: Series) -> list[tuple[int, int]]:
    levels = zip(series.steps, pairwise([0, *series.reserved]), strict=True)
    return [(step, after - before) for step, (before, after) in levels if after != before]


def _failure(failure: Failure, pools: dict[PoolId, int], stacks: StackTable) -> Record:
    event = failure.event
    reasons = to_show(event.get("reasons", {}), event.get("ruled_out", ()))
    return {
        "step": failure.step,
        "size": event["size"],
        "stack": stacks.number(event["frames"]),
        "pool": failure.pool and pools[failure.pool],
        "caught": failure.caught,
        "atPoolLimit": failure.at_pool_limit,
        "deviceFree": event.get("device_free"),
        "limit": event.get("limit", 0),
        "poolLimit": event.get("pool_limit", 0),
        "reasons": [list(map(printable, pair)) for pair in reasons],
        "advice": list(map(printable, event.get("advice", ()))),
    }
