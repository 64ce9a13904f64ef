"""One device's past, rebuilt from its events and the segments they led to.

Time is counted in steps: step 0 is the state before the first recorded event, step `n` the state
after the n-th, and the last step is the snapshot itself. Recording may have begun late, or lost
its oldest events, so whatever the events do not explain is taken to have been there at step 0.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

from allocator._history.frames import Frames
from allocator._history.holders import Held
from allocator._inspect.series import Series

Record = dict[str, Any]
PoolId = tuple[int, int]

DEFAULT_POOL: PoolId = (0, 0)
SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}

_ROUNDING = 512


@dataclass(slots=True)
class Allocation:
    """A block that is in use from step `start` up to, but not at, step `end`."""

    pool: PoolId
    address: int
    size: int
    frames: Frames
    start: int
    end: int
    label: str | None = None


class Failure(NamedTuple):
    step: int
    event: Record
    pool: PoolId | None
    caught: bool
    at_pool_limit: bool  # If so, only the pool's own arrays were in the way.


def pool_of(segment: Record) -> PoolId:
    first, second = segment["segment_pool_id"]
    return first, second


def allocation_of(block: Record, segment: Record) -> Allocation:
    frames, label = block.get("frames", ()), block.get("label")
    return Allocation(pool_of(segment), block["address"], block["size"], frames, 0, 0, label)


def free_action(events: list[Record]) -> str:
    """Which of a free's two events ends a block's life. PyTorch can be told to omit either.

    The request is what the program did. The completion is only when the allocator noticed that
    other streams were done, so it is used only where the recording has no requests.
    """
    requested = any(event["action"] == "free_requested" for event in events)
    return "free_requested" if requested else "free_completed"


class History:
    """Every allocation's life, and the curves of allocated and reserved bytes that follow."""

    def __init__(self, segments: list[Record], events: list[Record], ours: bool = True) -> None:
        self.segments = segments
        self._ours = ours
        self.events = events
        self._owners = _Owners(segments, events)
        self.last_step = len(events) + 1
        self.times = _elapsed_times(events)
        self.allocations = self._pair_events()
        self.total = Series()
        self.pools: defaultdict[PoolId, Series] = defaultdict(Series)
        for step, pool, allocated, reserved in sorted(self._changes(), key=itemgetter(0)):
            self.total.change(step, allocated, reserved)
            self.pools[pool].change(step, allocated, reserved)

    def live_at(self, step: int, pool: PoolId | None = None) -> list[Allocation]:
        return [
            each
            for each in self.allocations
            if each.start <= step < each.end and pool in (None, each.pool)
        ]

    def pools_with_events(self) -> set[PoolId]:
        return {
            self._owners.pool(event, step)
            for step, event in enumerate(self.events, 1)
            if event["action"] != "annotate" and ("pool_id" in event or "addr" in event)
        }

    def failures(self) -> list[Failure]:
        last_success = max((each.start for each in self.allocations), default=0)
        failures = []
        for step, event in enumerate(self.events, 1):
            if event["action"] == "oom":
                pool = self._owners.pool(event, step) if "pool_id" in event else None
                caught = event.get("caught", step < last_success)
                reserved = self.pools[pool].reserved_at(step) if pool and pool in self.pools else 0
                limited = 0 < event.get("pool_limit", 0) < reserved + event["size"]
                failures.append(Failure(step, event, pool, caught, limited))
        return failures

    def captures(self) -> list[tuple[int, int]]:
        """The first and last step of each graph capture."""
        return [
            (first, last)
            for first, last, _ in self._spans("capture_begin", "capture_end", "stream")
        ]

    def labels(self) -> list[tuple[int, int, str]]:
        """The first and last step of each use of a label, with its name."""
        spans = self._spans("label_begin", "label_end", "label_id")
        return [(first, last, event.get("label", "")) for first, last, event in spans]

    def pauses(self) -> list[tuple[int, int, PoolId]]:
        """Each pause's first and last step, and its pool. A pause ends after its memory is back."""
        spans = self._spans("pause", "resume", "pool_id")
        return [(first, last, event.get("pool_id", DEFAULT_POOL)) for first, last, event in spans]

    def captured(self) -> Iterator[Allocation]:
        """The allocations made while a capture was open, in order."""
        spans = self.captures()[::-1]
        for each in self.allocations:
            while each.start and spans and spans[-1][1] < each.start:
                spans.pop()
            if each.start and spans and spans[-1][0] <= each.start:
                yield each

    def _spans(self, begin: str, end: str, paired_by: str) -> list[tuple[int, int, Record]]:
        """Pair up annotations. A span whose start or end is missing runs to the history's edge."""
        spans = []
        begun: dict[object, tuple[int, Record]] = {}
        for step, event in enumerate(self.events, 1):
            if event["action"] == "annotate":
                if event.get("name") == begin:
                    begun[event.get(paired_by)] = step, event
                elif event.get("name") == end:
                    spans.append((begun.pop(event.get(paired_by), (0,))[0], step, event))
        spans += [(step, self.last_step, event) for step, event in begun.values()]
        return sorted(spans, key=lambda span: (span[0], -span[1]))

    def _pair_events(self) -> list[Allocation]:
        allocations = []
        live: dict[int, Allocation] = {}
        free = free_action(self.events)
        for step, event in enumerate(self.events, 1):
            action = event["action"]
            if action != "alloc" and action != free:
                continue
            known = live.pop(event["addr"], None)
            if known is not None:
                known.end = step
            if action == "alloc":
                born = self._allocation(event, step, step, self.last_step)
                live[event["addr"]] = born
                allocations.append(born)
            elif known is None and free == "free_requested":
                allocations.append(self._allocation(event, step, 0, step))

        for pool, address, block in self._blocks_in_use():
            survivor = live.pop(address, None)
            if survivor is None:
                survivor = Allocation(pool, address, 0, (), 0, 0)
                allocations.append(survivor)
            # The block knows better: PyTorch may hand out more than the rounded request.
            survivor.pool, survivor.size = pool, block["size"]
            survivor.frames = block.get("frames") or survivor.frames
            survivor.label = block.get("label", survivor.label)
            survivor.end = self.last_step + 1
        return allocations

    def _allocation(self, event: Record, step: int, start: int, end: int) -> Allocation:
        size = -(-event["size"] // _ROUNDING) * _ROUNDING
        # Our free events carry the allocation's stack. PyTorch's may carry that of the free.
        frames = event.get("frames", ()) if start or self._ours else ()
        pool = self._owners.pool(event, step)
        return Allocation(pool, event["addr"], size, frames, start, end, event.get("label"))

    def _blocks_in_use(self) -> Iterator[tuple[PoolId, int, Record]]:
        for segment in self.segments:
            pool, address = pool_of(segment), segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    yield pool, address, block
                address += block["size"]

    def _changes(self) -> Iterator[tuple[int, PoolId, int, int]]:
        """Yield (step, pool, change in allocated bytes, change in reserved bytes)."""
        for each in self.allocations:
            yield each.start, each.pool, each.size, 0
            if each.end <= self.last_step:
                yield each.end, each.pool, -each.size, 0

        net: Counter[PoolId] = Counter()
        lowest: Counter[PoolId] = Counter()
        for step, event in enumerate(self.events, 1):
            if sign := SEGMENT_SIGNS.get(event["action"]):
                pool = self._owners.pool(event, step)
                net[pool] += sign * event["size"]
                lowest[pool] = min(lowest[pool], net[pool])
                yield step, pool, 0, sign * event["size"]

        final: Counter[PoolId] = Counter()
        for segment in self.segments:
            final[pool_of(segment)] += segment["total_size"]
        for pool in final.keys() | net.keys():
            # The two disagree only if recording stopped before the snapshot was taken.
            initial = max(final[pool] - net[pool], -lowest[pool])
            yield 0, pool, 0, initial
            yield self.last_step, pool, 0, final[pool] - initial - net[pool]


def histories(snapshot: Record) -> dict[int, History]:
    """The history of each device that has memory or events, or of device 0 if none has."""
    segments: defaultdict[int, list[Record]] = defaultdict(list)
    for segment in snapshot["segments"]:
        segments[segment["device"]].append(segment)
    traces = {device: events for device, events in enumerate(snapshot["device_traces"]) if events}
    return {
        device: History(segments[device], traces.get(device, []), "format_version" in snapshot)
        for device in sorted(segments.keys() | traces.keys()) or [0]
    }


def pool_names(snapshot: Record) -> dict[PoolId, str]:
    names = {DEFAULT_POOL: "default"}
    names |= {
        pool_of(each): each["pool_name"] for each in snapshot["segments"] if "pool_name" in each
    }
    names |= {tuple(pool["id"]): pool["name"] for pool in snapshot.get("pools", ())}
    return names


def held(allocations: list[Allocation], names: dict[PoolId, str]) -> Iterator[Held]:
    for each in allocations:
        yield Held(each.size, each.frames, names.get(each.pool) or f"pool {each.pool}", each.label)


class _Owners:
    """Finds an event's pool. Older PyTorch names none, which leaves only the address."""

    def __init__(self, segments: list[Record], events: list[Record]) -> None:
        self._segments = sorted(segments, key=itemgetter("address"))
        self._addresses = [segment["address"] for segment in self._segments]
        self._created = {
            event["addr"]: step
            for step, event in enumerate(events, 1)
            if event["action"] == "segment_alloc"
        }

    def pool(self, event: Record, step: int) -> PoolId:
        if "pool_id" in event:
            first, second = event["pool_id"]
            return first, second
        if index := bisect_right(self._addresses, event["addr"]):
            segment = self._segments[index - 1]
            inside = event["addr"] < segment["address"] + segment["total_size"]
            if inside and step >= self._created.get(segment["address"], 0):
                return pool_of(segment)
        return DEFAULT_POOL


def _elapsed_times(events: list[Record]) -> list[float]:
    """Microseconds since the first event, by step. They never go back, though clocks do."""
    start = next((event["time_us"] for event in events if "time_us" in event), 0)
    elapsed = (event.get("time_us", start) - start for event in events)
    times = list(accumulate(elapsed, max, initial=0))
    return [*times, times[-1]]
