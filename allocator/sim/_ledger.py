"""The ledger: a process's sparse file, through which others see its exported memory and events.

An exported allocation lies at the offset that is its address. Above all addresses are the records
of exports, and the progress of recorded events. File locks show which processes are alive and what
they have open, since a lock is released however its process ends.
"""

import fcntl
import os
import struct
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

from allocator.sim import _libcuda
from allocator.sim._errors import CudaError, Status

_RECORDS, PROGRESS, _LENGTH = 1 << 57, 1 << 58, 1 << 59
_RECORD_SIZE = 64
_CHUNK = 1 << 16
_ZEROS = bytes(_CHUNK)
_REFERENCE = struct.Struct("4Q")


class Reference(NamedTuple):
    """A place in some process's file. It is what an IPC handle holds."""

    pid: int
    descriptor: int
    nonce: int  # Process ids are reused.
    offset: int

    def pack(self) -> bytes:
        return _REFERENCE.pack(*self)

    @classmethod
    def unpack(cls, data: bytes) -> "Reference":
        return cls(*_REFERENCE.unpack(data[: _REFERENCE.size].ljust(_REFERENCE.size, b"\0")))


class Ledger:
    def __init__(self, file: int, origin: Reference) -> None:
        self.file, self._origin = file, origin
        self._records = count(_RECORDS + _RECORD_SIZE, _RECORD_SIZE)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.file)

    def at(self, offset: int) -> Reference:
        return self._origin._replace(offset=offset)

    def add(self, record: bytes) -> Reference:
        self.write(offset := next(self._records), record)
        return self.at(offset)

    def read(self, offset: int, size: int = _RECORD_SIZE) -> bytes:
        return os.pread(self.file, size, offset)

    def write(self, offset: int, data: bytes) -> None:
        os.pwrite(self.file, data, offset)

    def lock(self, offset: int, how: int) -> bool:
        try:
            fcntl.lockf(self.file, how | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, offset: int) -> None:
        fcntl.lockf(self.file, fcntl.LOCK_UN, 1, offset)

    def is_locked_by_another(self, offset: int, how: int = fcntl.LOCK_EX) -> bool:
        if is_free := self.lock(offset, how):
            self.unlock(offset)
        return not is_free

    @property
    def has_died(self) -> bool:
        is_own = self._origin.pid == os.getpid()
        return not (is_own or self.is_locked_by_another(_RECORDS, fcntl.LOCK_SH))


# Closing any descriptor of a file drops all of a process's locks on it, so each is opened once.
_open: WeakValueDictionary[int, Ledger] = WeakValueDictionary()


@cache
def own() -> Ledger:
    file, nonce = _libcuda.memory_file(), os.urandom(8)
    os.ftruncate(file, _LENGTH)
    origin = Reference(os.getpid(), file, int.from_bytes(nonce), 0)
    ledger = _open[origin.nonce] = Ledger(file, origin)
    ledger.write(_RECORDS, nonce)
    ledger.lock(_RECORDS, fcntl.LOCK_EX)
    return ledger


def find(reference: Reference) -> Ledger:
    """Return the ledger that `reference` points into. Raise unless its process is alive."""
    if not (ledger := _open.get(reference.nonce)):
        try:
            path = f"/proc/{reference.pid}/fd/{reference.descriptor}"
            is_ledger = os.stat(path).st_size == _LENGTH
            ledger = Ledger(os.open(path, os.O_RDWR), reference) if is_ledger else None
        except OSError:
            ledger = None
        if not ledger or ledger.read(_RECORDS, 8) != reference.nonce.to_bytes(8):
            raise CudaError(Status.INVALID_HANDLE)
        _open[reference.nonce] = ledger
    if ledger.has_died:
        raise CudaError(Status.INVALID_HANDLE)
    return ledger


def copy_sparsely(
    read: Callable[[int, int], bytes], start: int, size: int, file: int, offset: int
) -> None:
    """Copy into a hole of a file. Zeros are left out, so that they go on costing nothing."""
    for done in range(0, size, _CHUNK):
        chunk = read(start + done, min(_CHUNK, size - done))
        if not _ZEROS.startswith(chunk):
            os.pwrite(file, chunk, offset + done)
