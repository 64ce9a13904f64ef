"""`pause()` and `resume()`: the memory goes, and the bytes come back at the same addresses."""

import gc
import mmap
import threading
import weakref

import cupy
import numpy
import pytest

import allocator
from tests.internals import History, device_pools, has_moved_pages
from tests.support import (
    KiB,
    MiB,
    copy,
    empty,
    in_thread,
    in_threads,
    needs_two_devices,
    new_stream,
    run_on_device,
    stalled,
    stalled_for,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)


@pytest.fixture
def model(pool):
    return allocator.mempool("model", expandable=True)


@pytest.fixture
def host_copies(monkeypatch):
    """The host memory that pauses have taken, and not yet given back."""
    taken = weakref.WeakSet()

    class Watched(mmap.mmap):
        def __init__(self, *_):
            taken.add(self)

    monkeypatch.setattr(mmap, "mmap", Watched)
    return lambda: sum(map(len, taken))


def test_every_byte_comes_back_however_often_it_is_paused(sim, model):
    rng, used = numpy.random.default_rng(0), sim.used_bytes
    sizes = [1, 700, MiB, 8 * MiB - 512, 3 * KiB, 35 * MiB + 1, 2 * MiB, 5, 9 * MiB]
    expected = [numpy.frombuffer(rng.bytes(size), "uint8") for size in sizes]
    with model:
        arrays = list(map(cupy.asarray, expected))
    for dropped in 2, 0:
        del arrays[dropped], expected[dropped]
        model.pause(), model.pause()
        assert (model.is_paused, sim.used_bytes) == (True, used)
        model.resume(), model.resume()
        assert not model.is_paused
        assert all(map(numpy.array_equal, map(cupy.asnumpy, arrays), expected))
    with model:
        assert stamp_of(stamped(4 * MiB, 1)) == 1


def test_only_live_blocks_are_copied_and_the_host_memory_goes_back(sim, model, host_copies):
    with model:
        arrays = [stamped(size, 1) for size in [KiB, 3 * MiB] * 4]
    del arrays[2:6]
    model.pause()
    assert host_copies() == 2 * (KiB + 3 * MiB)
    model.resume()
    assert host_copies() == 0
    pinned = sim.calls["cuMemHostAlloc"]
    model.pause(), model.resume()
    assert sim.calls["cuMemHostAlloc"] == pinned
    assert list(map(stamp_of, arrays)) == [1] * 4


def test_without_keep_nothing_is_copied_and_the_arrays_can_be_filled_again(sim, model, host_copies):
    with model:
        array = stamped(4 * MiB, 1)
    model.pause(keep=False)
    assert (host_copies(), stats().paused_bytes) == (0, 4 * MiB)
    model.resume()
    assert stamp_of(array) != 1
    assert stamp_of(stamp(array, 2)) == 2


def test_it_waits_for_work_on_any_stream(model):
    stream, source = new_stream(), stamped(KiB, 7)
    with model:
        array = stamped(4 * MiB, 1)
    synchronize()
    with stalled_for(stream, 0.05):
        copy(source, array, stream)
        model.pause()
    model.resume()
    assert stamp_of(array) == 7


def test_pages_that_have_two_addresses(sim, model):
    used = sim.used_bytes
    with model, new_stream() as stream:
        arrays = [stamped(16 * MiB, value) for value in range(4)]
        with stalled(stream):
            del arrays[::2]
            arrays.append(stamped(32 * MiB, 9))
    assert any(has_moved_pages(pool) for pool in device_pools())
    model.pause()
    assert (sim.used_bytes, stats().paused_bytes) == (used, 64 * MiB)
    model.resume()
    assert list(map(stamp_of, arrays)) == [1, 3, 9]


def test_graphs_give_their_memory_back_and_work_as_before(sim, model):
    empty(8 * MiB), empty(KiB), synchronize()  # idle segments, which the capture could adopt
    used = sim.used_bytes
    with model:
        dropped_input = stamped(4 * MiB, 5)
        with allocator.capture() as graph:
            output = copy(copy(dropped_input, empty(8 * MiB)), empty(KiB))
    del dropped_input
    model.pause()
    assert (sim.used_bytes, stats().graph_bytes) == (used, 0)
    with pytest.raises(RuntimeError, match="uses the pool 'model', which is paused"):
        graph.launch()
    bystander = stamped(16 * MiB, 7)
    model.resume()
    graph.launch()
    assert (stamp_of(output), stamp_of(bystander)) == (5, 7)


@pytest.mark.sim
def test_on_an_old_driver_what_a_graph_may_read_is_kept_too():
    code = """
        sim.driver_version = 12020
        from tests.support import *

        allocator.install()
        with allocator.mempool("model", expandable=True) as model:
            unseen = stamped(4 * MiB, 5)
            with allocator.capture() as graph:
                cupy.add(unseen, 1)
        view = cupy.cuda.UnownedMemory(unseen.data.ptr, 4 * MiB, None)
        del unseen
        model.pause(), model.resume()
        print(stamp_of(cupy.ndarray(4 * MiB, "uint8", cupy.cuda.MemoryPointer(view, 0))))
    """
    assert run_on_device(code) == "5"


