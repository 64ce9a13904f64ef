"""Telling whether another library may have a capture open that the allocator has not met.

CUDA cannot be asked that. But it numbers captures in turn, so an empty capture shows how many have
begun. A driver that numbers them otherwise only ever gives the cautious answer.
"""

import sys

from .. import _core

# Every capture up to this one has been met, or began before the allocator did. Keys start at 2.
_last_key = 1
_met_since: set[int] = set()


def note_met(key: int) -> None:
    global _last_key
    if key == _last_key + 1 and not _met_since:
        _last_key = key
        return
    if _last_key < key != _core.CAPTURE_BROKEN:
        _met_since.add(key)
    while _last_key + 1 in _met_since:
        _met_since.discard(_last_key := _last_key + 1)
    if len(_met_since) > 1024:  # There is a gap, and nothing will fill it now.
        _met_since.intersection_update({key})


def _has_other_threads() -> bool:
    """Whether other threads may use CUDA. An empty capture would make their synchronise fail."""
    return bool(_core.threads_alive()) and len(sys._current_frames()) > 1


def start_counting() -> None:
    """Start counting from now, assuming that no capture is open. A device must be current."""
    global _last_key
    if not _has_other_threads():
        _last_key = _core.capture_nothing() or _last_key
        _met_since.clear()


def may_be_open() -> bool:
    """Whether a capture that was never met may be open. A device must be current."""
    if _has_other_threads() or _met_since:
        return True
    expected = _last_key + 1
    note_met(key := _core.capture_nothing())
    return key != expected
