"""CuPy's pools that an allocator replaced. Their arrays are still freed into their own caches."""

import gc
from bisect import bisect_left
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..._core import instances
from ..._cuda import driver
from ..._cuda.cupy import cupy, runtime
from ..._device import captures


class CuPyPools:
    """The replaced pools. Their methods raise ValueError if CUPY_GPU_MEMORY_LIMIT is in a form that
    CuPy cannot parse, and such a pool holds no memory."""

    def __init__(self, pools: list[Any], limit_source: Any) -> None:
        self._pools = pools
        self._limit_source = limit_source
        # For each device, the cached bytes that could not be freed, being in partly used blocks.
        self._stuck: dict[int, int] = {}

    def limit(self) -> int:
        if self._limit_source is not None:
            with driver.relaxed(), suppress(ValueError):
                return int(self._limit_source.get_limit())
        return 0

    def cached_bytes(self, device: int) -> int:
        """Return their cached bytes, or 0 if emptying them is useless or unsafe. CuPy's pools know
        nothing of graphs, so their cache must stay while a graph may be using it."""
        cached = 0
        try:
            for pool in self._pools:
                cached += pool.free_bytes()
        except ValueError:
            return 0
        return 0 if cached == self._stuck.get(device, 0) or _graphs_may_use_cache() else cached

    def held_bytes(self) -> int:
        with suppress(ValueError):
            return sum(pool.total_bytes() for pool in self._pools)
        return 0

    def may_empty_unasked(self) -> bool:
        return not self._has_older_graphs

    @cached_property
    def _has_older_graphs(self) -> bool:
        gc.unfreeze()  # `instances` cannot see frozen objects.
        return bool(instances(cupy.cuda.Graph))

    def empty(self, device: int) -> None:
        if self.cached_bytes(device):
            for pool in self._pools:
                pool.free_all_blocks()
            self._stuck[device] = sum(pool.free_bytes() for pool in self._pools)


def _graphs_may_use_cache() -> bool:
    """Return whether a graph may point at device memory that belongs neither to this allocator nor
    to a live array."""
    graphs = captures.living()
    if not all(graph.uses.is_complete for graph in graphs):
        return True
    words = {word for graph in graphs for (word,) in graph.uses.foreign_words()}
    with driver.relaxed():
        addresses = sorted(word for word in words if runtime.pointerGetAttributes(word).type > 1)
    unexplained, pointer_type = set(addresses), cupy.cuda.MemoryPointer
    for found in instances(pointer_type) if addresses else []:
        if type(found) is pointer_type and found.mem is not None:
            start, end = found.mem.ptr, found.mem.ptr + found.mem.size
            unexplained -= {*addresses[bisect_left(addresses, start) : bisect_left(addresses, end)]}
    return bool(unexplained)
