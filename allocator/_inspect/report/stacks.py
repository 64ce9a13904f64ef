"""Stacks, stored once each, and the line in each that is the user's own."""

from typing import Any

from allocator._history.frames import Attribution, Frames, without_launcher
from allocator._text import printable

_MAX_LABEL = 400


def label(text: str) -> str:
    """Shorten a name from the snapshot, and make it printable."""
    if len(text) > _MAX_LABEL:
        text = f"{text[: _MAX_LABEL // 2]}…{text[-_MAX_LABEL // 2 :]}"
    return printable(text)


class StackTable:
    """Numbers the frames and stacks that the page refers to. Stack 0 is the empty one."""

    def __init__(self, attribution: Attribution | None = None) -> None:
        self.attribution = attribution or Attribution()
        self.frames: list[tuple[str, int, str]] = []
        self.library_frames: list[int] = []  # Ignored frames count too.
        self.stacks: list[tuple[int, ...]] = [()]
        # For each stack, the frame that its memory is charged to.
        self.sites: list[int | None] = [None]
        self._frame_numbers: dict[tuple[str, int, str], int] = {}
        self._stack_numbers: dict[tuple[int, ...], int] = {}
        # Many blocks share one list. The snapshot outlives this table, so ids are stable.
        self._numbers_by_id: dict[int, int] = {}

    def number(self, frames: Frames) -> int:
        if not frames:
            return 0
        if id(frames) not in self._numbers_by_id:
            stack = tuple(map(self._frame_number, without_launcher(frames)))
            if stack not in self._stack_numbers:
                self._stack_numbers[stack] = len(self.stacks)
                self.stacks.append(stack)
                self.sites.append(self._frame_number(self.attribution.site(frames)))
            self._numbers_by_id[id(frames)] = self._stack_numbers[stack]
        return self._numbers_by_id[id(frames)]

    def _frame_number(self, frame: dict[str, Any]) -> int:
        key = frame["filename"], frame["line"], frame["name"]
        if key not in self._frame_numbers:
            self._frame_numbers[key] = len(self.frames)
            if self.attribution.distance(frame):
                self.library_frames.append(len(self.frames))
            self.frames.append((label(frame["filename"]), frame["line"], label(frame["name"])))
        return self._frame_numbers[key]
