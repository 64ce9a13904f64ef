"""A process's hold on an array that another process owns."""

import itertools
import os
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import messages

_GONE = (
    "the handle is stale: the process that shared the array has exited, or is on another machine"
)

_serials = itertools.count(1)
_links: dict[str, "_Link"] = {}


class _Link:
    def __init__(self, owner: str) -> None:
        self.socket, self._lock = messages.new_socket(), threading.RLock()
        try:
            self.socket.connect(messages.address_of(owner))
        except ConnectionError:
            raise RuntimeError(_GONE) from None
        messages.peer_of(self.socket)

    def __del__(self) -> None:
        if hasattr(self, "socket"):
            self.socket.close()

    @property
    def is_broken(self) -> bool:
        (hang_ups := select.poll()).register(self.socket, select.POLLHUP)
        return bool(hang_ups.poll(0))

    def tell(self, *message: Any) -> None:
        with suppress(OSError):
            messages.send(self.socket, (0, *message))

    def ask(self, *message: Any) -> tuple[Any, list[int]]:
        if self.socket.fileno() < 0:
            raise RuntimeError("a process that was forked after CUDA started cannot use the handle")
        try:
            with self._lock:
                messages.send(self.socket, (serial := next(_serials), *message))
                while True:
                    (answered, result, error), files = messages.receive(self.socket)
                    if answered == serial:
                        break
                    messages.close_all(files)  # This answers an earlier, interrupted request.
        except ConnectionError:
            raise RuntimeError(_GONE) from None
        if error:
            raise RuntimeError(error)
        return result, files


def _link_to(owner: str) -> _Link:
    if link := _links.get(owner):
        return link
    for name, link in _links.copy().items():
        if link.is_broken:
            _links.pop(name, None)
    return _links.setdefault(owner, _Link(owner))


class Claim:
    """The owner holds the array until this is dropped, or its process ends."""

    def __init__(self, link: _Link) -> None:
        self._token, self._link = next(_serials), link

    @classmethod
    def redeem(cls, owner: str, key: bytes, ticket: bytes) -> "Claim":
        (claim := cls(_link_to(owner))).ask("redeem", key, ticket)
        return claim

    def copy(self) -> "Claim":
        claim = Claim(self._link)
        self._link.tell("copy", self._token, claim._token)
        return claim

    def drop(self) -> None:
        token, self._token = self._token, 0
        if token:
            self._link.tell("drop", token)

    def ask(self, verb: str, *arguments: Any) -> tuple[Any, list[int]]:
        return self._link.ask(verb, self._token, *arguments)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Drop the claim, except at exit. Work may still be queued then, so the owner holds the
        array until it sees this process end."""
        if hasattr(self, "_link") and not is_finalizing():
            self.drop()


def _before_exit() -> None:
    """Tell each owner that this exit is normal, so that the handles pickled here stay valid."""
    for link in _links.copy().values():
        link.tell("exit", 0)


def _after_fork() -> None:
    """Close the inherited links, so that the child cannot drop its parent's claims."""
    while _links:
        _links.popitem()[1].socket.close()


messages.at_exit(_before_exit)
os.register_at_fork(after_in_child=_after_fork)
