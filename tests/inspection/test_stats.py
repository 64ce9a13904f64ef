import dataclasses
import pickle

import cupy
import pytest

import allocator
from tests.support import (
    GiB,
    MiB,
    empty,
    in_thread,
    needs_two_devices,
    new_stream,
    run_on_device,
    stalled,
    stats,
)


def test_the_figures_of_a_short_program(pool):
    kept = [empty(1000), empty(30 * MiB)]
    empty(40 * MiB), empty(100)
    assert stats() == allocator.MemoryStats(
        reserved_bytes=72 * MiB,
        allocated_bytes=30 * MiB + 1024,
        cached_bytes=42 * MiB - 1024,
        requested_bytes=sum(array.nbytes for array in kept),
        fragmented_bytes=2 * MiB - 1024,
        largest_free_bytes=40 * MiB,
        peak_allocated_bytes=70 * MiB + 1536,
        peak_reserved_bytes=72 * MiB,
        allocations=2,
        segments=3,
        hits=1,
        misses=3,
        device_allocs=3,
    )
    assert allocator.MemoryStats(**stats().as_dict()) == pickle.loads(pickle.dumps(stats()))
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats().hits = 0


@pytest.mark.parametrize("device", [0, pytest.param(1, marks=needs_two_devices)])
@pytest.mark.parametrize("name", ["default", "a"])
def test_a_peak_can_be_read_and_reset(pool, device, name):
    with cupy.cuda.Device(device), allocator.mempool(name):
        empty(GiB)
        allocator.reset_peak_memory_stats()
        arrays = [empty(256 * MiB), empty(256 * MiB)]
        arrays.pop()
    for figures in stats(device=device), stats(name, cupy.cuda.Device(device)):
        assert (figures.allocated_bytes, figures.peak_allocated_bytes) == (256 * MiB, 512 * MiB)


def test_the_peak_across_pools_is_simultaneous_not_a_sum(pool):
    for name in "ab":
        with allocator.mempool(name) as named:
            empty(64 * MiB)
            named.trim()
    assert stats().peak_allocated_bytes == stats().peak_reserved_bytes == 64 * MiB
    allocator.reset_peak_memory_stats("a")
    assert [stats(name).peak_allocated_bytes for name in ("a", "b", None)] == [
        0,
        64 * MiB,
        64 * MiB,
    ]


def test_track_nests_counts_all_threads_and_survives_a_reset(pool):
    arrays = [empty(8 * MiB)]
    empty(GiB)
    with allocator.track() as outer:
        empty(64 * MiB)
        with allocator.track() as inner:
            arrays.append(in_thread(empty, 16 * MiB))
            empty(4 * MiB)
            allocator.reset_peak_memory_stats()
            assert inner.peak_bytes == 20 * MiB
            del arrays[0]
    empty(GiB)
    assert (inner.peak_bytes, inner.net_bytes, inner.allocations) == (20 * MiB, 8 * MiB, 2)
    assert (outer.peak_bytes, outer.net_bytes, outer.allocations) == (64 * MiB, 8 * MiB, 3)


def test_bad_arguments_are_named(pool):
    empty(1)
    with pytest.raises(ValueError, match="there is no pool 'x'; the pools are 'default'"):
        stats("x")
    with pytest.raises(ValueError, match="there is no device 99"):
        stats(device=99)
    with pytest.raises(TypeError, match="device must be"):
        stats(device="cuda:0")
    allocator.uninstall()
    with pytest.raises(RuntimeError, match="not installed"):
        stats()


def read_everything():
    with allocator.track():
        allocator.reset_peak_memory_stats()
    return stats(), allocator.memory_summary(), allocator.layout_key(), allocator.memory_snapshot()


@pytest.mark.sim
def test_reading_neither_waits_nor_disturbs_a_capture(pool, sim):
    stream = new_stream()
    with stalled(stream):
        allocator.record_stream(empty(MiB), stream)
        with allocator.capture(mode="global"):
            before = sim.calls.copy()
            assert read_everything()[0].pending_bytes == MiB
            assert set(sim.calls - before) <= {"cuCtxGetDevice", "cuDeviceGetCount"}


def test_reading_does_not_start_cuda():
    result = run_on_device("""
        from tests.internals import driver
        pool = allocator.install(limit="50%", max_cache=0.1)
        with allocator.mempool("a", limit="10%") as named, allocator.track():
            allocator.memory_summary(), allocator.layout_key(), allocator.memory_snapshot()
        allocator.empty_cache(), allocator.reset_peak_memory_stats(), pool.free_all_blocks()
        print(named.stats() == allocator.memory_stats(), pool.used_bytes(), driver.device_count())
    """)
    assert result == "True 0 0"


def test_the_summary_is_a_table_in_a_terminal_and_in_a_notebook(pool):
    with allocator.mempool("<b>\x1b[2J"):
        kept = empty(30 * MiB)
    empty(GiB)
    summary = allocator.memory_summary()
    assert repr(summary) == summary
    rows = {line.split("  ")[0]: line.split() for line in summary.splitlines()}
    assert rows["pool"][:3] == ["pool", "allocated", "peak"]
    assert rows["default"][1:5] == ["0", "B", "1.00", "GiB"]
    assert rows["all pools"][2:4] == [f"{kept.nbytes / MiB:.2f}", "MiB"]
    assert "\x1b" not in summary
    assert "<td>&lt;b&gt;" in summary._repr_html_()


LAYOUT = """
    import os
    from tests.support import *
    held = [cupy.cuda.Memory(MiB) for _ in range(int(os.environ["SHIFT"]))], new_stream()
    allocator.install(expandable=os.environ["EXPANDABLE"])
    pools = {name: allocator.mempool(name) for name in os.environ["ORDER"]}
    arrays, streams = [], [new_stream(), new_stream()]
    for name in os.environ["ORDER"]:
        for index, size in enumerate([1000, 3 * MiB, 40 * MiB, 5000, 50 * MiB, ord(name) * KiB]):
            with pools[name], streams[index % 2]:
                arrays.append(empty(size))
            if index % 3 == 1:
                del arrays[-2]
    print(allocator.layout_key())
"""


@pytest.mark.slow
def test_the_layout_key_is_the_same_in_every_process(expandable):
    runs = [("0", "0", "ab"), ("1", "5", "ba"), ("2", "0", "ac")]
    variables = "PYTHONHASHSEED", "SHIFT", "ORDER"
    keys = [
        run_on_device(LAYOUT, dict(zip(variables, run, strict=True), EXPANDABLE=str(expandable)))
        for run in runs
    ]
    assert keys[0] == keys[1] != keys[2]


def test_a_different_placement_gives_a_different_key(any_pool):
    keys = [allocator.layout_key()]
    arrays = [empty(1024), empty(2048)]
    keys.append(allocator.layout_key())
    arrays.clear()
    keys.append(allocator.layout_key())
    arrays += [empty(2048), empty(1024)]
    keys.append(allocator.layout_key())
    assert len(set(keys)) == 4
    arrays.clear()
    assert allocator.layout_key() == keys[2]


def test_with_expandable_memory_only_partly_used_pages_are_fragmented():
    allocator.install(expandable=True)
    arrays = [empty(32 * MiB) for _ in range(8)]
    del arrays[::2]
    assert (stats().cached_bytes, stats().fragmented_bytes) == (128 * MiB, 0)
    reserved = stats().reserved_bytes
    arrays.append(empty(128 * MiB - 3 * MiB))  # It is made of the free pages.
    assert (stats().reserved_bytes, stats().fragmented_bytes) == (reserved, 3 * MiB)
