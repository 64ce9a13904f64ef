"""Finding the failed requests whose errors the program did not catch."""

import re
import sys
import threading
import time
from collections import deque
from typing import NamedTuple

_MOST_THREADS = 1000
# PyTorch throws an error of its own, which has only the text of ours.
_MESSAGE = re.compile(r"Out of memory allocating ([\d,]+) bytes")


class Uncaught(NamedTuple):
    """An uncaught error. It matches the last request for `size` that failed by `time_us`."""

    size: int
    time_us: float


_ended_threads: deque[Uncaught] = deque(maxlen=_MOST_THREADS)


class _ThreadHook:
    def __init__(self) -> None:
        self.previous = threading.excepthook

    def __call__(self, arguments: threading.ExceptHookArgs) -> object:
        if self is _hook:  # An older one stays in the chain if the program has wrapped it.
            now = time.time_ns() // 1000
            _ended_threads.extend(Uncaught(size, now) for size in _sizes_in(arguments.exc_value))
        return self.previous(arguments)


_hook: _ThreadHook | None = None


def watch_threads(is_on: bool) -> None:
    """Start or stop noting the errors that end threads. Python keeps only the main thread's."""
    global _hook
    _ended_threads.clear()
    if isinstance(threading.excepthook, _ThreadHook):
        threading.excepthook = threading.excepthook.previous
    if _hook := _ThreadHook() if is_on else None:
        threading.excepthook = _hook


def so_far() -> list[Uncaught]:
    """The failures whose errors are being handled now, or have ended a thread."""
    sizes = _sizes_in(sys.exception(), getattr(sys, "last_value", None))
    return [*_ended_threads, *(Uncaught(size, float("inf")) for size in sizes)]


def _sizes_in(*roots: BaseException | None) -> list[int]:
    errors: dict[int, BaseException] = {}
    waiting = list(roots)
    while waiting:
        if (error := waiting.pop()) is not None and id(error) not in errors:
            errors[id(error)] = error
            waiting.append(error.__cause__ or error.__context__)
            waiting += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [
        size
        for error in errors.values()
        if (size := _size_of(error)) != _size_of(_wrapped_by(error)) and size
    ]


def _wrapped_by(error: BaseException) -> BaseException | None:
    """Return the error that this one may only restate, in which case the two are one failure."""
    if not isinstance(error, MemoryError):
        return error.__cause__
    # A client raises its library's error in place of ours, and a cause is a callback's own error.
    return error.__context__ if error.__suppress_context__ and not error.__cause__ else None


def _size_of(error: BaseException | None) -> int:
    if isinstance(error, MemoryError):
        return getattr(error, "requested_bytes", 0)
    if isinstance(error, RuntimeError) and error.args and isinstance(error.args[0], str):
        return int(found[1].replace(",", "")) if (found := _MESSAGE.search(error.args[0])) else 0
    return 0
