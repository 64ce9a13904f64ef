"""The allocator's promises, each checked on the bytes in device memory."""

from contextlib import suppress

from .._api.graphs import capture
from .._api.inspection import memory_stats
from .._api.memory import empty_cache, on_oom, record_stream
from .._api.named_pools import mempool
from .._cli.devices import stalled
from .._cuda import driver, virtual
from .._cuda.cupy import cupy, runtime
from .._device.waiting import poll
from .._sizes import MiB
from .tools import Skipped, expect, expect_bytes, filled, installed, load_kernel

_SIZE = 16 * MiB


@installed()
def neighbours_keep_their_data() -> None:
    arrays = {value: filled(value * 40_001, value) for value in range(1, 60)}
    for value in range(1, 60, 2):
        arrays[value] = filled(value * 30_001, value)
    for value, array in arrays.items():
        expect_bytes(array, value, "an array")


def _read_while_dropped(recorded: bool) -> None:
    reader, writer = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    source, copy = filled(_SIZE, 1), filled(_SIZE, 0)
    spare = filled(_SIZE, 0)
    runtime.deviceSynchronize()
    with stalled(reader.ptr):
        copy.data.copy_from_device_async(source.data, _SIZE, reader)
        if recorded:
            record_stream(source, reader)
        del source, spare
        with cupy.cuda.Stream.null if recorded else writer as stream:
            later = [filled(_SIZE, 2), filled(_SIZE, 2)]
            stream.synchronize()
    runtime.deviceSynchronize()
    expect_bytes(copy, 1, "what a second stream read")
    expect_bytes(later[0], 2, "a later array")


@installed()
def memory_changes_streams_only_behind_a_fence() -> None:
    _read_while_dropped(recorded=False)


@installed()
def a_recorded_stream_delays_reuse() -> None:
    _read_while_dropped(recorded=True)


@installed(limit=4 * _SIZE)
def a_pool_keeps_its_cache_and_its_limit() -> None:
    with mempool("doctor") as pool:
        filled(2 * _SIZE, 1)
        empty_cache()
        expect(pool.stats().cached_bytes == 2 * _SIZE, "empty_cache() acted inside a pool")
        expect_bytes(filled(3 * _SIZE, 3), 3, "an array that needed the cache released")
    expect(memory_stats().peak_reserved_bytes <= 4 * _SIZE, "the limit was passed")


@installed(limit=4 * _SIZE)
def a_callback_evicts_only_where_that_helps() -> None:
    with mempool("cache"):
        cache = [filled(_SIZE, value) for value in range(3)]
    on_oom(cache.pop, pool="cache")
    with mempool("small", limit=_SIZE), suppress(MemoryError):
        _ = filled(_SIZE, 4), filled(_SIZE, 5)
    expect(len(cache) == 3, "it evicted for a pool that was at its own limit")
    expect_bytes(filled(2 * _SIZE, 6), 6, "an array that needed an eviction")
    expect_bytes(cache[1], 1, "an array that was not evicted")


@installed(limit=6 * _SIZE)
def a_reserve_is_kept_and_serves_every_stream() -> None:
    pool = mempool("doctor", reserve=4 * _SIZE)
    with suppress(MemoryError):
        filled(3 * _SIZE, 1)
    empty_cache()
    expect(pool.stats().reserved_bytes == 4 * _SIZE, "the reserve was given up")
    for value, size in enumerate((100, 3 * _SIZE, 4 * _SIZE)):
        with pool, cupy.cuda.Stream(non_blocking=True):
            expect_bytes(filled(size, value), value, "an array in the reserve")
    expect(not pool.stats().misses, "a request that fits went to the device")


def _replay_a_graph() -> None:
    output = filled(_SIZE, 0)
    with capture(mode="global") as graph:
        temporary = filled(_SIZE, 5)
        output.data.copy_from_device_async(temporary.data, _SIZE)
        del temporary
        empty_cache()
    bystander = filled(_SIZE, 7)
    empty_cache()
    graph.launch()
    expect_bytes(output, 5, "the graph's output")
    expect_bytes(bystander, 7, "an array made after the capture")
    graph.close()
    expect(poll(lambda: not memory_stats().graph_bytes, 5), "the graph's memory never came back")


@installed()
def a_graph_keeps_its_memory() -> None:
    _replay_a_graph()