def test_only_a_graph_that_uses_the_pool_is_refused(model):
    with model:
        weights = stamped(KiB, 1)
    other, output = stamped(KiB, 2), empty(KiB)
    with allocator.capture() as reader:
        copy(weights, output)
    with allocator.capture() as unrelated:
        copy(other, output)
    model.pause()
    with pytest.raises(RuntimeError, match="paused"):
        reader.launch()
    unrelated.launch()
    assert stamp_of(output) == 2
    reader.close()


def test_meanwhile_its_memory_counts_only_as_paused(model):
    allocator.record_history()
    with model:
        array, _ = stamped(8 * MiB, 1), empty(16 * MiB)
    del _
    model.pause()
    for figures in model.stats(), stats():
        held = {name for name, value in figures.as_dict().items() if value and "bytes" in name}
        assert held == {"paused_bytes", "peak_allocated_bytes", "peak_reserved_bytes"}
        assert (figures.paused_bytes, figures.allocations, figures.segments) == (8 * MiB, 0, 0)
    assert (model.total_bytes(), model.used_bytes(), list(allocator.holders())) == (0, 0, [])
    assert "model (8.00 MiB paused)" in allocator.memory_summary()
    snapshot = allocator.memory_snapshot()
    assert (snapshot["segments"], snapshot["pools"][1]["paused_bytes"][0]) == ([], 8 * MiB)
    empty(32 * MiB), allocator.empty_cache()
    model.resume()
    assert (stats().paused_bytes, stats().allocated_bytes) == (0, array.nbytes)
    snapshot = allocator.memory_snapshot()
    curves = History(snapshot["segments"], snapshot["device_traces"][0]).total
    assert (max(curves.allocated), curves.allocated[-1]) == (32 * MiB, 8 * MiB)
    assert (max(curves.reserved), curves.reserved[0]) == (stats().peak_reserved_bytes, 0)


def test_arrays_that_are_freed_meanwhile_do_not_come_back(model, host_copies):
    with model:
        arrays = [stamped(8 * MiB, value) for value in range(4)]
    allocator.record_stream(arrays[0], new_stream())
    model.pause()
    del arrays[::2]
    allocator.empty_cache()
    model.resume()
    assert (stats().reserved_bytes, host_copies()) == (16 * MiB, 0)
    assert list(map(stamp_of, arrays)) == [1, 3]


def test_resuming_recovers_as_an_allocation_would(install_on):
    install_on(128 * MiB)
    first, second = (allocator.mempool(name, expandable=True) for name in "ab")
    with first:
        ours = stamped(80 * MiB, 1)
    first.pause()
    with second:
        theirs = stamped(80 * MiB, 2)
    with pytest.raises(allocator.OutOfMemoryError, match="stays paused"):
        first.resume()
    assert (first.is_paused, stats().reserved_bytes) == (True, 80 * MiB)

    for pool in first, second:
        allocator.on_oom(pool.pause, pool=pool)
    empty(40 * MiB)
    first.resume()
    assert (stamp_of(ours), second.is_paused) == (1, True)
    second.resume()
    assert (stamp_of(theirs), first.is_paused) == (2, True)


def test_a_reserve_goes_too_and_comes_back(sim, pool, host_copies):
    used, model = sim.used_bytes, allocator.mempool("a", expandable=True, reserve=64 * MiB)
    with model:
        array = stamped(KiB, 1)
    model.pause()
    allocator.empty_cache()
    assert (sim.used_bytes, stats().paused_bytes, host_copies()) == (used, 64 * MiB, KiB)
    model.resume()
    model.trim()
    with model:
        assert (stamp_of(array), stamp_of(stamped(60 * MiB, 2))) == (1, 2)
    assert (stats().reserved_bytes, stats().misses) == (64 * MiB, 0)


@needs_two_devices
def test_it_covers_every_device_or_none(model):
    arrays = []
    for index in 0, 1:
        with cupy.cuda.Device(index), model:
            arrays.append(stamped(32 * MiB, index))
    model.pause()
    with cupy.cuda.Device(1):
        cupy.get_default_memory_pool().set_limit(16 * MiB)
        with pytest.raises(allocator.OutOfMemoryError):
            model.resume()
        assert [stats(device=index).reserved_bytes for index in (0, 1)] == [0, 0]
        cupy.get_default_memory_pool().set_limit(0)
    model.resume()
    for index, array in enumerate(arrays):
        with cupy.cuda.Device(index):
            assert stamp_of(array) == index


