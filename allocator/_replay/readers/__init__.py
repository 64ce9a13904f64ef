"""Read a trace from a file in any known format, telling the formats apart by content."""

import io
import json
import os
import re
from typing import cast

from allocator._files import StrPath, open_decompressed
from allocator._inspect.snapshot_file import SnapshotError, looks_like_snapshot, read_snapshot
from allocator._replay.readers.devices import Devices
from allocator._replay.readers.history import add_history
from allocator._replay.readers.logs import add_rows
from allocator._replay.readers.table import Table
from allocator._replay.trace import Trace, TraceError
from allocator._text import printable

__all__ = ["read_trace"]

_HEAD_BYTES = 1024
_SUFFIXES = re.compile(r"(?<=.)(\.(csv|tsv|txt|log|json|pickle|pkl|gz|xz))+$", re.IGNORECASE)
_CONTAINERS = {
    b"PK\x03\x04": "a workbook or a zip archive; save or extract it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"BZh": "compressed with bzip2; unpack it, or use gzip or xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip or xz",
}


def read_trace(path: StrPath, device: int | None = None) -> Trace:
    """Read a CSV trace, an RMM log or a snapshot, or raise `TraceError`.

    `device` picks one of the file's devices. A note names those that are left out.
    """
    place = os.fspath(path)
    devices = Devices(printable(_SUFFIXES.sub("", os.path.basename(place))))
    table = None
    try:
        with cast(io.BufferedReader, open_decompressed(path)) as file:
            head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            _refuse_container(head)
            if looks_like_snapshot(head):
                if not os.path.isfile(path):
                    raise ValueError("a snapshot cannot be read from a pipe; save it to a file")
                add_history(read_snapshot(path), device, devices.current)
            else:
                # Numbers and keywords are ASCII, so UTF-8 also serves for Windows code pages.
                with io.TextIOWrapper(file, json.detect_encoding(head), errors="replace") as text:
                    table = Table(text)
                    add_rows(table, devices)
        table = None  # What fails from here on is no row's fault.
        trace = devices.build(device)
    except SnapshotError as error:
        raise TraceError(str(error)) from None
    except OSError as error:
        raise _error(place, error.strerror or error) from None
    except ValueError as error:
        if table and table.line:
            place += f", line {table.line}"
        raise _error(place, error) from None
    if not trace.needed_bytes:
        raise _error(place, "the trace has no allocations")
    return trace


def _refuse_container(head: bytes) -> None:
    for magic, description in _CONTAINERS.items():
        if head.startswith(magic):
            raise ValueError(f"the file is {description}")


def _error(place: str, cause: object) -> TraceError:
    return TraceError(printable(f"{place}: {cause}"))
