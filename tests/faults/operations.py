"""The operations that faults are injected into.

Each prepares the installed allocator and yields, does the work that is to fail, and then yields
again. What must survive goes into `live`.
"""

from contextlib import suppress
from functools import partial

import cupy
import cupyx

import allocator
import allocator.sim
from tests.support import KiB, MiB, copy, empty, new_stream, stamp, stamped

LIMIT = 64 * MiB
PINNED_LIMIT = 8 * MiB
OPERATIONS = {}


class Live(dict):
    """Stamped arrays by their stamps, and other things that outlive the failure."""

    def __init__(self):
        self.unstamped = []
        self.others = []
        self.afterwards = []  # steps for when the fault is over, even if it ended the operation

    def clear(self):
        super().clear()
        self.unstamped.clear()
        self.others.clear()
        self.afterwards.clear()


def operation(function):
    OPERATIONS[function.__name__] = function
    return function


@operation
def hit_and_split(live):
    empty(12 * MiB), empty(KiB)
    yield
    arrays = [empty(size) for size in (12 * MiB, KiB, 3 * KiB, 0)]
    del arrays
    yield


@operation
def first_miss(live):
    yield
    empty(4 * MiB)
    yield


@operation
def release_before_growing(live):
    first, live[1] = empty(12 * MiB), stamped(12 * MiB, 1)
    del first
    yield
    empty(14 * MiB)
    yield


@operation
def moving_pages(live):
    first, live[1], second, live[2] = (stamped(8 * MiB, value) for value in (9, 1, 9, 2))
    del first, second
    yield
    array = empty(16 * MiB)
    yield
    live[3] = stamp(array, 3)


@operation
def borrowing(live):
    live[1] = stamped(12 * MiB, 1)
    owner, borrower = new_stream(), new_stream()
    with owner:
        stamped(12 * MiB, 9)
    with borrower:
        yield
        array = empty(12 * MiB)
        yield
        live[2] = stamp(array, 2)


@operation
def dropped_stream(live):
    stream = new_stream()
    with stream:
        live[1] = stamped(KiB, 1)
        stamped(12 * MiB, 9)
    yield
    del stream
    empty(12 * MiB)
    yield


@operation
def pool_from_creation_to_close(live):
    yield
    pool = allocator.mempool("short-lived")
    pointer = pool.malloc(KiB)
    pool.close()
    del pointer
    yield


@operation
def reserve(live):
    try:
        yield
        pool = allocator.mempool("reserved", reserve=8 * MiB)
        pool.malloc(KiB), pool.malloc(4 * MiB)
        yield
    finally:
        if "reserved" in allocator.pools():
            allocator.pools()["reserved"].close()


def _pool_to_pause(live):
    """With a graph, and a page at two addresses."""
    with allocator.mempool("pausing", expandable=True) as pool:
        first, live[1], live[2] = stamped(2 * MiB, 9), stamped(2 * MiB, 1), stamped(KiB, 2)
        with allocator.capture() as graph:
            live[3] = stamped(KiB, 3)
        graph.launch()
        live.others.append(graph)
        del first
        live[4] = stamped(3 * MiB, 4)
    live.afterwards.append(partial(_assert_whole_and_resume, pool))
    return pool


def _assert_whole_and_resume(pool):
    sim, stats = allocator.sim.current(), pool.stats()
    assert bool(stats.paused_bytes) == pool.is_paused != bool(stats.reserved_bytes), stats
    uncounted = sim and sim.used_bytes - allocator.memory_stats().reserved_bytes
    pool.resume()
    assert not sim or sim.used_bytes - allocator.memory_stats().reserved_bytes == uncounted
    pool.malloc(KiB)


@operation
def pause(live):
    pool = _pool_to_pause(live)
    yield
    pool.pause()
    yield


@operation
def resume(live):
    pool = _pool_to_pause(live)
    pool.pause()
    allocator.mempool("hoard").malloc(LIMIT - 6 * MiB)  # cache that is in the way
    yield
    pool.resume()
    yield


@operation
def free_on_recorded_stream(live):
    reader = new_stream()
    source, live[1] = stamped(4 * MiB, 1), empty(4 * MiB)
    cupy.cuda.get_current_stream().synchronize()
    copy(source, live[1], reader)
    allocator.record_stream(source, reader)
    yield
    del source
    empty(18 * MiB)
    yield


@operation
def free_over_max_cache(live):
    pool = allocator.mempool("frugal", max_cache=0)
    pointer = pool.malloc(4 * MiB)
    yield
    del pointer
    yield


@operation
def capture(live):
    live[1], dropped, used = stamped(KiB, 1), empty(KiB), empty(KiB)
    empty(4 * MiB).fill(2)  # which compiles the kernel
    stream = new_stream()
    live.others.append(stream)  # Dropping it would end a capture that was left open.
    yield
    with allocator.capture(stream) as graph:
        empty(4 * MiB)
        used.fill(2)
        del dropped
    del used
    graph.close()
    yield


@operation
def capture_through_cupy(live):
    stream = new_stream()
    with stream:
        empty(KiB)
        try:
            yield
            stream.begin_capture()
            empty(KiB)
            stream.end_capture()
            yield
        finally:
            with suppress(RuntimeError):  # if it never began, or has ended
                stream.end_capture()


@operation
def graph_is_dropped(live):
    with allocator.capture(pool="shared") as graph:
        temporary = stamped(KiB, 1)
        live[1] = copy(temporary, empty(KiB))
        del temporary
    graph.launch()
    cupy.cuda.runtime.deviceSynchronize()
    yield
    del graph
    empty(KiB)
    yield


@operation
def empty_cache(live):
    live[1] = stamped(KiB, 1)
    stamped(4 * MiB, 9)
    yield
    allocator.empty_cache()
    yield


@operation
def recovery(live):
    live[1], hoard = stamped(KiB, 1), [allocator.mempool("hoard").malloc(48 * MiB)]
    handle = allocator.on_oom(hoard.clear)
    try:
        yield
        empty(20 * MiB)
        yield
    finally:
        handle.remove()


@operation
def out_of_memory(live):
    live[1] = stamped(48 * MiB, 1)
    yield
    with suppress(cupy.cuda.memory.OutOfMemoryError):
        empty(20 * MiB)
    yield


def _uploaded(size, value):
    host = cupyx.empty_pinned(size, "uint8")
    host[:KiB] = value
    array = empty(KiB)
    array.data.copy_from_host_async(host.ctypes.data, KiB)
    return array, host


@operation
def pinned_memory(live):
    """A free, a miss that has to wait for it and release it, and a small request."""
    live[1], host = _uploaded(5 * MiB, 1)
    malloc = cupy.get_default_pinned_memory_pool().malloc
    yield
    del host
    memory = malloc(6 * MiB)
    malloc(KiB)
    yield
    memoryview(memory).cast("B")[:KiB] = bytes(KiB)


@operation
def emptying_pinned_memory(live):
    live[1] = _uploaded(3 * MiB, 1)[0]
    live[2] = cupy.asarray([2] * KiB, "uint8")
    yield
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    yield


@operation
def history(live):
    live[1] = stamped(KiB, 1)
    try:
        yield
        allocator.record_history(max_entries=3)
        empty(KiB), empty(2 * KiB)
        allocator.memory_snapshot()
        allocator.memory_stats()
        yield
    finally:
        allocator.record_history(False)
