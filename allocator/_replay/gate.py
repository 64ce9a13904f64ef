"""Finding a moment at which no thread is in the middle of a request or a free."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# A thread that waits here may hold a lock that another one needs, so no wait is for ever.
_PATIENCE = 1  # seconds
_POLL = 0.001


class Gate:
    """Requests and frees enter the gate. `closed()` waits for them, and keeps new ones out.

    Threads wait by polling, since a signal handler or a destructor may interrupt them.
    """

    def __init__(self) -> None:
        self._depths: Counter[int] = Counter()  # by thread
        self._closed_by: int | None = None

    def enter(self) -> None:
        thread, deadline = threading.get_ident(), time.monotonic() + _PATIENCE
        self._depths[thread] += 1
        while (
            self._closed_by not in (None, thread)
            and self._depths[thread] == 1
            and time.monotonic() < deadline
        ):
            self.leave()
            time.sleep(_POLL)
            self._depths[thread] += 1

    def leave(self) -> None:
        thread = threading.get_ident()
        self._depths[thread] -= 1
        if self._depths[thread] <= 0:
            del self._depths[thread]

    def caller_is_inside(self) -> bool:
        return threading.get_ident() in self._depths

    @contextmanager
    def closed(self) -> Iterator[None]:
        thread, deadline = threading.get_ident(), time.monotonic() + _PATIENCE
        try:
            self._closed_by = thread
            while set(self._depths) - {thread} and time.monotonic() < deadline:
                time.sleep(_POLL)
            yield
        finally:
            self._closed_by = None
