"""The memory of an opened array. Once it is dropped, a thread waits for the streams that were used
during its life and for the graphs that may use it, unmaps it, and only then lets go of the claim.

No step waits for a destructor. Without the GIL, one runs only when the thread that made the object
next wakes, and an idle reader would hold the owner's memory.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from .. import _core
from .._clients.cupy import binding
from .._core import instances
from .._cuda.cupy import cupy
from .._device import captures, waiting
from .._device.device import Device, get_device, is_dormant
from .._options import Options
from .._pools import registry
from .._pools.pool import Allocator
from .._slow_path import trim  # noqa: F401  It handles what the streams' destructors leave to do.
from .claims import Claim
from .exports import Export
from .imports import Import

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


@dataclass(eq=False)
class _Use:
    claim: Claim
    mapping: Import
    opened_at: int
    dropped_at: int = 0
    is_exported: bool = False  # If this is set, a stream that no fence sees may use the array.
    graphs: set[int] = field(default_factory=set)  # the keys of their captures

    def hold_for(self, capture: captures.Capture) -> None:
        if capture.key not in self.graphs:
            self.graphs.add(capture.key)
            capture.on_gone.append(functools.partial(self.graphs.discard, capture.key))

    @property
    def is_in_a_graph(self) -> bool:
        return any(not each.gone for each in filter(None, map(captures.known, self.graphs.copy())))


_dropped: SimpleQueue[_Use] = SimpleQueue()
_live: weakref.WeakValueDictionary[int, "ImportedMemory"] = weakref.WeakValueDictionary()
# Streams from before switches were reported. Any of them may be current on some thread unseen.
_older_streams: list[weakref.ref[Any]] = []


class OwnMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc, name-defined]
    """The memory of a handle that is opened in its owner's process. The pool manages the block."""

    def __init__(self, export: Export) -> None:
        memory = export.memory
        super().__init__(memory.ptr, memory.size, export, memory.device_id)
        self._export, self._record_use = memory._export, memory._record_use


class ImportedMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc, name-defined]
    def __init__(self, claim: Claim, mapping: Import, size: int) -> None:
        self._use = _Use(claim.copy(), mapping, _core.tick())
        super().__init__(mapping.address, size, None, mapping.device)
        _live[id(self)] = self
        for capture in captures.open_now():  # Any that are open now are on other threads.
            self._use.hold_for(capture)

    def _export(self, *_: Any) -> None:
        self._use.is_exported = True

    _record_use = _export

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or is_dormant():
            return
        for reference in _older_streams:
            if (stream := reference()) and _core.is_tracked(key := vars(stream).get("ptr", 0)):
                _core.name_stream(-1, key)
        _core.name_stream(self._use.mapping.device, 0)  # Any thread may have used it unseen.
        self._use.dropped_at = _core.tick()
        _dropped.put(self._use)


@functools.cache
def follow_streams() -> None:
    """Hear of streams, captures and exports from now on, whether or not a pool is installed."""
    binding.bind()
    with registry.lock:
        is_new = not any(each.old_pools and not each.closed for each in registry.allocators())
        registry.remember(Allocator(None, Options()))
    if is_new:
        streams = instances(cupy.cuda.Stream)
        _older_streams.extend(map(weakref.ref, streams))
    captures.keepers.append(_keep_for_graph)
    threading.Thread(target=_release_for_ever, name="allocator.share", daemon=True).start()


def mark_older_work(index: int) -> None:
    """Fence the device, so that work from before an array is opened cannot delay its release."""
    with (device := get_device(index)).locked():
        device.fence()


def _keep_for_graph(capture: captures.Capture) -> None:
    """Make the graph keep every opened array, since its scan finds only the pools' blocks."""
    for reference in _live.valuerefs():
        if (memory := reference()) is not None:
            memory._use.hold_for(capture)


def _release_for_ever() -> None:
    uses: list[_Use] = []
    pause = _SHORTEST_PAUSE
    while True:
        pause = min(2 * pause, _LONGEST_PAUSE)
        if _collect(uses, pause if uses else None):
            pause = _SHORTEST_PAUSE
        for index in {use.mapping.device for use in uses}:
            with suppress(RuntimeError):  # The program hears of a dead device from its own calls.
                _release_passed(get_device(index), uses)


def _collect(uses: list[_Use], timeout: float | None) -> bool:
    count = len(uses)
    with suppress(Empty):
        uses.append(_dropped.get(timeout=timeout))
        uses += [_dropped.get() for _ in range(_dropped.qsize())]
    return len(uses) > count


def _release_passed(device: Device, uses: list[_Use]) -> None:
    here = [use for use in uses if use.mapping.device == device.index and not use.is_in_a_graph]
    is_synced = any(use.is_exported for use in here) and waiting.synchronize(device)
    with device.locked():
        device.process_events()
        if not here or not device.fence() or device.capture_is_open():
            return
        has_passed = _arena_of_nobody(device.index).has_passed
        for use in here:
            if (is_synced or not use.is_exported) and has_passed(use.opened_at, use.dropped_at):
                uses.remove(use)
                use.mapping.undo.close()
                use.claim.drop()


@functools.cache
def _arena_of_nobody(device: int) -> _core.Arena:
    return _core.Arena(_core.PoolCore(device, 0), _core.ARENA_UNOWNED)
