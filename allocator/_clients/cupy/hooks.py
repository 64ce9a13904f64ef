"""CuPy's six MemoryHook callbacks, with the keywords that its own pool passes."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ... import _core
from ..._cuda.cupy import runtime
from ..._sizes import round_up
from . import private

# Unlike CuPy's own hooks, these are called for every thread.
_observers: list[Any] = []


def observe(hook: object) -> None:
    _observers.append(hook)
    _core.expect_hooks(True)


def stop_observing(hook: object) -> None:
    _observers.remove(hook)
    _core.expect_hooks(bool(_observers))


def _hooks() -> list[Any]:
    return [*_observers, *private.parts().get_memory_hooks().values()]


def checked_size(size: Any) -> int:
    try:
        whole = isinstance(size, float) and size.is_integer()  # CuPy's pool accepts these too.
        count = int(size) if whole else operator.index(size)
    except TypeError:
        raise TypeError(f"a size must be a whole number of bytes, not {size!r}") from None
    if count < 0:
        raise ValueError(f"a size cannot be negative, as {count} is")
    return count


def malloc(pool: _core.Routes, request: object) -> Any:
    size = checked_size(request)
    hooks, pointer = _hooks(), None
    facts = {
        "device_id": runtime.getDevice(),
        "size": size,
        "mem_size": round_up(size, _core.HEAP_UNIT),
    }
    for hook in hooks:
        hook.malloc_preprocess(**facts)
    try:
        pointer = _core.cupy_allocate(pool, size)
    finally:
        address, identity = (0, 0) if pointer is None else (pointer.ptr, id(pointer.mem))
        for hook in hooks:
            hook.malloc_postprocess(**facts, mem_ptr=address, pmem_id=identity)
    return pointer


def free(stage: str, device: int, size: int, address: int, identity: int) -> None:
    for hook in _hooks():
        getattr(hook, stage)(device_id=device, mem_size=size, mem_ptr=address, pmem_id=identity)


def device_allocation(device: int, size: int) -> AbstractContextManager[list[int]]:
    hooks = _hooks()
    return _between(hooks, device, size) if hooks else nullcontext([])


@contextmanager
def _between(hooks: list[Any], device: int, size: int) -> Iterator[list[int]]:
    addresses: list[int] = []
    for hook in hooks:
        hook.alloc_preprocess(device_id=device, mem_size=size)
    try:
        yield addresses
    finally:
        for hook in hooks:
            hook.alloc_postprocess(device_id=device, mem_size=size, mem_ptr=sum(addresses))