def test_what_a_hook_allocated_in_the_middle_of_a_miss_is_paused_too(sim, model):
    used, once, made = sim.used_bytes, [3 * MiB], []

    class Hook(cupy.cuda.MemoryHook):
        def alloc_preprocess(self, **_):
            if once:
                made.append(stamped(once.pop(), 1))
                with pytest.raises(RuntimeError, match="by a hook or a finalizer"):
                    model.pause()

    with model, Hook():
        made.append(stamped(4 * MiB, 2))
    assert {each["is_expandable"] for each in allocator.memory_snapshot()["segments"]} == {0, 1}
    model.pause()
    assert sim.used_bytes == used
    model.resume()
    assert list(map(stamp_of, made)) == [1, 2]
    made.clear()


def test_a_segment_that_a_capture_took_as_a_last_resort_is_named(install_on):
    install_on(128 * MiB, release_before_grow=False)
    model = allocator.mempool("model", expandable=True)
    empty(100 * MiB), synchronize()
    with allocator.capture(pool=model) as graph:
        output = stamped(100 * MiB, 1)
    with pytest.raises(RuntimeError, match="from a pool that is not expandable"):
        model.pause()
    graph.launch()
    assert (model.is_paused, stamp_of(output)) == (False, 1)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("ending", ["close", "uninstall"])
def test_closing_it_meanwhile_loses_nothing_and_leaks_nothing(model, host_copies, ending, resumed):
    with model:
        array = stamped(4 * MiB, 1)
    model.pause()
    model.close() if ending == "close" else allocator.uninstall()
    if resumed:
        model.resume()
        assert stamp_of(array) == 1
    del array
    gc.collect(), allocator.empty_cache()
    assert (device_pools(), host_copies()) == ([], 0)


def test_misuse_gets_a_clear_error(model):
    with pytest.raises(RuntimeError, match="without expandable=True"):
        allocator.mempool("plain").pause()
    with pytest.raises(TypeError, match="keep must be"):
        model.pause("no")
    with model:
        array = stamped(KiB, 1)
    with allocator.capture() as graph:
        for call in model.pause, lambda: in_thread(model.pause):
            with pytest.raises(RuntimeError, match="while a capture is open"):
                call()
        stamp(array, 2)
    graph.launch()
    model.pause()
    for size in KiB, 64 * MiB:  # The first would be a hit.
        with model, pytest.raises(RuntimeError, match="'model' is paused"):
            empty(size)
    model.resume()
    assert stamp_of(array) == 2


def test_a_host_without_room_leaves_it_running(model, monkeypatch):
    def refuse(*_):
        raise OSError(12, "Cannot allocate memory")

    with model:
        array = stamped(KiB, 1)
    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(MemoryError, match="the host has no room"):
        model.pause()
    assert (model.is_paused, stamp_of(array), bool(model.malloc(KiB))) == (False, 1, True)


def test_other_pools_go_on_while_it_copies(model, monkeypatch):
    def meanwhile(*arguments, real=mmap.mmap):
        thread = threading.Thread(target=lambda: served.append(stamp_of(stamped(8 * MiB, 2))))
        thread.start(), thread.join(5)
        return real(*arguments)

    served = []
    with model:
        array = stamped(KiB, 1)
    monkeypatch.setattr(mmap, "mmap", meanwhile)
    model.pause()
    assert served == [2]
    del array


def test_threads_that_pause_resume_allocate_and_free_at_once(model):
    with model:
        array = stamped(3 * MiB, 1)

    def work(index, _):
        step = [model.pause, model.resume, model.trim, lambda: model.malloc(MiB)][index % 4]
        for _ in range(15):
            try:
                step()
            except RuntimeError as error:
                if "is paused" not in str(error):
                    raise

    in_threads(8, work)
    model.resume()
    assert (stamp_of(array), stats().allocated_bytes) == (1, 3 * MiB)


@pytest.mark.gpu
def test_kernels_and_graphs_give_the_same_answers_afterwards(model):
    host = numpy.random.default_rng(0).random(20_000_000, "float32")
    with model:
        x = cupy.asarray(host)
        (2 * x + 1).sum()  # compiles the kernels
        with allocator.capture() as graph:
            y = 2 * x + 1
    free = cupy.cuda.runtime.memGetInfo()[0]
    model.pause()
    assert cupy.cuda.runtime.memGetInfo()[0] - free >= 2 * host.nbytes
    cupy.full(40_000_000, 7, "float32")
    model.resume()
    graph.launch()
    numpy.testing.assert_allclose(y.get(), 2 * host + 1, rtol=1e-6)


def test_arrays_that_the_collector_has_frozen_are_guarded_too():
    allocator.install()
    with allocator.mempool("frozen", expandable=True) as pool:
        array = stamped(4 * MiB, 1)
    gc.freeze()
    pool.pause()
    with pytest.raises(RuntimeError, match="paused"):
        array.get()
    gc.freeze()
    pool.resume()
    assert stamp_of(array) == 1
