"""Named phases of a program."""

import itertools
from contextvars import ContextVar
from typing import NamedTuple

from .. import _core
from .._decorating import Function, decorate
from . import nvtx

# The innermost label's name, which history reads at each allocation
current: ContextVar[str | None] = ContextVar("allocator.label", default=None)
_entered: ContextVar["_Entry | None"] = ContextVar("allocator.labels", default=None)
_numbers = itertools.count(1)
# The open NVTX ranges, by label and number
_ranges: dict[tuple["Label", int], object] = {}


class _Entry(NamedTuple):
    label: "Label"
    number: int
    outer: "_Entry | None"


class Label:
    """A label applies to the thread or task that enters it. Many can enter one at once."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        number = next(_numbers)
        _set(_Entry(self, number, _entered.get()))
        self._log("label_begin", number)
        if (started := nvtx.start_range(self.name)) is not None:
            _ranges[self, number] = started

    def __exit__(self, *error: object) -> None:
        # A generator can leave out of order, or in a context that never saw it enter.
        entry, inner = _entered.get(), []
        while entry and entry.label is not self:
            inner.append(entry)
            entry = entry.outer
        if entry:
            self._log("label_end", entry.number)
            outer = entry.outer
            for each in reversed(inner):
                outer = each._replace(outer=outer)
            _set(outer)
        # Where the context knows no entry, the label's newest range is the one to end.
        keys = [(self, entry.number)] if entry else [k for k in _ranges.copy() if k[0] is self]
        if keys:
            nvtx.end_range(_ranges.pop(keys[-1], None))

    def _log(self, mark: str, number: int) -> None:
        _core.log_note({"name": mark, "label": self.name, "label_id": number})

    def __call__(self, function: Function) -> Function:
        return decorate(function, self, "label", "allocator.label(...)")


def _set(entry: _Entry | None) -> None:
    _entered.set(entry)
    current.set(entry.label.name if entry else None)
