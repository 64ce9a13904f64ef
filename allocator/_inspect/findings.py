"""What a snapshot says about who held the memory, as text and as plain data."""

from itertools import zip_longest
from typing import NamedTuple

from .._history.frames import Attribution, Ignore, short_names
from .._history.holders import Holders
from .._history.reasons import to_show
from .._sizes import format_bytes
from .._text import printable
from . import idle, segment_lives
from .history import Allocation, Failure, History, PoolId, Record, held, histories, pool_names

_MAX_FAILURES = 5
_MAX_NAME = 100


class Findings(NamedTuple):
    """Who held one device's memory, and which requests failed there."""

    device: int
    peak: Holders | None  # None without history
    now: Holders
    graphs: Holders
    pinning: Holders
    failure_count: int
    failures: list[tuple[Record, Holders]]  # the last few

    def holders_as_text(self) -> str:
        """Only the tables of holders, for a program that has just ended and printed its error."""
        fatal = [holders for facts, holders in self.failures if not facts["caught"]]
        others = [table for table in self._over_time() if table not in fatal]
        return "\n\n".join(map(str, others + fatal))

    def as_text(self) -> str:
        idle = [table for table in (self.graphs, self.pinning) if table.total_blocks]
        parts = list(map(str, self._over_time() + idle))
        if earlier := self.failure_count - len(self.failures):
            parts.append(f"Earlier failed requests, not shown: {earlier:,}")
        parts += [f"{_failure_as_text(facts)}\n{holders}" for facts, holders in self.failures]
        return "\n\n".join(parts)

    def _over_time(self) -> list[Holders]:
        return [self.now] if self.peak is None else [self.peak, self.now]

    def as_dict(self) -> Record:
        return {
            "device": self.device,
            "peak": None if self.peak is None else _as_dict(self.peak),
            "now": _as_dict(self.now),
            "held_for_graphs": _as_dict(self.graphs),
            "pinning_idle_memory": _as_dict(self.pinning),
            "failure_count": self.failure_count,
            "failures": [facts | {"held": _as_dict(holders)} for facts, holders in self.failures],
        }


def find(snapshot: Record, top: int | None = 10, ignore: Ignore = ()) -> list[Findings]:
    attribution = Attribution(snapshot.get("library_folders"), ignore)
    names = pool_names(snapshot)

    def on(device: int, history: History) -> Findings:
        def table(title: str, blocks: list[Allocation]) -> Holders:
            return Holders.of(held(blocks, names), f"{title} on device {device}", attribution, top)

        def at(step: int, when: str, pool: PoolId | None = None) -> Holders:
            return table(f"Held {when}", history.live_at(step, pool))

        peak = at(history.total.peak_step(), "at the peak") if history.events else None
        if peak is not None and (dropped := snapshot.get("dropped_events")):
            peak.note = (
                f"History dropped its first {dropped:,} events; this is the peak of the rest."
            )
        failures = history.failures()
        last = [
            (
                _facts(each, names, attribution),
                at(each.step, "at the failure", each.pool if each.at_pool_limit else None),
            )
            for each in failures[-_MAX_FAILURES:]
        ]
        now = at(history.last_step, "at the end")
        graphs = table("Held for graphs", idle.held_for_graphs(idle.with_graph_stacks(history)))
        reserves = segment_lives.reserves(history, snapshot, device)
        _, shares = idle.pinning(history.segments, reserves)
        pinning = table("Idle memory that small arrays pin", shares)
        return Findings(device, peak, now, graphs, pinning, len(failures), last)

    return [on(device, history) for device, history in histories(snapshot).items()]


def has_history(snapshot: Record) -> bool:
    """Whether history was on, though a device or a pool may have no events in it."""
    return bool(snapshot.get("history_is_on")) or any(snapshot["device_traces"])


def pool_notes(snapshot: Record) -> list[str]:
    """Notes on reserves and paused pools, which the segments alone would not explain."""
    notes = []
    for pool in snapshot.get("pools", ()):
        sizes = zip_longest(pool.get("paused_bytes", ()), pool.get("reserve_bytes", ()))
        for device, (paused, reserve) in enumerate(sizes):
            subject = f"Pool {pool['name'][:_MAX_NAME]!r} on device {device}"
            if paused:
                notes.append(f"{subject} is paused: its {format_bytes(paused)} is not counted.")
            elif reserve:
                notes.append(f"{subject} keeps a reserve of {format_bytes(reserve)}.")
    return notes


def _as_dict(holders: Holders) -> Record:
    return {
        "bytes": holders.total_bytes,
        "blocks": holders.total_blocks,
        "holders": [holder.as_dict() for holder in holders],
    }


def _facts(failure: Failure, names: dict[PoolId, str], attribution: Attribution) -> Record:
    event, site = failure.event, attribution.site(failure.event["frames"])
    return {
        "requested_bytes": event["size"],
        "filename": site["filename"],
        "line": site["line"],
        "pool": failure.pool and names.get(failure.pool),
        "caught": failure.caught,
        "device_free_bytes": event.get("device_free"),
        "limit": event.get("limit"),
        "pool_limit": event.get("pool_limit"),
        "reasons": event.get("reasons", {}),
        "ruled_out": event.get("ruled_out", []),
        "advice": event.get("advice", []),
    }


def _failure_as_text(facts: Record) -> str:
    (file,) = short_names([facts["filename"]]).values()
    heading = f"A request for {format_bytes(facts['requested_bytes'])} failed"
    heading += f" at {file}:{facts['line']}" if facts["line"] else ""
    heading += f" in pool {facts['pool']!r}" if facts["pool"] else ""
    reasons = to_show(facts["reasons"], facts["ruled_out"])
    lines = [
        heading + ", and the program went on" * facts["caught"],
        *(f"  - {source}: {reason}" for source, reason in reasons),
        *(["What would help:"] if facts["advice"] else []),
        *(f"  - {advice}" for advice in facts["advice"]),
    ]
    return "\n".join(map(printable, lines))
