"""The program's line that is allocating or freeing, whether or not history is on."""

import functools
import sys
from types import FrameType

from .._history import recording
from .._history.frames import Attribution
from .._text import printable

UNKNOWN = "an unknown line"


@functools.lru_cache(maxsize=1)
def _attribution(module_count: int) -> Attribution:
    """Return the rule for which frames are the program's. The cache is keyed by `module_count`,
    since importing a library changes that rule."""
    return recording.attribution()


def calling_line() -> str:
    attribution = _attribution(len(sys.modules))
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file, line, name = frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
        if not attribution.distance({"filename": file, "line": line, "name": name}):
            return printable(f"{file}:{line} in {name}")
        frame = frame.f_back
    return UNKNOWN
