"""Which free blocks an operation may touch. It mirrors `Reach` in csrc/heap/heap.h."""

from typing import NamedTuple

from .. import _core

ANY_TIME = _core.HEAP_NEVER
# No stream has this key: the legacy stream's second handle is always counted as 0.
NO_STREAM = 1


class Reach(NamedTuple):
    fenced: int = 0
    synced: int = 0
    stream: int = NO_STREAM
    stream_fenced: int = 0
    own: _core.Arena | None = None
    also: _core.Arena | None = None
    live_streams: bool = True
    pinned: bool = False
    unmapped: bool = False

    def after_fence(self) -> "Reach":
        """What would be within reach if a fence passed now."""
        stream_fenced = 0 if self.stream == NO_STREAM else ANY_TIME
        return self._replace(fenced=ANY_TIME, stream_fenced=stream_fenced)


ALL_CACHED = Reach(synced=ANY_TIME, pinned=True)
