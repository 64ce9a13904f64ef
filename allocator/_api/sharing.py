"""Sharing an array with other processes."""

from typing import Any

from .._sharing import handle


def share(array: Any) -> handle.SharedArray:
    """Return a picklable handle, whose `open()` gives the same memory in another process.

    It copies nothing and waits for nothing. The array may be dropped at once: its block is held, in
    `shared_bytes`, until every handle and opened array is gone or their process has ended.
    """
    return handle.share(array)
