"""Noticing where a program under `run` sets another allocator, whose arrays go uncounted."""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from .._api import installation
from .._cuda.cupy import cupy
from .._history import recording
from .._history.frames import short_names

_MOST_NAMED = 10


class Gaps:
    """Keeps a sentence in `texts` for each line that set another allocator, and tells `on_gap`."""

    def __init__(self, on_gap: Callable[[str], None]) -> None:
        self.texts: list[str] = []
        self._on_gap = on_gap
        cupy.cuda.set_allocator = self._watched(cupy.cuda.set_allocator, "from there on")
        cupy.cuda.memory.set_allocator = cupy.cuda.set_allocator
        cupy.cuda.using_allocator = self._watched(cupy.cuda.using_allocator, "in that block")

    def _watched(self, original: Callable[..., Any], extent: str) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(allocator: Any = None) -> Any:
            result = original(allocator)
            if len(self.texts) < _MOST_NAMED and not _is_ours(allocator):
                self._note(extent)
            return result

        return wrapper

    def _note(self, extent: str) -> None:
        stack = [(f.f_code, line) for f, line in traceback.walk_stack(inspect.currentframe())]
        # To change options, `install()` puts the old allocator back for a moment.
        if any(code is installation.install.__code__ for code, _ in stack):
            return
        site = recording.attribution().site(
            [{"filename": c.co_filename, "line": line, "name": c.co_name} for c, line in stack]
        )
        (file,) = short_names([site["filename"]]).values()
        text = f"{file}:{site['line']} set another allocator, whose arrays are missing {extent}"
        if text not in self.texts:
            self.texts.append(text)
            self._on_gap(text)


def _is_ours(malloc: object) -> bool:
    """Whether `malloc` belongs to the installed pool or to a named pool."""
    owner = getattr(malloc, "__self__", None)
    return getattr(owner, "_allocator", None) is installation.last_installed()
