"""Each process's figures, kept in a mapped file so that they outlast a crash or a kill."""

import ctypes
import mmap
import tempfile
from pathlib import Path

from .results import Result

_MAX_DEVICES = 256
_SUFFIX = ".record"


class DeviceRecord(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("held", "live", "driver_calls", "waits")]


class Record(ctypes.Structure):
    _fields_ = [
        ("began", ctypes.c_double),  # by the monotonic clock, which processes share
        ("ooms", ctypes.c_uint64),
        ("installs", ctypes.c_bool),
        ("bypassed", ctypes.c_bool),
        ("devices", DeviceRecord * _MAX_DEVICES),
    ]


def new_record(folder: Path) -> Record:
    with tempfile.NamedTemporaryFile(dir=folder, suffix=_SUFFIX, delete=False) as file:
        file.truncate(ctypes.sizeof(Record))
        return Record.from_buffer(mmap.mmap(file.fileno(), 0))


def read_result(folder: Path, allocator: str, exit_status: int, ended: float) -> Result:
    contents = [path.read_bytes() for path in folder.glob(f"*{_SUFFIX}")]
    records = [Record.from_buffer_copy(each) for each in contents if each]
    used = [(i, each) for record in records for i, each in enumerate(record.devices) if each.held]
    return Result(
        allocator,
        exit_status,
        ended - min((record.began for record in records if record.began), default=ended),
        {index: sum(each.held for i, each in used if i == index) for index, _ in used},
        sum(each.live for _, each in used),
        sum(each.driver_calls for _, each in used),
        sum(each.waits for _, each in used),
        sum(record.ooms for record in records),
        sum(any(each.held for each in record.devices) for record in records),
        any(record.installs for record in records),
        any(record.bypassed for record in records),
    )
