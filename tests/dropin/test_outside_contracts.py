"""What other code, and the driver, may do that the allocator has to go along with."""

import _thread
import ctypes
import io
import threading

import cupy
import pytest
from cupy.cuda import memory_hooks

import allocator
from tests.dropin.test_cupy_interface import Listener
from tests.internals import libraries
from tests.support import (
    ForeignGraph,
    GiB,
    MiB,
    empty,
    eventually,
    in_thread,
    new_stream,
    run_on_device,
    stamp_of,
    stamped,
    stats,
)


def test_a_block_passes_for_cupys_pooled_memory(pool):
    array = stamped(100, 3)
    assert isinstance(array.data.mem, cupy.cuda.memory.PooledMemory)
    assert stamp_of(array[10:]) == 3


def test_hooks_hear_all_of_a_whole_float_size(pool):
    with Listener() as listener:
        pool.malloc(1024.0)
    assert len({name for name, _ in listener.heard}) == 6
    assert listener.heard[0][1]["size"] == 1024


def test_the_line_profiler_sees_the_same_frames_as_on_cupys_pool(any_pool, cupys_pool):
    reports = []
    for each in any_pool, cupys_pool:
        with memory_hooks.LineProfileHook() as profile:
            each.malloc(32 * MiB)
        profile.print_report(file=(report := io.StringIO()))
        reports.append(report.getvalue())
    assert reports[0] == reports[1]


def test_the_warning_is_true_when_another_library_passes_some_requests_on(pool):
    cupy.cuda.set_allocator(
        lambda size: (pool.malloc if size < MiB else cupy.cuda.memory._malloc)(size)
    )
    with pytest.warns(RuntimeWarning, match="apply only to requests that it passes on"):
        named = allocator.mempool("a")
    with named:
        arrays = [empty(1024), empty(MiB)]
    assert named.used_bytes() == arrays[0].nbytes
    allocator.install()


def test_another_threads_capture_is_asked_about_without_listing_its_nodes(pool, monkeypatch):
    monkeypatch.setattr(libraries.bindings, "cuStreamGetCaptureInfo", None)
    with new_stream() as stream, ForeignGraph(stream) as graph:
        empty(100)
        in_thread(allocator.empty_cache)
    graph.close()
    assert stats().skipped_empty_cache == 1


def on_a_bare_thread(function):
    done = threading.Event()
    _thread.start_new_thread(lambda: (function(), done.set()), ())
    done.wait()


def on_a_native_thread(function):
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: function())
    libc.pthread_create(ctypes.byref(thread), None, start, None)
    libc.pthread_join(thread, None)


@pytest.mark.parametrize("run", [in_thread, on_a_bare_thread, on_a_native_thread])
def test_what_a_thread_that_only_frees_leaves_over_max_cache_goes_back(expandable, run):
    allocator.install(max_cache=0, expandable=expandable)
    run([empty(GiB)].clear)
    assert eventually(lambda: stats().reserved_bytes == 0)


def test_running_out_of_addresses_is_running_out_of_memory(sim):
    allocator.install(expandable=True)
    with sim.fail("cuMemAddressReserve", times=1000), pytest.raises(allocator.OutOfMemoryError):
        empty(MiB)
    assert stamp_of(stamped(MiB, 1)) == 1


def test_the_null_stream_names_the_cache_that_it_filled_when_it_is_per_thread():
    code = """
        pool = allocator.install()
        with cupy.cuda.Stream.null:
            cupy.empty(1 << 25, "uint8")
            pool.free_all_blocks(cupy.cuda.Stream.null)
        print(pool.total_bytes())
    """
    assert run_on_device(code, env={"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}) == "0"


def test_a_segment_and_the_events_that_mapped_it_name_one_stream():
    allocator.install(expandable=True)
    allocator.record_history()
    with new_stream():
        arrays = [empty(32 * MiB)]
    arrays.append(empty(32 * MiB))
    snapshot = allocator.memory_snapshot()
    maps = [entry for entry in snapshot["device_traces"][0] if entry["action"] == "segment_map"]
    assert sum(entry["size"] for entry in maps) == sum(array.nbytes for array in arrays)
    assert len({record["stream"] for record in maps + snapshot["segments"]}) == 1
