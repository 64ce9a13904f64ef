"""Which allocator and which pool are CuPy's defaults for device memory."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..._cuda.cupy import cupy
from . import private


def global_malloc() -> Any:
    """Return what `get_allocator` would return outside any `using_allocator`."""
    parts = private.parts()
    if not (parts.get_override and parts.set_override):
        with ThreadPoolExecutor(1) as thread:  # A new thread is outside every `using_allocator`.
            return thread.submit(cupy.cuda.get_allocator).result()
    override = parts.get_override()
    try:
        parts.set_override(None)
        return cupy.cuda.get_allocator()
    finally:
        parts.set_override(override)


def is_overridden() -> bool:
    """Whether the caller is inside `using_allocator`."""
    if get_override := private.parts().get_override:
        return get_override() is not None
    return bool(cupy.cuda.get_allocator() != global_malloc())


def pool() -> Any:
    try:
        return cupy.load().get_default_memory_pool()
    except NameError:  # CuPy's variable is missing, and `private.parts` has warned of that.
        return getattr(global_malloc(), "__self__", None)


def set_pool(default: Any) -> None:
    if set_variable := private.parts().set_pool:
        set_variable(default)
    else:
        cupy.load().get_default_memory_pool = lambda: default
