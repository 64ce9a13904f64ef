"""CuPy's pools that an allocator replaced. Their arrays are still freed into their own caches."""

import gc
from contextlib import suppress

from .._backing import driver
from .._backing.libraries import cupy
from . import captures
from .device import Device
from .pool import Allocator


def cached_bytes(allocator: Allocator, device: Device) -> int:
    """What they could give back. The device must be current.

    They know nothing of graphs, so while one lives their cache may be in use.
    """
    cached = 0
    for pool in allocator.predecessors:
        with suppress(ValueError):  # CuPy cannot read CUPY_GPU_MEMORY_LIMIT, so it has no memory
            cached += pool.free_bytes()
    # What stayed last time is in partly used blocks, and is not worth another fence.
    stuck = allocator.ledger(device.index).stuck_in_predecessors
    return 0 if cached == stuck or captures.any_graph_lives() else cached


def empty(allocator: Allocator, device: Device) -> None:
    """Needs the gate, no open capture, and a fence just passed."""
    if cached_bytes(allocator, device):
        for pool in allocator.predecessors:
            pool.free_all_blocks()
        stuck = sum(pool.free_bytes() for pool in allocator.predecessors)
        allocator.ledger(device.index).stuck_in_predecessors = stuck


def empty_unasked(allocator: Allocator, device: Device) -> None:
    """It does not wait long. What it misses goes when the allocator next grows."""
    with device.gate, driver.On(device.index):
        if not cached_bytes(allocator, device):
            return
    if allocator.has_older_graphs is None:
        allocator.has_older_graphs = cupy.cuda.Graph in map(type, gc.get_objects())
    if not allocator.has_older_graphs and device.is_idle_now():
        device.begin(lambda: empty(allocator, device))
