"""Numba as a client, through an external memory manager.

Numba names no stream when it allocates or frees. It assumes that no stream is using new memory, and
that a free waits for all work. So its blocks belong to no stream, and a freed block waits for every
stream that was used during its life.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numba_cuda  # noqa: F401  Without it, `numba.cuda` is an older implementation.
from cuda import core
from numba.cuda.cudadrv import devices as numba_devices
from numba.cuda.cudadrv import driver as numba

from .. import _core
from .._cuda import driver
from .._cuda.libraries import bindings
from .._cuda.streams import (
    ANY_STREAM,
    LEGACY,
    NO_STREAM,
    PER_THREAD,
    Place,
    capture_on,
    current_streams,
)
from .._device import waiting
from .._device.device import Device, get_device, is_dormant
from .._pools.pool import Allocator
from . import graph_builders
from .cupy import error
from .plain import Source

_BLOCKING = 0
# Numba's own manager also stalls the device once for this many frees.
_FREES_PER_SYNC = 10


class OutOfMemoryError(error.OutOfMemoryError, numba.CudaAPIError):  # type: ignore[misc]
    code = bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    msg = property(str)


class _Stream(numba.Stream):  # type: ignore[misc]
    """Counts each read of `handle` as a use, since Numba reads it for all work that it queues."""

    @property
    def handle(self) -> Any:
        _core.name_stream(-1, int(handle := vars(self)["handle"]))
        return handle

    @handle.setter
    def handle(self, handle: Any) -> None:
        self.__dict__["handle"] = handle


class _UntrackedStreams:
    """Streams that Numba uses but a fence cannot ask, since they may be destroyed at any time."""

    def __init__(self) -> None:
        self._live: set[object] = set()
        self._last_dropped = 0

    def watch(self, create: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            stream = create(*arguments, **keywords)
            self.add(stream)
            return stream

        return wrapper

    def add(self, stream: Any) -> None:
        if _core.is_tracked(handle := int(stream.handle)):
            if type(stream) is numba.Stream:
                stream.__class__ = _Stream
        elif handle > LEGACY:
            self._live.add(token := object())
            weakref.finalize(stream, self._drop, token).atexit = False

    def _drop(self, token: object) -> None:
        self._last_dropped = _core.tick()
        self._live.discard(token)

    def any_since(self, epoch: int) -> bool:
        return bool(self._live) or self._last_dropped > epoch


_source = Source(OutOfMemoryError)
_untracked = _UntrackedStreams()


class CachingMemoryManager(numba.GetIpcHandleMixin, numba.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    interface_version = 1

    def __init__(self, *, context: Any) -> None:
        super().__init__(context=context)
        if context is None:  # Numba is only asking for the version.
            return
        self._device = device = get_device(context.device.id)
        self._place = Place(device.index, NO_STREAM)
        context.create_stream = functools.partial(_create_stream, device)
        for name in "create_external_stream", "get_per_thread_default_stream":
            setattr(context, name, _untracked.watch(getattr(context, name)))
        if int((default := core.Device(device.index).default_stream).handle) == PER_THREAD:
            _untracked.add(default)

    def initialize(self) -> None:
        """Numba calls it before each use of the context, and there is nothing to prepare."""

    def memalloc(self, size: int) -> Any:
        for index, key, _, holds in _core.unfinished_streams(_core.HEAP_NEVER):
            if (index, key) == (self._device.index, ANY_STREAM) and holds >= _FREES_PER_SYNC:
                waiting.synchronize(self._device)
        block = _source.allocate(size, self._place)
        free = block and functools.partial(_free, self._device, block, _core.tick())
        address = bindings.CUdeviceptr(block.address if block else 0)
        return numba.MemoryPointer(weakref.proxy(self.context), address, size, finalizer=free)

    def get_memory_info(self) -> Any:
        """Return free and total memory. The cache counts as free, and a limit as the total."""
        with driver.relaxed(self._device.index):
            budget = _source.allocator.settle_limit(self._device.index)
            free = max(0, min(driver.free_bytes(), budget.room) + budget.core.cached)
        return numba.MemoryInfo(free, budget.capacity)


def _free(device: Device, block: _core.Block, allocated_at: int) -> None:
    if is_dormant():
        return
    if _untracked.any_since(allocated_at):
        block.record_use(Place(device.index, ANY_STREAM))
    _core.name_stream(device.index, 0)  # Numba names no handle for its default stream.
    key = current_streams().get(device.index, 0)  # Another library may be capturing on it.
    _core.free_block(block, Place(device.index, key, capture_on(key)))
    _core.notify(device.index)  # The pool may now be over `max_cache`.


def _create_stream(device: Device) -> Any:
    """Make a stream as Numba does, but delay its destruction until its last work has an event."""
    with driver.relaxed(device.index):
        handle = int(driver.call(bindings.cuStreamCreate, _BLOCKING))
    _core.track_stream(device.index, handle, True)

    def drop() -> None:
        device.dropped.append((handle, functools.partial(driver.call, bindings.cuStreamDestroy)))
        _core.notify(device.index)

    return _Stream(bindings.CUstream(handle), finalizer=drop)


def _refuse_reset(*_: object) -> NoReturn:
    raise RuntimeError(
        "numba.cuda.close() and resetting a device would destroy the CUDA context, and with it the "
        "memory of every library that shares the pools; to give memory back, drop the arrays and "
        "call allocator.empty_cache()"
    )


def _guard_context() -> None:
    """Make Numba refuse to destroy the CUDA context. `close()` stays allowed off the main thread,
    where it only drops that thread's reference."""
    let_go = numba_devices.reset

    def reset() -> None:
        if threading.current_thread() is numba_devices._runtime._mainthread:
            _refuse_reset()
        let_go()

    numba_devices.reset, numba.Device.reset = reset, _refuse_reset


def check() -> None:
    if any(device.primary_context for device in numba.driver.list_devices()):
        raise RuntimeError(
            "it is too late to attach 'numba', which has already used CUDA: call attach() before "
            "it does, or start the program with `python -m allocator run --attach numba`"
        )
    if numba._memory_manager or numba.config.CUDA_MEMORY_MANAGER != "default":
        raise RuntimeError("cannot attach 'numba', which has another memory manager already")


def attach(allocator: Allocator) -> None:
    if not _source.use(allocator):
        numba.set_memory_manager(CachingMemoryManager)
        core.Device.create_stream = _untracked.watch(core.Device.create_stream)
        graph_builders.watch()
        _guard_context()
