"""Messages between two processes of one user, over a socket that has neither a file nor a port."""

import marshal
import os
import socket
import struct
from collections.abc import Callable, Sequence
from multiprocessing import util
from typing import Any

# The kernel passes at most 253 descriptors at once, and a process may have few to spare.
MAX_FILES = 32
_MAX_BYTES = 1 << 16
_CREDENTIALS = struct.Struct("iII")
_AFTER_QUEUES_ARE_FLUSHED = -100


def new_socket() -> socket.socket:
    """Make a socket that sends each message atomically, so a destructor can send without a lock."""
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(None)  # Override any default timeout that the program has set.
    return made


def address_of(name: str) -> str:
    return f"\0cupy-allocator-{name}"


def peer_of(link: socket.socket) -> int:
    """Return the process id at the other end, or raise if that is another user's."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    if user != os.geteuid():
        raise PermissionError("the array was shared by another user's process")
    return int(pid)


def send(link: socket.socket, message: tuple[Any, ...], files: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(files)}i", *files))]
    link.sendmsg([marshal.dumps(message)], rights if files else [], socket.MSG_NOSIGNAL)


def receive(link: socket.socket) -> tuple[tuple[Any, ...], list[int]]:
    room = socket.CMSG_SPACE(4 * MAX_FILES)
    data, rights, _, _ = link.recvmsg(_MAX_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    if not data:
        raise ConnectionResetError
    return marshal.loads(data), [file for *_, each in rights for file in memoryview(each).cast("i")]


def close_all(files: Sequence[int]) -> None:
    for file in files:
        os.close(file)


def at_exit(step: Callable[[], None]) -> None:
    """Run `step` at exit. Unlike `atexit`, this also works in the workers of `multiprocessing`."""

    def register(step: Callable[[], None]) -> None:
        util.Finalize(None, step, exitpriority=_AFTER_QUEUES_ARE_FLUSHED)

    register(step)
    util.register_after_fork(step, register)
