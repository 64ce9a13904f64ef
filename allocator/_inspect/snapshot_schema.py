"""Checking decoded data against PyTorch's snapshot format, and filling in what old files lack."""

from collections.abc import Callable, Mapping
from typing import Any

from allocator._inspect.plain_data import MAX_DEPTH, MAX_VALUES, TOO_DEEP, DataError

FORMAT_VERSION = 1
MAX_DEVICES = 1024
PROFILER_TRACE = (
    "this is a profiler trace, as from torch.profiler, and not a memory snapshot; call "
    "torch.cuda.memory._record_memory_history() before the work and "
    "torch.cuda.memory._dump_snapshot(path) after it"
)

Record = dict[str, Any]
# Returns the value to keep, or raises `_Mismatch`.
_Check = Callable[[Any], Any]

_ACTIONS_ON_MEMORY = frozenset(
    {"alloc", "free_requested", "free_completed"}
    | {"segment_alloc", "segment_free", "segment_map", "segment_unmap"}
)
_STATES = ("active_allocated", "active_pending_free", "inactive")
_COST_OF_A_RECORD = 8  # In values: even an empty dict takes memory.


def check_snapshot(data: Any, file_size: int) -> Record:
    """Return `data` as a complete snapshot, or raise `DataError`."""
    if isinstance(data, list) and all(type(item) is dict and "blocks" in item for item in data[:1]):
        data = {"segments": data}  # What `torch.cuda.memory_snapshot()` returns.
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, dict) and "segments" not in first and first.keys() & {"traceEvents", "ph"}:
        raise DataError(PROFILER_TRACE)
    if not isinstance(data, dict):
        raise DataError("not a memory snapshot: it has no 'segments'")
    version = data.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise DataError(
            f"format version {version} is newer than this release reads ({FORMAT_VERSION}); "
            "upgrade cupy-caching-allocator"
        )
    if data.get("segments") is None:
        raise DataError("not a memory snapshot: it has no 'segments'")
    try:
        return _Checker(file_size).snapshot(data)
    except _Mismatch as mismatch:
        place = mismatch.place.removeprefix(".")
        raise DataError(f"not a valid snapshot: {place} {mismatch}") from None


class _Mismatch(Exception):
    """A wrong value. Each enclosing container prepends its part of `place`."""

    place = ""

    def within(self, step: str) -> "_Mismatch":
        self.place = step + self.place
        return self


def _unsigned(value: Any) -> int:
    if type(value) is int and 0 <= value < 2**64:
        return value
    # Tools that hold every number as a double write 1024 as 1024.0.
    if type(value) is float and value.is_integer() and 0 <= value <= 2**53:
        return int(value)
    if type(value) is str:
        raise _Mismatch(f"must be a number, not the text {value[:24]!r}")
    raise _Mismatch("must be a whole number from 0 to 2**64 - 1")


def _integer(value: Any) -> int:
    return value if type(value) is int and -(2**63) <= value < 0 else _unsigned(value)


def _time(value: Any) -> int:
    if type(value) in (int, float) and abs(value) < 2**64:
        return int(value)
    raise _Mismatch("must be a number of microseconds")


def _device(value: Any) -> int:
    if (index := _unsigned(value)) < MAX_DEVICES:
        return index
    raise _Mismatch(f"must be below {MAX_DEVICES}")


def _text(value: Any) -> str:
    if type(value) is str:
        return value
    raise _Mismatch("must be text")


def _flag(value: Any) -> bool:
    if type(value) is bool:
        return value
    raise _Mismatch("must be true or false")


def _pool_id(value: Any) -> tuple[int, int]:
    if type(value) in (list, tuple) and len(value) == 2:
        return _unsigned(value[0]), _unsigned(value[1])
    raise _Mismatch("must be a pair of whole numbers")


def _state(value: Any) -> str:
    if value == "active_awaiting_free":  # The spelling in PyTorch's documentation.
        return "active_pending_free"
    if _text(value) in _STATES:
        return str(value)
    raise _Mismatch(f"must be one of {', '.join(_STATES)}")


def _require(record: Record, *keys: str) -> None:
    for key in keys:
        if key not in record:
            raise _Mismatch(f"has no {key!r}")


