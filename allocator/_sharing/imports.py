"""Mapping another process's memory. A mapping never outlasts the claim on its array, so it never
shows a segment or a page that the owner has released or moved."""

from contextlib import ExitStack
from typing import NamedTuple

from .._cuda import access, driver, virtual
from .._cuda.cupy import runtime
from .._cuda.libraries import bindings
from .._cuda.streams import Place, handle_of
from . import messages
from .claims import Claim
from .exports import uuid_of


class Import(NamedTuple):
    device: int
    address: int  # of the block
    # Closing this unmaps the block, and needs the device to be current with no capture open.
    undo: ExitStack


def map_block(claim: Claim, place: Place) -> Import:
    """Map the claimed block, and make the place's stream wait for the owner's work."""
    (uuid, event, offset, segment, sizes), _ = claim.ask("describe")
    device = next((i for i in range(driver.device_count()) if uuid_of(i) == uuid), None)
    if device is None:
        raise RuntimeError("the shared array is on a device that this process cannot see")
    with driver.relaxed(device), ExitStack() as undo:
        try:
            if sizes:
                start = _map_pages(claim, device, sizes, undo)
            else:
                start = int(runtime.ipcOpenMemHandle(segment))
                undo.callback(runtime.ipcCloseMemHandle, start)
            if event:
                _wait_for(event, place)
        finally:
            # If the owner has died meanwhile, that is the cause of any error, and its work is lost.
            claim.ask("ping")
        return Import(device, start + offset, undo.pop_all())


def _map_pages(claim: Claim, device: int, sizes: list[int], undo: ExitStack) -> int:
    at = start = virtual.reserve_addresses(sum(sizes), virtual.granularity(device))
    undo.callback(virtual.free_addresses, start, sum(sizes))
    for first in range(0, len(sizes), messages.MAX_FILES):
        batch = sizes[first : first + messages.MAX_FILES]
        _, files = claim.ask("files", first)
        try:
            if len(files) < len(batch):
                raise RuntimeError("this process has too many open files to receive the array")
            for file, size in zip(files, batch, strict=True):
                virtual.import_page(file, at, size)
                undo.callback(driver.call, bindings.cuMemUnmap, at, size)
                at += size
        finally:
            messages.close_all(files)
    access.grant(device, start, sum(sizes))
    return start


def _wait_for(handle: bytes, place: Place) -> None:
    event = int(runtime.ipcOpenEventHandle(handle))
    try:
        with driver.relaxed(place.device):
            driver.call(bindings.cuStreamWaitEvent, handle_of(place.stream), event, 0)
    finally:
        driver.call(bindings.cuEventDestroy, event)
