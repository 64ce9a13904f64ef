"""Reporting PyTorch's streams.

PyTorch hands out streams from a fixed pool, and never destroys them. Work reaches them unseen, so
every fence asks each one that the program has obtained. An external stream is left to its owner.
"""

import functools
from typing import Any

# These are imported by name, since torch.compile tries to compile any function that refers to one
# of PyTorch's modules.
from torch.cuda import Stream, current_stream

from ... import _core
from ..._cuda import driver
from ..._cuda.streams import PER_THREAD, Place, capture_on, key_of

_new_stream = Stream.__new__


def watch() -> None:
    """Report each stream when it is made, since it may read a tensor without ever allocating."""

    @functools.wraps(_new_stream)
    def new(*arguments: Any, **keywords: Any) -> Any:
        return _adopt(_new_stream(*arguments, **keywords))

    Stream.__new__ = staticmethod(new)
    # Streams may exist already, since making one does not initialise PyTorch's CUDA state.
    for found in _core.instances(Stream):
        _adopt(found)


def _adopt(stream: Any) -> Any:
    if stream.stream_id != stream.cuda_stream:  # An external stream's id is its handle.
        _core.track_stream(stream.device_index, stream.cuda_stream, True, True)
    return stream


def report(device: int, handle: int) -> None:
    """Track a stream that is given work, if it is one of PyTorch's own."""
    _core.track_stream(device, 0, True, True)  # PyTorch's default stream gets work unseen too.
    if handle > PER_THREAD and not _core.is_tracked(handle) and handle in _pooled(device):
        _core.track_stream(device, handle, True, True)


def is_never_destroyed(device: int, handle: int) -> bool:
    return handle <= PER_THREAD or handle in _pooled(device)


@functools.cache
def _pooled(device: int) -> set[int]:
    """Return the handles of all the streams in PyTorch's pool for the device.

    C++ code, such as NCCL's process group, takes streams unseen. This cycles through each priority
    twice: once to count its streams, and once more to leave the same one next in turn.
    """

    def take(priority: int) -> int:
        return int(_new_stream(Stream, device, priority).cuda_stream)

    least, greatest = Stream.priority_range()
    handles = set()
    for priority in range(greatest, least + 1):
        found = set()
        while (handle := take(priority)) not in found:
            found.add(handle)
        handles |= found | {take(priority) for _ in range(len(found) - 1)}
    return handles


def place_of(device: int, handle: int) -> Place:
    key = key_of(handle)
    with driver.relaxed(device):
        report(device, handle)
        return Place(device, key, capture_on(key))


def current_place(device: int | None = None) -> Place:
    stream = current_stream(device)
    return place_of(stream.device_index, stream.cuda_stream)
