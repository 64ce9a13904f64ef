"""Installs the allocator on Dask's workers. The Dask client needs neither CuPy nor a GPU."""

import threading
from typing import Any

from distributed import Client, WorkerPlugin

from ._inspect.stats import MemoryStats
from ._options import parse_options

__all__ = ["AllocatorPlugin", "worker_stats"]

# Workers can share a process, whose allocator stays until the last of them is done with it.
_lock = threading.Lock()
_workers: set[str] = set()


class AllocatorPlugin(WorkerPlugin):  # type: ignore[misc]
    """Calls `allocator.install(**options)` on every worker, including those that start later.

    Register it with `client.register_plugin(AllocatorPlugin(limit="80%"))`.
    """

    name = "allocator"

    def __init__(self, **options: object) -> None:
        self.options = parse_options(options, for_install=True)

    def setup(self, worker: Any) -> None:
        from ._api.installation import install, installed_or_none

        with _lock:
            is_ours = bool(_workers) or not installed_or_none()
            install(**self.options)
            if is_ours:
                _workers.add(worker.id)

    def teardown(self, worker: Any) -> None:
        from ._api.installation import uninstall

        with _lock:
            if _workers == {worker.id}:
                uninstall()
            _workers.discard(worker.id)


def worker_stats(client: Client, pool: str | None = None) -> dict[str, MemoryStats]:
    """Return each worker's `memory_stats(pool)`, by the worker's address.

    The figures are all zero for a worker that has no such pool.
    """
    stats: dict[str, MemoryStats] = client.run(_stats, pool)
    return stats


def _stats(pool: str | None) -> MemoryStats:
    from ._api.inspection import memory_stats
    from ._api.installation import installed

    allocator = installed("worker_stats()")
    known = pool in (None, allocator.default.name, *allocator.named)
    return memory_stats(pool) if known else MemoryStats()
