"""Snapshots on disk: PyTorch's format, as JSON or as a pickle."""

import io
import json
import os
import pickle
import re
import stat
from typing import Any

from allocator._files import StrPath, atomic_write, open_decompressed
from allocator._inspect.plain_data import (
    TOO_COMPRESSED,
    DataError,
    is_pickle,
    load_json,
    load_pickle,
)
from allocator._inspect.snapshot_schema import FORMAT_VERSION, PROFILER_TRACE, check_snapshot
from allocator._sizes import format_bytes
from allocator._text import printable

__all__ = [
    "FORMAT_VERSION",
    "SnapshotError",
    "looks_like_snapshot",
    "read_snapshot",
    "write_snapshot",
]

MAX_BYTES = 2 << 30

_MAX_PICKLE_EXPANSION = 256
_FREE_PICKLE_BYTES = 16 << 20
_HEAD_BYTES = 1024
_CHUNK_BYTES = 1 << 20
_PICKLE_PROTOCOL = 4  # The newest that PyTorch's viewer reads.
_JSON_START = re.compile(r"\s*(\{|\[\s*([\[\]{]|$))")
# A profiler trace can be too large to load, or not quite JSON, so its start is looked at first.
_PROFILER_START = re.compile(rb'\s*\{\s*"(schemaVersion|deviceProperties|traceEvents)"')


class SnapshotError(ValueError):
    """A file cannot be read as a snapshot. The message is one line: the file, then the cause."""


def looks_like_snapshot(head: bytes) -> bool:
    """Whether a file that starts with `head`, once decompressed, is one for `read_snapshot`."""
    text = head.decode(json.detect_encoding(head), "ignore")
    return is_pickle(head) or _JSON_START.match(text) is not None


def read_snapshot(path: StrPath) -> dict[str, Any]:
    """Read a snapshot of ours or PyTorch's, running nothing that the file contains.

    These keys are always there, with values of the right type:

    - top: `segments`, `device_traces` (with a list for each segment's device)
    - segment: `device`, `address`, `total_size`, `allocated_size`, `stream`, `blocks`,
      `segment_pool_id`
    - block: `address`, `size`, `requested_size`, `state`, `frames`
    - event: `action`, `size`, `stream`, `frames`, and `addr` if it allocates, frees or maps
    - frame: `filename`, `line`, `name`

    The format's other keys, such as `time_us` and `pool_id`, have the right type if present.
    Pool ids are tuples. Unknown keys and actions are kept.
    """
    try:
        status = os.stat(path)
        stored_size = status.st_size if stat.S_ISREG(status.st_mode) else None
        data = _read_bytes(path, stored_size)
        decoded = load_pickle(data, stored_size) if is_pickle(data) else load_json(data)
        return check_snapshot(decoded, len(data))
    except DataError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or str(error)
    except MemoryError:
        cause = "too large for this machine's memory"
    raise SnapshotError(printable(f"{os.fspath(path)}: {cause}"))


def write_snapshot(snapshot: dict[str, Any], path: StrPath) -> None:
    """Write JSON or a pickle, as the suffix says. On failure, `path` is left as it was."""
    name = os.fspath(path)
    if name.lower().endswith(".json"):
        data = json.dumps(snapshot, separators=(",", ":")).encode("ascii")
    elif name.lower().endswith((".pickle", ".pkl")):
        data = pickle.dumps(snapshot, _PICKLE_PROTOCOL)
    else:
        raise ValueError(
            f"a snapshot's file name must end in .html, .json, .pickle or .pkl, not {name!r}"
        )
    with atomic_write(path) as file:
        file.write(data)


def _read_bytes(path: StrPath, stored_size: int | None) -> bytes:
    too_large = DataError(f"too large (the limit is {format_bytes(MAX_BYTES)}, uncompressed)")
    most = MAX_BYTES
    if stored_size and stored_size > most:
        raise too_large
    with open_decompressed(path) as file, io.BytesIO() as data:
        chunk = file.read(_HEAD_BYTES)
        if not chunk:
            raise DataError("the file is empty")
        if _PROFILER_START.match(chunk):
            raise DataError(PROFILER_TRACE)
        if chunk.startswith(b"op,id,size,stream"):
            raise DataError(
                "this is a CSV trace, which is for `replay`; record with `run --report` instead"
            )
        if not looks_like_snapshot(chunk):
            raise DataError("not a memory snapshot (PyTorch's format, as JSON or a binary pickle)")
        if stored_size and is_pickle(chunk):
            plausible = _FREE_PICKLE_BYTES + _MAX_PICKLE_EXPANSION * stored_size
            if plausible < most:
                most, too_large = plausible, DataError(TOO_COMPRESSED)
        while chunk:
            data.write(chunk)
            if data.tell() > most:
                raise too_large
            chunk = file.read(_CHUNK_BYTES)
        return data.getvalue()
