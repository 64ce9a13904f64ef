"""Reporting PyTorch's captures.

Its hooks come before a capture has begun and after it has ended, which is enough to keep fences
away from it. To know the capture from its first node to its last, `CUDAGraph` is wrapped as well.
A capture that is begun from C++ gets only the hooks, and counts as external.
"""

import threading
import weakref
from collections.abc import Callable

import torch

from ... import _core
from ..._cuda.streams import Place
from ..._device import captures
from ..._device.device import get_device
from ..._graphs import capturing
from ..._pools.graph_memory import GraphMemory
from .. import torch_graphs
from . import streams

_PoolId = tuple[int, int]

# The memory of each of PyTorch's graph pools, by device and pool id. Its graphs keep it alive.
_shared: weakref.WeakValueDictionary[tuple[int, _PoolId], GraphMemory]
_shared = weakref.WeakValueDictionary()
_local = threading.local()


def watch() -> None:
    graph = torch.cuda.CUDAGraph
    graph.capture_begin = torch_graphs.wrapped(graph.capture_begin, _begin)
    torch_graphs.watch()


def begin_pool(index: int, pool_id: _PoolId) -> None:
    device, place, _local.pool_id = get_device(index), streams.current_place(index), pool_id

    def announce() -> None:
        device.announced[pool_id] = _core.ban_fences(index)

    if place.capture:  # The body of a conditional node is beginning, inside another capture.
        announce()
    else:
        capturing.begin(device, place.stream, announce)


def end_pool(index: int, pool_id: _PoolId) -> None:
    _local.pool_id = None
    get_device(index).announced.pop(pool_id, None)


def join_pool(place: Place, *, begun_here: bool = False) -> None:
    """Add the capture at `place` to the graph pool that PyTorch has announced on this thread.

    The body of a conditional node is a capture of its own, and joins when it first allocates. Its
    memory then lasts as long as the whole graph, even if the driver destroys the body sooner.
    """
    pool_id = getattr(_local, "pool_id", None)
    if pool_id and (begun_here or not captures.known(place.capture)):
        with get_device(place.device).lock:
            if capture := captures.at(place, begun_here=begun_here):
                _shared.setdefault((place.device, pool_id), GraphMemory(is_shared=True)).admit(
                    capture
                )


def _begin(graph: object, begin_capture: Callable[[], None]) -> None:
    _local.pool_id, device = None, get_device(streams.current_place().device)
    try:
        begin_capture()
        join_pool(streams.current_place(), begun_here=True)
    finally:  # Some versions of PyTorch do not call `end_pool` after a failure.
        device.announced.pop(_local.pool_id, None)
