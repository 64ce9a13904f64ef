"""Sharing an array with other processes."""

from typing import Any

from .._sharing import handle


def share(array: Any) -> handle.SharedArray:
    """Return a picklable handle, whose `open()` gives another process an array on the same memory.

    It copies nothing and does not wait for the device. You may drop `array` at once. Its memory is
    held, and counted in `shared_bytes`, until every handle and opened array has been dropped or its
    process has ended. The other process must belong to the same user on the same machine.
    """
    return handle.share(array)
