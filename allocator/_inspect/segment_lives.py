"""When each segment was held, and which of them are reserves."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass

from .history import Allocation, History, Record, pool_of


@dataclass(slots=True)
class Life:
    """A segment that is not expandable, from step `start` up to, but not at, step `end`."""

    address: int
    size: int
    start: int
    end: int
    # Whether its free memory is kept on purpose, for a reserve or for a graph.
    is_set_aside: bool = False


def reserves(history: History, snapshot: Record, device: int) -> set[int]:
    """The addresses of the snapshot's segments that are reserves. A reserve is one segment."""
    sizes = {
        tuple(pool["id"]): sum(pool.get("reserve_bytes", ())[device : device + 1])
        for pool in snapshot.get("pools", ())
    }
    noted = {event.get("addr") for _, event in _reserve_notes(history)}
    found: dict[object, int] = {}
    # Prefer segments that history notes as reserves. An older reserve is known by its size.
    for segment in sorted(history.segments, key=lambda each: each["address"] not in noted):
        if 0 < segment["total_size"] == sizes.get(pool_of(segment)):
            found.setdefault(pool_of(segment), segment["address"])
    return set(found.values())


def _reserve_notes(history: History) -> Iterator[tuple[int, Record]]:
    for step, event in enumerate(history.events, 1):
        if event["action"] == "annotate" and event.get("name") == "reserve":
            yield step, event


def lives(history: History, final_reserves: set[int]) -> list[Life]:
    """The life of each segment that is not expandable, in order of start."""
    found: list[Life] = []
    held: dict[int, Life] = {}
    notes = dict(_reserve_notes(history))
    for step, event in enumerate(history.events, 1):
        if event["action"] in ("segment_alloc", "segment_free"):
            address, is_new = event["addr"], event["action"] == "segment_alloc"
            if known := held.pop(address, None):
                known.end = step
            elif not is_new:
                found.append(Life(address, event["size"], 0, step))
            if is_new:
                found.append(Life(address, event["size"], step, history.last_step))
                held[address] = found[-1]
        elif step in notes and event.get("addr") in held:
            held[event["addr"]].is_set_aside = True
    for segment in history.segments:
        if not segment.get("is_expandable"):
            if not (life := held.get(address := segment["address"])):
                found.append(life := Life(address, segment["total_size"], 0, history.last_step))
            life.is_set_aside |= address in final_reserves or any(
                block.get("held_for_graph") for block in segment["blocks"]
            )
    return sorted(found, key=lambda life: life.start)


def homes(segments: list[Life], allocations: list[Allocation]) -> dict[int, int]:
    """Map the `id` of each allocation to the index of the segment that holds it, if any."""
    found = {}
    addresses: list[int] = []
    latest: dict[int, int] = {}
    born = 0
    for each in sorted(allocations, key=lambda allocation: allocation.start):
        while born < len(segments) and segments[born].start <= each.start:
            if segments[born].address not in latest:
                insort(addresses, segments[born].address)
            latest[segments[born].address] = born
            born += 1
        index = bisect_right(addresses, each.address) - 1
        while index >= 0 and segments[latest[addresses[index]]].end <= each.start:
            del latest[addresses.pop(index)]
            index -= 1
        if index >= 0:
            home = segments[number := latest[addresses[index]]]
            if each.address < home.address + home.size:
                found[id(each)] = number
    return found
