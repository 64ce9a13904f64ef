"""The owner's side of an array: its block, and an event for the work that was queued on it.

The block is held for as long as anything refers to its `Export`.
"""

import os
import weakref
from collections import defaultdict, deque
from contextlib import ExitStack, suppress
from typing import Any

from .. import _core
from .._clients.cupy.streams import report_current
from .._cuda import access, driver, virtual
from .._cuda.cupy import runtime
from .._cuda.events import Event, is_done
from .._cuda.libraries import bindings
from .._cuda.streams import (
    ANY_STREAM,
    NO_STREAM,
    PER_THREAD,
    Place,
    handle_of,
    key_of,
    new_non_blocking,
)
from .._device import waiting
from .._device.device import get_device
from .._pools import registry, shared
from .._pools.pool import Allocator, PoolState
from . import messages

_INTERPROCESS = 6  # CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING, which it requires
# A process can have only a few thousand such events, so past this many, finished ones are reused.
_EVENTS_KEPT = 256

by_key: weakref.WeakValueDictionary[bytes, "Export"] = weakref.WeakValueDictionary()
_spare_events: defaultdict[int, list[int]] = defaultdict(list)
_with_events: defaultdict[int, deque[weakref.ref["Export"]]] = defaultdict(deque)


class _SharedEvent:
    """An interprocess event. It is recycled, so that dropping one makes no driver call."""

    def __init__(self, device: int) -> None:
        self._spare = spare = _spare_events[device]
        self.handle = (
            spare.pop() if spare else int(driver.call(bindings.cuEventCreate, _INTERPROCESS))
        )

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._spare.append(self.handle)


class Export:
    """One shared block. The class has no destructor, because another thread could find the object
    through a weak reference while that ran."""

    def __init__(self, memory: Any) -> None:
        self.key = os.urandom(16)
        self.memory, self.device = memory, get_device(memory.device_id)
        self._event: _SharedEvent | None = None
        self._is_awaited = False  # A reader has been given the event.
        self._pages: list[tuple[int, int]] = []  # each page's address and size
        self._segment = memory._segment.address, b""  # its address and IPC handle

    def begin(self) -> None:
        device, current = self.device, report_current()
        if current.capture or not waiting.outlast_captures(device, waiting.DURING_CAPTURE):
            raise RuntimeError("an array cannot be shared while a capture is open")
        with device.locked():
            if device.capture_is_open():
                raise RuntimeError("an array cannot be shared while a capture is open")
            address, segment = self.memory.ptr, self._segment[0]
            pool_id, size, own, others = _core.describe_block(address, segment, current)
            self._record(own, {current[:2], *(_nameable(*each) for each in others)})
        allocator, state = _pool_with(pool_id, device.index)
        if allocator.raw:
            raise ValueError("an array cannot be shared if its pool has a backing of its own")
        with state.pause_lock, driver.relaxed(device.index):
            if state.is_halted:
                raise RuntimeError(f"the pool {state.name!r} is paused; resume() it before sharing")
            self._pages = _pages_under(device.index, address, self.memory.size)
            if self._pages:
                _require_exportable(self._pages[0][0])
            else:
                self._segment = segment, bytes(runtime.ipcGetMemHandle(segment))
            core = allocator.budget(device.index, state).core
            self._entry = shared.Entry(core, address, size)
        by_key[self.key] = self

    def _record(self, event: int, streams: set[tuple[int, int]]) -> None:
        """Record this export's event after `event` and the work of `streams`, making none wait."""
        index = self.device.index
        older = _with_events[index]
        while len(older) > _EVENTS_KEPT:
            if (export := older.popleft()()) and export._is_unfinished():
                older.append(weakref.ref(export))
                break
        older.append(weakref.ref(self))
        self._event = _SharedEvent(index)
        with ExitStack() as undo:
            if not event and [device for device, _ in streams] == [index]:
                last = handle_of(streams.pop()[1])
            else:
                last = new_non_blocking()
                undo.callback(driver.call, bindings.cuStreamDestroy, last)
            if event:
                driver.call(bindings.cuStreamWaitEvent, last, event, 0)
            for device, key in streams:
                with driver.relaxed(device):
                    Event(device, key).precede(last)
            driver.call(bindings.cuEventRecord, self._event.handle, last)

    def _is_unfinished(self) -> bool:
        """Return whether the recorded work is unfinished. The caller holds the device's lock."""
        if not self._event:
            return False
        done = is_done(self._event.handle)
        if done and not self._is_awaited:
            self._event = None
        return not done

    def require_memory(self) -> None:
        if not self.memory.ptr:
            raise RuntimeError("the handle is stale: the owner has freed the array's memory")

    def precede(self, place: Place) -> None:
        """Make a stream of this process wait for the work that was queued on the array."""
        with self.device.locked():
            if self._event:
                with driver.relaxed(place.device):
                    driver.call(
                        bindings.cuStreamWaitEvent, handle_of(place.stream), self._event.handle, 0
                    )

    def describe(self) -> tuple[bytes, bytes, int, bytes, list[int]]:
        """Return what a reader needs: the device's UUID, the event's handle if the work is
        unfinished, the block's offset, and the segment's IPC handle or the pages' sizes."""
        self.require_memory()
        with self.device.locked():
            event = b""
            if self._is_unfinished() and self._event:
                self._is_awaited, event = True, bytes(runtime.ipcGetEventHandle(self._event.handle))
        start = self._pages[0][0] if self._pages else self._segment[0]
        offset, sizes = self.memory.ptr - start, [size for _, size in self._pages]
        return uuid_of(self.device.index), event, offset, self._segment[1], sizes

    def files(self, first: int, undo: ExitStack) -> list[int]:
        """Return descriptors for the pages from index `first` on, as many as fit in a message."""
        self.require_memory()
        files: list[int] = []
        undo.callback(messages.close_all, files)
        with driver.relaxed(self.device.index):
            for address, _ in self._pages[first : first + messages.MAX_FILES]:
                files.append(virtual.export_page(address))
        return files