class _Checker:
    """One walk over a snapshot, which does no more work than the file's size can explain.

    A pickle can name one list many times, at many levels, and so describe far more than it
    holds. Stacks are normally shared that way, and count once; all else counts each time.
    """

    def __init__(self, file_size: int) -> None:
        self._budget = min(file_size + 1_000_000, MAX_VALUES)
        # By the id of the unchecked object, which outlives the walk.
        self._stacks: dict[int, list[Record]] = {}
        self._frames: dict[int, Record] = {}
        self._frame_fields: dict[str, _Check] = {"filename": _text, "line": _integer, "name": _text}
        self._history_fields: dict[str, _Check] = {"real_size": _unsigned, "frames": self._stack}
        self._block_fields: dict[str, _Check] = {
            "address": _unsigned,
            "size": _unsigned,
            "requested_size": _unsigned,
            "state": _state,
            "held_for_graph": _flag,
            "label": _text,
            "frames": self._stack,
            "history": self._list_of(lambda entry: self._record(entry, self._history_fields)),
        }
        self._segment_fields: dict[str, _Check] = {
            "device": _device,
            "address": _unsigned,
            "total_size": _unsigned,
            "allocated_size": _unsigned,
            "stream": _integer,
            "segment_pool_id": _pool_id,
            "pool_name": _text,
            "segment_type": _text,
            "is_expandable": _flag,
            "frames": self._stack,
            "blocks": self._list_of(self._block),
        }
        self._event_fields: dict[str, _Check] = {
            "action": _text,
            "addr": _unsigned,
            "size": _unsigned,
            "stream": _integer,
            "device_free": _unsigned,
            "time_us": _time,
            "pool_id": _pool_id,
            "name": _text,
            "label": _text,
            "label_id": _unsigned,
            "capture": _unsigned,
            "limit": _unsigned,
            "pool_limit": _unsigned,
            "reasons": self._reasons,
            "ruled_out": self._list_of(_text),
            "advice": self._list_of(_text),
            "caught": _flag,
            "frames": self._stack,
        }

    def snapshot(self, value: Any) -> Record:
        fields: dict[str, _Check] = {
            "format_version": _unsigned,
            "simulated": _flag,
            "history_is_on": _flag,
            "gaps": self._list_of(_text),
            "dropped_events": _unsigned,
            "library_folders": self._list_of(_text),
            "pools": self._list_of(self._pool),
            "segments": self._list_of(self._segment),
            "device_traces": self._list_of(self._list_of(self._event)),
        }
        snapshot = self._record(value, fields)
        traces = snapshot.setdefault("device_traces", [])
        if len(traces) > MAX_DEVICES:
            raise _Mismatch(f"must list at most {MAX_DEVICES} devices").within("device_traces")
        for segment in snapshot["segments"]:
            while len(traces) <= segment["device"]:
                traces.append([])
        return snapshot

    def _pool(self, value: Any) -> Record:
        by_device = dict.fromkeys(("reserve_bytes", "paused_bytes"), self._list_of(_unsigned))
        pool = self._record(value, {"id": _pool_id, "name": _text, **by_device})
        _require(pool, "id", "name")
        return pool

    def _segment(self, value: Any) -> Record:
        segment = self._record(value, self._segment_fields)
        _require(segment, "address", "total_size", "blocks")
        end = segment["address"]
        allocated = 0
        for block in segment["blocks"]:
            block.setdefault("address", end)
            end += block["size"]
            allocated += block["size"] if block["state"] == "active_allocated" else 0
        if end - segment["address"] > segment["total_size"]:
            raise _Mismatch("has blocks that add up to more than its 'total_size'")
        segment.setdefault("allocated_size", allocated)
        segment.setdefault("device", 0)
        segment.setdefault("stream", 0)
        segment.setdefault("segment_pool_id", (0, 0))
        return segment

    def _block(self, value: Any) -> Record:
        block = self._record(value, self._block_fields)
        _require(block, "size", "state")
        in_use = block["state"] != "inactive"
        # Old releases of PyTorch kept a block's stack and request in its `history`.
        origin = block["history"][0] if in_use and block.get("history") else {}
        block.setdefault("frames", origin.get("frames", []))
        block.setdefault("requested_size", origin.get("real_size", block["size"] if in_use else 0))
        return block

    def _event(self, value: Any) -> Record:
        event = self._record(value, self._event_fields)
        _require(event, "action")
        if event["action"] in _ACTIONS_ON_MEMORY:
            _require(event, "addr", "size")
        event.setdefault("size", 0)
        event.setdefault("stream", 0)
        event.setdefault("frames", [])
        return event

    def _reasons(self, value: Any) -> Record:
        if type(value) is not dict:
            raise _Mismatch("must be a dict")
        return self._record(value, dict.fromkeys(map(_text, value), _text))

    def _stack(self, value: Any) -> list[Record]:
        if id(value) not in self._stacks:
            self._stacks[id(value)] = self._list(value, self._frame)
        return self._stacks[id(value)]

    def _frame(self, value: Any) -> Record:
        frame = self._frames.get(id(value))
        if frame is None:
            frame = self._frames[id(value)] = self._record(value, self._frame_fields)
            _require(frame, "filename", "line", "name")
        return frame

    def _list_of(self, check: _Check) -> _Check:
        return lambda value: self._list(value, check)

    def _list(self, value: Any, check: _Check) -> list[Any]:
        if type(value) not in (list, tuple):
            raise _Mismatch("must be a list")
        self._spend(len(value))
        checked: list[Any] = []
        try:
            for item in value:
                checked.append(check(item))
        except _Mismatch as mismatch:
            raise mismatch.within(f"[{len(checked)}]") from None
        return checked

    def _record(self, value: Any, fields: Mapping[str, _Check]) -> Record:
        """Check a dict into a new one, so that one dict in two roles is checked for each."""
        if type(value) is not dict:
            raise _Mismatch("must be a dict")
        self._spend(_COST_OF_A_RECORD + len(value))
        record = {}
        try:
            for key, item in value.items():
                if key not in fields:
                    record[key] = self._unknown(item)
                elif item is not None:  # Many JSON writers put null for a missing value.
                    record[key] = fields[key](item)
        except _Mismatch as mismatch:
            raise mismatch.within(f".{key}") from None
        return record

    def _unknown(self, value: Any, depth: int = 1) -> Any:
        """Keep a value that a later version added, unless it is too deep or too large."""
        if isinstance(value, dict | list | tuple):
            if depth >= MAX_DEPTH:
                raise DataError(TOO_DEEP)
            self._spend(len(value))
            for item in value.values() if isinstance(value, dict) else value:
                self._unknown(item, depth + 1)
        return value

    def _spend(self, values: int) -> None:
        self._budget -= values
        if self._budget < 0:
            raise DataError("too large once its shared lists and dicts are written out")
