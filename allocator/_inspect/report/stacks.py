"""Stacks, stored once each, and the line in each that is the user's own."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from allocator._text import printable

Frames = Sequence[dict[str, Any]]

_MAX_LABEL = 400

_OUR_DIRECTORY = f"{Path(__file__).parents[2]}/"
_PACKAGES = "(?:allocator|cupy|cupyx|cupy_backends|torch)"
# A directory's name alone proves nothing: ~/torch/train.py is the user's.
_LIBRARY = re.compile(
    rf"""
      (?:^|-packages/) {_PACKAGES} /
    | / {_PACKAGES} / (?:_|(?:autograd|cuda|fft|linalg|nn|optim|random|scipy|sim)/)
    | /lib/python3\.\d+t?/ (?!site-packages|dist-packages)
    | ^<frozen
    """,
    re.VERBOSE,
)
_NATIVE = re.compile(r"^\?*$|\.(?:c|cc|cpp|cu|cuh|h|hpp|S|so[.\d]*)$")


def label(text: str) -> str:
    """Someone else's name for something, fit to be shown."""
    if len(text) > _MAX_LABEL:
        text = f"{text[: _MAX_LABEL // 2]}…{text[-_MAX_LABEL // 2 :]}"
    return printable(text)


class StackTable:
    """Numbers the frames and stacks that the page refers to. Stack 0 is the empty one."""

    def __init__(self) -> None:
        self.frames: list[tuple[str, int, str]] = []
        self.stacks: list[tuple[int, ...]] = [()]
        # For each stack, the frame that its memory is charged to.
        self.sites: list[int | None] = [None]
        self._distances: list[int] = []
        self._frame_numbers: dict[tuple[str, int, str], int] = {}
        self._stack_numbers: dict[tuple[int, ...], int] = {}
        # Many blocks share one list. The snapshot outlives this table, so ids are stable.
        self._numbers_by_id: dict[int, int] = {}

    def number(self, frames: Frames) -> int:
        if not frames:
            return 0
        if id(frames) not in self._numbers_by_id:
            stack = tuple(map(self._frame_number, frames))
            if stack not in self._stack_numbers:
                self._stack_numbers[stack] = len(self.stacks)
                self.stacks.append(stack)
                self.sites.append(min(stack, key=self._distances.__getitem__))
            self._numbers_by_id[id(frames)] = self._stack_numbers[stack]
        return self._numbers_by_id[id(frames)]

    def _frame_number(self, frame: dict[str, Any]) -> int:
        key = frame["filename"], frame["line"], frame["name"]
        if key not in self._frame_numbers:
            self._frame_numbers[key] = len(self.frames)
            filename = label(frame["filename"])
            self.frames.append((filename, frame["line"], label(frame["name"])))
            self._distances.append(_distance_from_user(filename))
        return self._frame_numbers[key]


def _distance_from_user(filename: str) -> int:
    """0 for the user's code, 1 for the Python libraries under it, 2 for native code."""
    if _NATIVE.search(filename):
        return 2
    if filename.startswith(_OUR_DIRECTORY) or _LIBRARY.search(filename.replace("\\", "/")):
        return 1
    return 0
