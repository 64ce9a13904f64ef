"""CuPy's six MemoryHook callbacks, with the keywords that its own pool passes."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._backing.libraries import cupy, runtime
from .._sizes import round_up

# Hooks that hear from every thread
_observers: list[Any] = []


def observe(hook: object) -> None:
    _observers.append(hook)
    _core.expect_hooks()
    _core.set_observed(True)


def stop_observing(hook: object) -> None:
    _observers.remove(hook)
    _core.set_observed(bool(_observers))


def _hooks() -> list[Any]:
    return [*_observers, *cupy.cuda.memory_hook.get_memory_hooks().values()]


def malloc(router: _core.Router, request: Any) -> Any:
    size = operator.index(request) if hasattr(request, "__index__") else -1
    if size < 0:
        return router.allocate(request)  # for its error
    hooks, pointer = _hooks(), None
    facts = {
        "device_id": runtime.getDevice(),
        "size": size,
        "mem_size": round_up(size, _core.HEAP_UNIT),
    }
    for hook in hooks:
        hook.malloc_preprocess(**facts)
    try:
        pointer = router.allocate(size)
    finally:
        address, identity = (0, 0) if pointer is None else (pointer.ptr, id(pointer.mem))
        for hook in hooks:
            hook.malloc_postprocess(**facts, mem_ptr=address, pmem_id=identity)
    return pointer


def free(stage: str, device: int, size: int, address: int, identity: int) -> None:
    for hook in _hooks():
        getattr(hook, stage)(device_id=device, mem_size=size, mem_ptr=address, pmem_id=identity)


@dataclass
class _Outcome:
    address: int = 0


@contextmanager
def device_allocation(device: int, size: int) -> Iterator[_Outcome]:
    hooks, outcome = _hooks(), _Outcome()
    for hook in hooks:
        hook.alloc_preprocess(device_id=device, mem_size=size)
    try:
        yield outcome
    finally:
        for hook in hooks:
            hook.alloc_postprocess(device_id=device, mem_size=size, mem_ptr=outcome.address)
