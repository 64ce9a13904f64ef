"""Reporting PyTorch's streams.

It hands out streams from a fixed pool, and never destroys them. Work reaches them unseen, so each
one that the program has had is in every fence from then on. Any other stream is its owner's.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

# By name, since torch.compile tries to compile any function that names one of its modules.
from torch.cuda import ExternalStream, Stream, StreamContext, current_stream

from ... import _core
from ..._cuda import driver
from ..._cuda.streams import PER_THREAD, Place, capture_on, key_of

_new_stream = Stream.__new__


def watch() -> None:
    """A stream may read a tensor without ever allocating, so it is reported when it is made."""

    @functools.wraps(_new_stream)
    def new(*arguments: Any, **keywords: Any) -> Any:
        return _adopt(_new_stream(*arguments, **keywords))

    Stream.__new__ = staticmethod(new)
    for found in _core.instances(Stream):  # Making one does not count as using CUDA.
        _adopt(found)


def _adopt(stream: Any) -> Any:
    if stream.stream_id != stream.cuda_stream:  # An external one's id is its handle.
        _core.track_stream(stream.device_index, stream.cuda_stream, True, True)
    return stream


def report(device: int, handle: int) -> None:
    """Track a stream that is given work, if it is one of PyTorch's own."""
    _core.track_stream(device, 0, True, True)  # Its default stream gets work unseen too.
    if handle > PER_THREAD and not _core.is_tracked(handle) and handle in _pooled(device):
        _core.track_stream(device, handle, True, True)


def is_never_destroyed(device: int, handle: int) -> bool:
    return handle <= PER_THREAD or handle in _pooled(device)


@functools.cache
def _pooled(device: int) -> set[int]:
    """C++ code, such as NCCL's process group, takes its streams without a word. So go round each
    priority's streams twice: once to count them, and once to leave the same one next in turn."""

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


def using(device: int, handle: int) -> AbstractContextManager[None]:
    """Makes another library's stream PyTorch's current one."""
    context: AbstractContextManager[None] = StreamContext(ExternalStream(handle, device))
    return context
