"""The runtime's events, as the entries of a snapshot's `device_traces`."""

import copy
from typing import Any

from .. import _core
from .._cuda.streams import NO_STREAM, PER_THREAD
from .._history.recording import Origin
from .._history.uncaught import Uncaught

# In the order of `Action` in csrc/runtime/history.h
_ACTIONS = (
    *("alloc", "free_requested", "free_completed"),
    *("segment_alloc", "segment_free", "segment_map", "segment_unmap"),
    *("oom", "capture_begin", "capture_end", "note"),
)
_ANNOTATIONS = "capture_begin", "capture_end", "note"

_Record = dict[str, Any]
_Where = tuple[int, int]  # device and address


def stream_number(key: int) -> int:
    """Per-thread streams, which share one handle, get small numbers that no real handle has."""
    return 0 if key == NO_STREAM else key if key >= 0 else PER_THREAD - 1 - key


def entries(
    rows: list[tuple[int, ...]],
    origins: dict[int, Origin],
    pool_ids: dict[int, tuple[int, int]],
    live_captures: dict[_Where, int],
    uncaught: list[Uncaught],
) -> list[tuple[int | None, _Record]]:
    """The entries for the given pools and origins, each with its device (None for all devices).

    It works backwards, since only a block or its free says which capture allocated it.
    """
    found: list[tuple[int | None, _Record]] = []
    captures = dict(live_captures)
    frees: dict[_Where, tuple[_Record, Origin]] = {}
    fatal = list(uncaught)
    no_frames: list[_Record] = []
    for number, device, pool, address, size, stream, time_us, stack, capture in reversed(rows):
        action, origin, where = _ACTIONS[number], origins.get(stack), (device, address)
        if origin is None or not (pool in pool_ids or action in _ANNOTATIONS):
            continue
        entry: _Record = {
            "action": action,
            "device_free" if number == _core.ACTION_OOM else "addr": address,
            "size": size,
            "stream": stream_number(stream),
            "frames": no_frames,
            "time_us": time_us,
            "pool_id": pool_ids.get(pool, (0, 0)),
        }
        if action == "free_requested":
            captures[where], frees[where] = capture, (entry, origin)
        elif stack:
            _add_origin(entry, origin)
        if action == "alloc":
            capture = captures.pop(where, 0)
            frees.pop(where, None)
        elif action == "oom":
            entry["caught"] = _was_caught(size, time_us, fatal)
        elif action in _ANNOTATIONS:
            name = entry.setdefault("name", action)
            entry["action"] = "annotate"
            entry["user_metadata"] = f"{name}: {entry['label']}" if "label_id" in entry else name
            if name in ("pause", "resume"):
                if entry["pool_id"] not in pool_ids:
                    continue
                entry["pool_id"] = pool_ids[entry["pool_id"]]
        if capture > 0:  # A broken capture has no id.
            entry["capture"] = capture
        found.append((None if action == "note" else device, entry))
    for entry, origin in frees.values():  # These blocks were allocated before the oldest event.
        _add_origin(entry, origin)
    return found[::-1]


def _add_origin(entry: _Record, origin: Origin) -> None:
    entry["frames"] = origin.frames
    if origin.label is not None:
        entry["label"] = origin.label
    if origin.note:
        entry.update(copy.deepcopy(origin.note))


def _was_caught(size: int, time_us: int, fatal: list[Uncaught]) -> bool:
    """Whether no entry of `fatal` matches a failure. A match is used up, so ask latest first."""
    for each in fatal:
        if each.size == size and each.time_us >= time_us:
            fatal.remove(each)
            return False
    return True
