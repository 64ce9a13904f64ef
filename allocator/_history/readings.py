"""Reading several figures at one moment, while other threads allocate."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Readings:
    """A batch of C calls. No Python code runs between them, so no other thread gets the GIL."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], Any]] = []
        self._results: list[Any] = []

    def add(self, function: Callable[..., _Result], *arguments: object) -> Callable[[], _Result]:
        """Return a function that gives the call's result once the readings are taken."""
        self._calls.append(partial(function, *arguments))
        return partial(self._results.__getitem__, len(self._calls) - 1)

    def take(self) -> None:
        self._results.extend(map(operator.call, self._calls))

    @classmethod
    def one(cls, plan: Callable[["Readings"], Callable[[], _Result]]) -> _Result:
        result = plan(readings := cls())
        readings.take()
        return result()
