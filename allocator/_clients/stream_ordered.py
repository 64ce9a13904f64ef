"""Allocating and freeing by address, for libraries that name a stream for each."""

import sys
from contextlib import suppress
from typing import Any

from .. import _core
from .._cuda import driver
from .._cuda.streams import Place, capture_on, key_of
from .._device import captures, deferred
from .._device.device import get_device, is_dormant
from .cupy.error import OutOfMemoryError
from .plain import Source


class StreamOrderedSource(Source):
    def __init__(self, error_type: type[OutOfMemoryError]) -> None:
        super().__init__(error_type)
        # Maps an address to its block and the key of the stream that allocated it.
        self._blocks: dict[int, tuple[_core.Block, int]] = {}

    def allocate_on(self, device: int, size: int, stream: Any) -> int:
        place = _place_of(device, stream)
        with captures.asking_at(place, get_device(device).lock):
            block = self.allocate(size, place)
        if block:
            self._blocks[block.address] = block, place.stream
        return block.address if block else 0

    def free_on(self, device: int, address: int, stream: Any) -> None:
        if not address or is_dormant() or sys.is_finalizing():
            return
        place = _place_of(device, stream)
        if address not in self._blocks:
            raise ValueError(f"{address:#x} is not a live buffer of this memory resource")
        block, own_stream = self._blocks.pop(address)
        with captures.asking_at(place, get_device(device).lock):
            captures.at(place)
            if place.stream != own_stream:
                block.record_use(place)
            _core.free_block(block, place)
            deferred.process_frees()
        if place.stream > 0 and not (place.capture or _core.is_tracked(place.stream)):
            # The library destroys streams unseen, so this may be the last chance to fence one.
            with suppress(RuntimeError), driver.relaxed(device):
                _core.fence(_core.ASK_MARK, place)

    def forget(self, address: int) -> None:
        """Drop a block that never reached the program."""
        self._blocks.pop(address, None)


def _place_of(device: int, stream: Any) -> Place:
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(f"stream must be a Stream or a GraphBuilder, not {stream!r}")
    key = key_of(int(stream.__cuda_stream__()[1]))
    with driver.relaxed(device):
        return Place(device, key, capture_on(key))