def uuid_of(device: int) -> bytes:
    """Return the device's UUID, since processes may number the devices differently."""
    return bytes(driver.call(bindings.cuDeviceGetUuid, device).bytes)


def _nameable(device: int, key: int) -> tuple[int, int]:
    """Replace a stream that this thread has no handle for, such as another thread's default stream,
    with the legacy stream, which waits for such default streams."""
    is_another_threads = key < 0 and key != key_of(PER_THREAD)
    return device, 0 if is_another_threads or key in (NO_STREAM, ANY_STREAM) else key


def _pool_with(pool_id: int, device: int) -> tuple[Allocator, PoolState]:
    return next(
        (allocator, state)
        for allocator in registry.allocators()
        for state in list(allocator.device_pools.get(device, ()))
        if state.id == pool_id
    )


def _pages_under(device: int, address: int, size: int) -> list[tuple[int, int]]:
    """Return the address and size of each page under a range. A cudaMalloc segment has none."""
    mapped, pages = access.mapped[device].copy(), []
    start = next((at for at, length in mapped.items() if 0 <= address - at < length), 0)
    while start and start < address + size:
        pages.append((start, mapped[start]))
        start += mapped[start]
    return pages


def _require_exportable(address: int) -> None:
    if not virtual.can_export_page(address):
        raise RuntimeError(
            "this device cannot export the pages of an expandable pool; share an array from a "
            "pool with expandable=False"
        )


def _finish_awaited_work() -> None:
    """Wait at exit for the work that readers wait for. If it died with this process, they would
    hang or read wrong bytes."""
    for export in list(by_key.values()):
        if export._is_awaited and export._event:
            with suppress(RuntimeError), driver.relaxed(export.device.index):
                driver.call(bindings.cuEventSynchronize, export._event.handle)


messages.at_exit(_finish_awaited_work)
os.register_at_fork(after_in_child=by_key.clear)
