"""Who holds each exported array, and the threads that answer other processes.

A process holds an array by a token for each handle that it has. A pickled handle holds it by a
ticket, which unpickling exchanges for a token.
"""

import os
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from . import exports, messages
from .exports import Export

STALE = "the handle is stale: its array was let go before the handle arrived, or it was closed"
_RETRY_SECONDS = 0.05

# Exports are not wrapped in tuples. Without the GIL, a dropped tuple would keep its export alive
# until the thread that made it woke.
_tickets: dict[bytes, Export] = {}
_makers: dict[bytes, "_Reader"] = {}  # the reader that pickled each ticket, if one did
_sockets: set[socket.socket] = set()
_lock = threading.Lock()
name = ""  # This process's socket name, which is empty until it listens.


def start() -> str:
    global name
    with _lock:
        if not name:
            with ExitStack() as undo:
                listener = undo.enter_context(messages.new_socket())
                listener.bind(messages.address_of(new := os.urandom(16).hex()))
                listener.listen(socket.SOMAXCONN)
                _in_thread(_accept, listener)
                undo.pop_all()
            name = new
    return name


def issue(export: Export) -> bytes:
    _tickets[ticket := os.urandom(16)] = export
    return ticket


def _cancel(ticket: bytes) -> None:
    _tickets.pop(ticket, None)
    _makers.pop(ticket, None)


def redeem(key: bytes, ticket: bytes) -> Export | None:
    """Exchange a ticket for its export. A used ticket still works while the array is held."""
    export = exports.by_key.get(key)
    _cancel(ticket)
    return export


def withdraw(export: Export) -> None:
    for ticket, held in _tickets.copy().items():
        if held is export:
            _cancel(ticket)


def _is_running(stat_file: int) -> bool:
    """Return whether the process is alive. An open /proc/PID/stat stays bound to its process, like
    a pidfd, which conda's Pythons lack."""
    try:
        fields = os.pread(stat_file, 4096, 0).rpartition(b")")[2].split()
    except ProcessLookupError:
        return False
    state, threads = fields[0], int(fields[17])
    return state not in b"ZX" or threads > 1


class _Reader:
    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._held: dict[int, Export] = {}
        self._has_exited_normally = False

    def serve(self, pid: int) -> None:
        with ExitStack() as undo:
            process = None
            with suppress(OSError):  # The reader has exited, or is not visible from here.
                undo.callback(os.close, process := os.open(f"/proc/{pid}/stat", os.O_RDONLY))
            with suppress(OSError):
                while True:
                    self._answer(*messages.receive(self._link)[0])
            # A process's sockets close before its kernels have been stopped.
            while self._held and process is not None and _is_running(process):
                time.sleep(_RETRY_SECONDS)
        for ticket, maker in _makers.copy().items():
            if maker is self and not self._has_exited_normally:
                _cancel(ticket)
        self._held.clear()

    def _answer(self, serial: int, verb: str, token: int, *arguments: Any) -> None:
        with ExitStack() as undo:
            files: list[int] = []
            result, error = None, ""
            try:
                if verb == "files":
                    files = self._held[token].files(arguments[0], undo)
                else:
                    result = self._carry_out(verb, token, *arguments)
            except KeyError:
                error = STALE
            except Exception as failure:
                error = f"the process that shared the array could not hand it over: {failure}"
            if serial:
                messages.send(self._link, (serial, result, error), files)

    def _carry_out(self, verb: str, token: int, *arguments: Any) -> Any:
        match verb:
            case "redeem":
                if export := redeem(*arguments):
                    self._held[token] = export
            case "copy":
                self._held[arguments[0]] = self._held[token]
            case "drop":
                self._held.pop(token, None)
            case "issue":
                _makers[ticket := issue(self._held[token])] = self
                return ticket
            case "withdraw":
                withdraw(self._held[token])
            case "describe":
                return self._held[token].describe()
            case "exit":
                self._has_exited_normally = True
        return None


def _in_thread(serve: Any, link: socket.socket) -> None:
    def run() -> None:
        with link:
            serve(link)
        _sockets.discard(link)

    _sockets.add(link)
    threading.Thread(target=run, name="allocator.share", daemon=True).start()


def _accept(listener: socket.socket) -> None:
    while True:
        try:
            link, _ = listener.accept()
            link.settimeout(None)
            _in_thread(_serve, link)
        except (OSError, RuntimeError):  # The process is out of descriptors or threads for now.
            time.sleep(_RETRY_SECONDS)


def _serve(link: socket.socket) -> None:
    with suppress(PermissionError):
        _Reader(link).serve(messages.peer_of(link))


def _after_fork() -> None:
    """Close the inherited sockets, which would hide the parent's death from its readers."""
    global name, _lock
    name, _lock = "", threading.Lock()
    while _sockets:
        _sockets.pop().close()


os.register_at_fork(after_in_child=_after_fork)
