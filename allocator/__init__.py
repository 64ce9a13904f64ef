"""A caching GPU memory allocator for CuPy. Adopt it with `allocator.install()`.

Importing it changes nothing, and imports neither CuPy nor CUDA.

PYTEST_DONT_REWRITE: pytest would warn if the package was imported before its plugin is loaded.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._api.attachment import attach
    from ._api.caching_pool import CachingPool
    from ._api.graphs import Graph, capture
    from ._api.inspection import (
        dump_snapshot,
        holders,
        label,
        layout_key,
        memory_snapshot,
        memory_stats,
        memory_summary,
        record_history,
        reset_peak_memory_stats,
        track,
    )
    from ._api.installation import install, is_installed, uninstall
    from ._api.memory import available_bytes, empty_cache, on_oom, record_stream, verify
    from ._api.named_pools import Pool, mempool, pools
    from ._api.sharing import share
    from ._clients.cupy.error import OutOfMemoryError
    from ._errors import CacheLimitError, CorruptionError, FragmentationError
    from ._history.holders import Holder
    from ._inspect.stats import MemoryStats

__version__ = "0.3.0"

_HOMES = {
    "_api.attachment": "attach",
    "_api.caching_pool": "CachingPool",
    "_api.graphs": "Graph capture",
    "_api.inspection": "dump_snapshot holders label layout_key memory_snapshot memory_stats "
    "memory_summary record_history reset_peak_memory_stats track",
    "_api.installation": "install is_installed uninstall",
    "_api.memory": "available_bytes empty_cache on_oom record_stream verify",
    "_api.named_pools": "Pool mempool pools",
    "_api.sharing": "share",
    "_errors": "CacheLimitError CorruptionError FragmentationError",
    "_history.holders": "Holder",
    "_inspect.stats": "MemoryStats",
    "_clients.cupy.error": "OutOfMemoryError",
    "_plugins.ipython": "load_ipython_extension",
}
__all__ = [
    "CacheLimitError",
    "CachingPool",
    "CorruptionError",
    "FragmentationError",
    "Graph",
    "Holder",
    "MemoryStats",
    "OutOfMemoryError",
    "Pool",
    "attach",
    "available_bytes",
    "capture",
    "dump_snapshot",
    "empty_cache",
    "holders",
    "install",
    "is_installed",
    "label",
    "layout_key",
    "memory_snapshot",
    "memory_stats",
    "memory_summary",
    "mempool",
    "on_oom",
    "pools",
    "record_history",
    "record_stream",
    "reset_peak_memory_stats",
    "share",
    "track",
    "uninstall",
    "verify",
]


def __getattr__(name: str) -> object:
    from importlib import import_module

    for module, names in _HOMES.items():
        if name in names.split():
            value = globals()[name] = getattr(import_module(f".{module}", __name__), name)
            return value
    raise AttributeError(f"module 'allocator' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
