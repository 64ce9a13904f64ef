"""Which free blocks an operation may touch. It mirrors `Filter` in csrc/runtime/reuse.h."""

from typing import NamedTuple

from .. import _core
from .._cuda.streams import ANY_STREAM, HOST, Place

ANY_TIME = _core.HEAP_NEVER


class BlockFilter(NamedTuple):
    reach: int = _core.REACH_NONE
    stream: Place = Place(HOST, ANY_STREAM)  # The default names no stream.
    own: _core.Arena | None = None
    also: _core.Arena | None = None
    freed_by: int = ANY_TIME
    lends: bool = True
    exported: bool = False
    unmapped: bool = False


NOTHING = BlockFilter()
PASSED = BlockFilter(_core.REACH_PASSED)
FENCEABLE = BlockFilter(_core.REACH_FENCEABLE)
ALL_CACHED = BlockFilter(_core.REACH_ALL)
