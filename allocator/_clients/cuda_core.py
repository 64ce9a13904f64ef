"""cuda.core as a client, through a memory resource. Like its own, this one is stream-ordered."""

import functools
import gc
import sys
from contextlib import suppress
from typing import Any

from cuda import core

from .. import _core
from .._cuda import driver
from .._cuda.streams import Place, capture_on, key_of
from .._device import captures, deferred
from .._device.device import get_device, is_dormant
from .._pools.pool import Allocator
from . import graph_builders
from .cupy import error
from .plain import Source

_OwnError: Any = getattr(core, "CUDAOutOfMemoryError", None)
if _OwnError is None:
    raise RuntimeError(f"cannot attach 'cuda.core': version {core.__version__} is older than 1.3")


class OutOfMemoryError(error.OutOfMemoryError, _OwnError):  # type: ignore[misc]
    pass


_source = Source(OutOfMemoryError)
# By address, each with the stream that allocated it
_blocks: dict[int, tuple[_core.Block, int]] = {}


class CachingMemoryResource(core.MemoryResource):  # type: ignore[misc]
    is_device_accessible = True
    is_host_accessible = is_managed = False
    device_id = -1

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id

    def allocate(self, size: int, *, stream: Any) -> Any:
        place = self._place_of(stream)
        with captures.asking_at(place, get_device(place.device).lock):
            block = _source.allocate(size, place)
        if block:
            _blocks[block.address] = block, place.stream
        address = block.address if block else 0
        try:
            return core.Buffer.from_handle(address, size, mr=self, stream=stream)
        except BaseException:
            _blocks.pop(address, None)
            raise

    def deallocate(self, ptr: Any, size: int, *, stream: Any) -> None:
        if not int(ptr) or is_dormant() or sys.is_finalizing():
            return
        place = self._place_of(stream)
        if int(ptr) not in _blocks:
            raise ValueError(f"{int(ptr):#x} is not a live buffer of this memory resource")
        block, own_stream = _blocks.pop(int(ptr))
        with captures.asking_at(place, get_device(place.device).lock):
            captures.at(place)
            if place.stream != own_stream:
                block.record_use(place)
            _core.free_block(block, place)
            deferred.process_frees()
        if place.stream > 0 and not (place.capture or _core.is_tracked(place.stream)):
            # Its streams are destroyed unseen, so this may be the last chance to fence one.
            with suppress(RuntimeError), driver.relaxed(place.device):
                _core.fence(_core.ASK_MARK, place)

    def _place_of(self, stream: Any) -> Place:
        if not hasattr(stream, "__cuda_stream__"):
            raise TypeError(f"stream must be a Stream or a GraphBuilder, not {stream!r}")
        key = key_of(int(stream.__cuda_stream__()[1]))
        with driver.relaxed(self.device_id):
            return Place(self.device_id, key, capture_on(key))


def check() -> None:
    if any(type(each) is core.Device and each._memory_resource for each in gc.get_objects()):
        raise RuntimeError(
            "it is too late to attach 'cuda.core', which has chosen a memory resource: call "
            "attach() before it allocates, or use `python -m allocator run --attach cuda.core`"
        )


def attach(allocator: Allocator) -> None:
    """Each thread has its own `Device` objects, so the default is changed for the class."""
    if _source.use(allocator):
        return
    chosen, resource_of = core.Device.memory_resource, functools.cache(CachingMemoryResource)

    def get(device: Any) -> Any:
        return device._memory_resource or resource_of(device.device_id)

    core.Device.memory_resource = chosen.getter(get)
    graph_builders.watch()
