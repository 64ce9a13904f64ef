"""cuda.core as a client, through a memory resource that is stream-ordered like its default one."""

import functools
from typing import Any

from cuda import core

from .._core import instances
from .._pools.pool import Allocator
from . import graph_builders
from .cupy import error
from .stream_ordered import StreamOrderedSource

_OwnError: Any = getattr(core, "CUDAOutOfMemoryError", None)
if _OwnError is None:
    raise RuntimeError(f"cannot attach 'cuda.core': version {core.__version__} is older than 1.3")


class OutOfMemoryError(error.OutOfMemoryError, _OwnError):  # type: ignore[misc]
    pass


_source = StreamOrderedSource(OutOfMemoryError)


class CachingMemoryResource(core.MemoryResource):  # type: ignore[misc]
    is_device_accessible = True
    is_host_accessible = is_managed = False
    device_id = -1

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id

    def allocate(self, size: int, *, stream: Any) -> Any:
        address = _source.allocate_on(self.device_id, size, stream)
        try:
            return core.Buffer.from_handle(address, size, mr=self, stream=stream)
        except BaseException:
            _source.forget(address)
            raise

    def deallocate(self, ptr: Any, size: int, *, stream: Any) -> None:
        _source.free_on(self.device_id, int(ptr), stream)


def check() -> None:
    if any(each._memory_resource for each in instances(core.Device)):
        raise RuntimeError(
            "it is too late to attach 'cuda.core', which has chosen a memory resource: call "
            "attach() before it allocates, or use `python -m allocator run --attach cuda.core`"
        )


def attach(allocator: Allocator) -> None:
    """Change the default resource on the `Device` class, since instances are per thread."""
    if _source.use(allocator):
        return
    chosen, resource_of = core.Device.memory_resource, functools.cache(CachingMemoryResource)

    def get(device: Any) -> Any:
        return device._memory_resource or resource_of(device.device_id)

    core.Device.memory_resource = chosen.getter(get)
    graph_builders.watch()
