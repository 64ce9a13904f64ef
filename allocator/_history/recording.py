"""Switching the runtime's history on, and reading what it has recorded."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .. import _core
from . import labels, uncaught
from .frames import Attribution, Frames, Ignore, library_folders, without_launcher
from .holders import Held
from .readings import Readings

# Innermost frames from these folders are left out of history.
_SLOW_PATH = tuple(
    os.path.join(os.path.dirname(_core.__file__), name)
    for name in (
        *("_device", "_stores", "_pools", "_slow_path", "_graphs", "_clients"),
        *("_history", "_debug"),
    )
)

_lock = _core.Lock()
_is_on = False
_listeners = 0
# The names given to `run --ignore`, which apply to every list of holders in this process
always_ignored: list[str] = []


def is_on() -> bool:
    return _is_on


def restart(max_entries: int, max_frames: int) -> None:
    """Start history afresh, or switch it off if `max_entries` is 0.

    Tallies and traces need events even then, so they get a ring of one entry.
    """
    global _is_on
    with _lock:
        bounds = (max_entries, max_frames) if max_entries else (min(_listeners, 1), 0)
        _core.set_history(*bounds, _SLOW_PATH, labels.current)
        _is_on = bool(max_entries)
        uncaught.watch_threads(_is_on)


def count_listeners(change: int) -> None:
    global _listeners
    with _lock:
        _listeners += change
        if not _is_on:
            restart(0, 0)


class ThreadTally:
    """What the calling thread allocates from now on, less what any thread frees of that."""

    def __init__(self, core: _core.PoolCore) -> None:
        count_listeners(1)
        self._tally = _core.open_tally(core)

    def read(self) -> tuple[int, int, int]:
        return _core.read_tally(self._tally)

    def close(self) -> None:
        del self._tally
        count_listeners(-1)


class Origin(NamedTuple):
    """Where a block or an event came from."""

    frames: Frames
    label: str | None = None
    note: dict[str, Any] | None = None
    thread: int = 0
    period: int = -1


class Selection(NamedTuple):
    """The allocations between two positions in history, by one thread or by any."""

    start: int
    end: int
    thread: int | None

    def admits(self, origin: Origin) -> bool:
        return self.start <= origin.period < self.end and self.thread in (None, origin.thread)


class Block(NamedTuple):
    segment: int
    offset: int
    size: int
    state: int
    kind: int
    stream: int
    requested: int
    stack: int
    capture: int


class Dump(NamedTuple):
    segments: list[tuple[int, ...]]
    blocks: list[Block]
    events: list[tuple[int, ...]]
    origins: dict[int, Origin]  # by `stack`, which is 0 for none
    dropped: int


def dump(cores: Iterable[_core.PoolCore], since: int | None = None) -> Dump:
    """The pools' blocks and, if `since` is given, all events from that position on."""
    return Readings.one(lambda readings: plan_dump(readings, cores, since))


def plan_dump(
    readings: Readings, cores: Iterable[_core.PoolCore], since: int | None = None
) -> Callable[[], Dump]:
    with_events = _is_on and since is not None
    result = readings.add(_core.dump, tuple(cores), with_events, since or 0)
    return lambda: _parse(result(), with_events)


def _parse(result: Any, with_events: bool) -> Dump:
    segments, blocks, events, stacks, dropped = result
    origins = {0: Origin([])}
    shared: dict[object, Frames] = {}  # so that a pickle has each stack once
    for key, (stack, *facts) in stacks.items():
        if (content := tuple(stack)) not in shared:
            frames = [{"filename": file, "line": line, "name": name} for file, line, name in stack]
            shared[content] = without_launcher(frames)
        origins[key] = Origin._make([shared[content], *facts])
    return Dump(segments, list(map(Block._make, blocks)), events, origins, dropped * with_events)


def live_blocks(pools: dict[_core.PoolCore, str], only: Selection | None = None) -> Iterator[Held]:
    found, names = dump(pools), list(pools.values())
    owners = {serial: names[owner] for owner, serial, *_ in found.segments}
    for block in found.blocks:
        origin = found.origins[block.stack]
        if block.state == _core.BLOCK_ALLOCATED and (not only or only.admits(origin)):
            yield Held(block.size, origin.frames, owners[block.segment], origin.label)


def attribution(ignore: Ignore = ()) -> Attribution:
    """An `Attribution` for this process's own stacks."""
    return Attribution(library_folders(), ignore, always_ignored)


def _after_fork() -> None:
    global _lock
    _lock = _core.Lock()


os.register_at_fork(after_in_child=_after_fork)