@installed()
def a_graph_keeps_its_inputs_and_nothing_else() -> None:
    if not driver.tells_kernel_layouts():
        raise Skipped("the driver is older than CUDA 12.4, so keep() each graph's inputs")
    read, copied, unused = filled(_SIZE, 1), filled(_SIZE, 2), filled(_SIZE, 3)
    output = filled(_SIZE, 0)
    kernel = load_kernel()
    runtime.deviceSynchronize()
    with capture(mode="global") as graph:
        kernel(read.data.ptr + 1)
        output.data.copy_from_device_async(copied.data, _SIZE)
        del copied, unused
    del read
    held = memory_stats().graph_bytes
    expect(held == 2 * _SIZE, f"it holds {held:,} bytes for inputs of {2 * _SIZE:,}")
    later = [filled(_SIZE, 7) for _ in range(3)]
    graph.launch()
    expect_bytes(output, 2, "the graph's output")
    expect_bytes(later[0], 7, "an array made after the capture")
    graph.close()
    expect(poll(lambda: not memory_stats().graph_bytes, 5), "the inputs never came back")


@installed(expandable=True)
def expandable_memory_moves_only_idle_pages() -> None:
    if not virtual.is_supported(runtime.getDevice()):
        raise Skipped("the device has no virtual memory management")
    arrays = [filled(_SIZE, value) for value in range(8)]
    del arrays[::2]
    empty_cache()
    expect(memory_stats().reserved_bytes == 4 * _SIZE, "idle pages did not go back")
    expect_bytes(filled(3 * _SIZE, 9), 9, "an array across many pages")
    for index, array in enumerate(arrays):
        expect_bytes(array, 2 * index + 1, "an array beside unmapped pages")
    _replay_a_graph()


@installed(expandable=True, limit=5 * _SIZE)
def pages_move_while_their_stream_is_busy() -> None:
    if not virtual.is_supported(runtime.getDevice()):
        raise Skipped("the device has no virtual memory management")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [filled(_SIZE, value) for value in range(5)]
        with stalled(stream.ptr):
            arrays[0].data.copy_from_device_async(arrays[1].data, _SIZE)
            del arrays[1::2]
            large = filled(2 * _SIZE, 9)
            expect(not memory_stats().waits, "the request waited")
        expect_bytes(arrays[0], 1, "what was read at a page's old address")
        expect_bytes(large, 9, "an array on moved pages")


@installed()
def a_paused_pool_comes_back_with_its_data_and_its_graph() -> None:
    if not virtual.is_supported(runtime.getDevice()):
        raise Skipped("the device has no virtual memory management")
    with mempool("doctor", expandable=True) as pool:
        weights, small = filled(3 * _SIZE, 1), filled(1000, 2)
        with capture(mode="global") as graph:
            output = filled(_SIZE, 0)
            output.data.copy_from_device_async(weights.data, _SIZE)
    pool.pause()
    expect(not memory_stats().reserved_bytes, "the pool still holds memory")
    bystander = filled(4 * _SIZE, 7)
    pool.resume()
    graph.launch()
    for array, value in (weights, 1), (small, 2), (output, 1), (bystander, 7):
        expect_bytes(array, value, "an array after the pause")
    graph.close()


@installed(expandable=True)
def expandable_memory_is_copied_between_devices() -> None:
    devices = range(runtime.getDeviceCount())
    if len(devices) < 2 or not all(map(virtual.is_supported, devices)):
        raise Skipped("it needs two devices with virtual memory management")
    size = 3 * _SIZE  # This spans several pages.
    source = filled(size, 4)
    runtime.deviceSynchronize()
    with cupy.cuda.Device(devices[-1]):  # The last device is the least likely to be a peer.
        expect_bytes(there := source.copy(), 4, "the other device's copy")
        there.data.memset_async(5, size)
        runtime.deviceSynchronize()
    source.data.copy_from_device(there.data, size)
    expect_bytes(source, 5, "what was copied back")


CHECKS = [
    neighbours_keep_their_data,
    memory_changes_streams_only_behind_a_fence,
    a_recorded_stream_delays_reuse,
    a_pool_keeps_its_cache_and_its_limit,
    a_callback_evicts_only_where_that_helps,
    a_reserve_is_kept_and_serves_every_stream,
    a_graph_keeps_its_memory,
    a_graph_keeps_its_inputs_and_nothing_else,
    expandable_memory_moves_only_idle_pages,
    pages_move_while_their_stream_is_busy,
    a_paused_pool_comes_back_with_its_data_and_its_graph,
    expandable_memory_is_copied_between_devices,
]
