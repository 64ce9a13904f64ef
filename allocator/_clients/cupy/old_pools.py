"""CuPy's pools that an allocator replaced. Their arrays are still freed into their own caches."""

import gc
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..._cuda import driver
from ..._cuda.cupy import cupy
from ..._device import captures


class CuPyPools:
    """CuPy raises ValueError if it cannot read CUPY_GPU_MEMORY_LIMIT, and then has no memory."""

    def __init__(self, pools: list[Any], limit_source: Any) -> None:
        self._pools = pools
        self._limit_source = limit_source
        self._stuck: dict[int, int] = {}  # by device: bytes in partly used blocks

    def limit(self) -> int:
        if self._limit_source is not None:
            with driver.relaxed(), suppress(ValueError):
                return int(self._limit_source.get_limit())
        return 0

    def cached_bytes(self, device: int) -> int:
        """They know nothing of graphs, so while one lives their cache may be in use."""
        cached = 0
        try:
            for pool in self._pools:
                cached += pool.free_bytes()
        except ValueError:
            return 0
        return 0 if cached == self._stuck.get(device, 0) or captures.any_graph_lives() else cached

    def may_empty_unasked(self) -> bool:
        return not self._has_older_graphs

    @cached_property
    def _has_older_graphs(self) -> bool:
        return cupy.cuda.Graph in map(type, gc.get_objects())

    def empty(self, device: int) -> None:
        if self.cached_bytes(device):
            for pool in self._pools:
                pool.free_all_blocks()
            self._stuck[device] = sum(pool.free_bytes() for pool in self._pools)
