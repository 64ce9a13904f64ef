"""Telling a program that is still changing from one that repeats itself.

Moving memory between streams, or back to the driver, makes the host wait for the device. That is
worth it while a program's needs are changing, and must die out once they are not.
"""

from .. import _core

# However long a process has run, this many fences after its last news are enough.
_FENCES_PER_NEWS = 1024


class Novelty:
    """News is a large size never asked for before, a new stream, or a new peak.

    A pool explores until it has served as many requests since the last news as before it. A loop
    brings no news after its first pass, so its third pass moves nothing.
    """

    def __init__(self, account: _core.Account) -> None:
        self._account = account
        self._start = 0
        self._counted_from = 0
        self._fences = 0

    @property
    def exploring(self) -> bool:
        news = max(self._account.novel_at, self._start)
        if news != self._counted_from:
            self._counted_from, self._fences = news, 0
        in_time = self._account.served - news <= news - self._start + 1
        return in_time and self._fences < _FENCES_PER_NEWS

    def note_news(self) -> None:
        self._account.novel_at = self._account.served

    def forget_failed_demand(self, most_held: int) -> None:
        self._account.peak_demand = min(self._account.peak_demand, most_held)

    def note_fence(self) -> None:
        self._fences += 1

    def start_over(self) -> None:
        self._account.forget_sizes()
        self._start = self._account.served
        self._account.peak_demand = 0
