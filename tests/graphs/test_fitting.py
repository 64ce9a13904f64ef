"""A graph holds nothing that it cannot use, and a capture is in no other thread's way.

Some of these free memory during a capture, as CuPy's pool does. An H200 allows that and the strict
device does not, so they run in processes of their own.
"""

import textwrap

import cupy
import pytest

import allocator
import allocator.sim
from tests.support import (
    FREE_THREADED,
    GiB,
    KiB,
    MiB,
    copy,
    empty,
    new_stream,
    run_on_device,
    run_python,
    stalled,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

needs_the_gil = pytest.mark.skipif(
    FREE_THREADED, reason="only the GIL lets a thread read another's capture"
)


def on_a_gibibyte(code, expandable):
    """Returns what the code prints. It calls `install()` itself."""
    simulate = "sim = allocator.sim.install('1GiB')" if allocator.sim.current() else "sim = None"
    prelude = f"""
        import functools, allocator, allocator.sim
        {simulate}
        from tests.support import *
        install = functools.partial(allocator.install, expandable={expandable}, limit=GiB)
    """
    parts = prelude, code, "assert not (sim and sim.violations)"
    result = run_python("\n".join(map(textwrap.dedent, parts)))
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("on", ["its own stream", "the current stream"])
def test_a_capture_takes_a_warm_up_that_is_still_running(install_on, expandable, on):
    def step():
        return [stamped(200 * MiB, value) for value in range(3)]

    install_on(GiB, expandable=expandable)
    stream, other = new_stream(), new_stream()
    with stream, stalled(stream):
        step()
        before = stats()
        with allocator.capture(stream if on == "its own stream" else None) as graph:
            results = step()[::-1]
            copy(results[0], results[2])
        graph.launch(other)
        assert not other.done
    after = stats()
    assert (after.device_allocs, after.device_frees, after.waits) == (before.device_allocs, 0, 0)
    synchronize()
    assert list(map(stamp_of, results)) == [2, 1, 2]


def test_the_work_area_of_an_unrelated_plan_is_not_held(install_on, expandable):
    install_on(GiB, expandable=expandable)
    flag = empty(4 * KiB)
    cupy.fft.fft(cupy.empty(32 * MiB, "complex64"))
    with allocator.capture() as _graph:
        flag.data.memset_async(1, 4 * KiB)
    cupy.fft.config.get_plan_cache().clear()
    assert stamp_of(stamped(850 * MiB, 2)) == 2


def test_neighbours_of_bare_pointers_give_way_to_a_request(install_on, expandable):
    install_on(64 * MiB, expandable=expandable)
    kernel = cupy.RawKernel('extern "C" __global__ void touch(char *p) {}', "touch")
    arrays = sorted((stamped(512 * KiB, 1) for _ in range(100)), key=lambda x: x.data.ptr)
    used = arrays[1::2]
    kernel((1,), (1,), (used[0].data,))
    with allocator.capture() as _graph:
        for each in used:
            kernel((1,), (1,), (each.data,))
    del arrays
    later = [stamped(512 * KiB, 2) for _ in range(50)]
    assert ({*map(stamp_of, used)}, {*map(stamp_of, later)}) == ({1}, {2})


@pytest.mark.parametrize(("dropped", "expected"), [("unrelated", "600 1"), ("source", "0 1")])
def test_cupys_old_pool_is_kept_only_for_a_graph_that_uses_its_cache(dropped, expected):
    code = f"""
        source, unrelated = stamped(4 * MiB, 1), empty(600 * MiB)
        old = cupy.get_default_memory_pool()
        install()
        with allocator.capture() as graph:
            result = copy(source, empty(4 * MiB))
        before = old.total_bytes()
        del {dropped}
        allocator.empty_cache()
        graph.launch()
        print((before - old.total_bytes()) // MiB, stamp_of(result))
    """
    assert on_a_gibibyte(code, False) == expected


@pytest.mark.parametrize("made", [pytest.param("before", marks=needs_the_gil), "meanwhile"])
def test_another_thread_gets_the_memory_that_it_has_dropped(expandable, made):
    code = f"""
        from tests.internals import waiting
        waiting.DURING_CAPTURE = 0.05
        install()
        first, second, source = new_stream(), new_stream(), [stamped(4 * MiB, 1)]

        def make():
            with first:
                arrays.extend(stamped(250 * MiB, 2) for _ in range(3))

        def work():
            if not arrays:
                make()
            arrays.clear(), source.clear()
            with second:
                return stamped(700 * MiB, 3)

        arrays = []
        if {made == "before"}:
            make()
        synchronize()
        with allocator.capture(mode="global") as graph:
            result = copy(source[0], empty(4 * MiB))
            served = in_thread(work)
        graph.launch()
        print(stamp_of(served, second), stamp_of(result))
    """
    assert on_a_gibibyte(code, expandable) == "3 1"


@pytest.mark.skipif(not FREE_THREADED, reason="needs free-threaded Python")
def test_without_the_gil_an_older_array_comes_back_when_the_capture_ends(expandable):
    code = """
        from tests.internals import waiting
        waiting.DURING_CAPTURE = 0.05
        install()
        stream, arrays = new_stream(), [stamped(4 * MiB, 1), empty(750 * MiB)]

        def work():
            arrays.clear()
            with stream:
                return stamped(700 * MiB, 3)

        synchronize()
        with allocator.capture(mode="global") as graph:
            result = copy(arrays[0], empty(4 * MiB))
            with pytest.raises(allocator.OutOfMemoryError, match="capture"):
                in_thread(work)
        served = in_thread(work)
        graph.launch()
        print(stamp_of(served, stream), stamp_of(result))
    """
    assert on_a_gibibyte(code, expandable) == "3 1"


@needs_the_gil
def test_another_threads_callbacks_run_beside_a_capture(expandable):
    code = """
        from tests.internals import waiting
        waiting.DURING_CAPTURE = 0.05
        install()
        stream = new_stream()
        with stream:
            chunks = [empty(300 * MiB) for _ in range(3)]
        allocator.on_oom(chunks.pop)
        with allocator.capture() as graph:
            result = stamped(MiB, 1)
            served = in_thread(lambda: stream.use() and stamp_of(stamped(400 * MiB, 2)))
        graph.launch()
        print(served, len(chunks), stamp_of(result))
    """
    assert on_a_gibibyte(code, expandable) == "2 2 1"


def test_a_capture_releases_cache_that_does_not_suit_it(expandable):
    code = """
        install()
        [empty(200 * MiB) for _ in range(3)]
        with allocator.capture(mode="global") as graph:
            result = stamped(700 * MiB, 1)
        graph.launch()
        print(stamp_of(result))
    """
    assert on_a_gibibyte(code, expandable) == "1"


@pytest.mark.parametrize(
    "call",
    ["allocator.empty_cache()", "pool.free_all_blocks()", "empty(1000 * MiB)", "model.pause()"],
)
@pytest.mark.parametrize("by", ["(lambda call: call())", "in_thread"])
@pytest.mark.slow
def test_a_capture_that_was_never_met_is_left_intact(expandable, call, by):
    code = f"""
        pool, flag = install(), stamped(4 * KiB, 0)
        with allocator.mempool("model", expandable=True) as model:
            weights = stamped(MiB, 1)
        with external_stream() as stream:
            with stream:
                result = stamped(64 * MiB, 1)
            del result
            synchronize()
            handle = vars(stream)["ptr"]
            runtime.streamBeginCapture(handle, runtime.streamCaptureModeGlobal)
            runtime.memsetAsync(flag.data.ptr, 7, 4 * KiB, handle)
            {by}(lambda: {call})
            graph = runtime.graphInstantiate(runtime.streamEndCapture(handle))
        runtime.graphLaunch(graph, 0)
        print(stamp_of(flag))
    """
    assert on_a_gibibyte(code, expandable) == "7"


@pytest.mark.sim
def test_on_an_old_driver_a_dropped_input_is_held_and_a_pause_is_heeded():
    printed = run_on_device("""
        sim.driver_version = 12020
        from tests.support import *

        allocator.install()
        with allocator.mempool("model", expandable=True) as model:
            source = stamped(4 * MiB, 7)
        with allocator.capture() as graph:
            cupy.add(source, 1)
        address = source.data.ptr
        del source
        with model:
            print(stamped(4 * MiB, 9).data.ptr != address)
        model.pause()
        with pytest.raises(RuntimeError, match="could not be read to its end, and may use"):
            graph.launch()
    """)
    assert printed == "True"


@pytest.mark.sim
def test_a_capture_leaves_a_page_where_its_warm_up_still_uses_it(install_on):
    install_on(GiB, expandable=True, max_wait=0)
    stream, seen = new_stream(), empty(512)
    with stream, stalled(stream):
        warm_up = [stamped(MiB, 7) for _ in range(64)]
        copy(warm_up[-1], seen)
        del warm_up
        stream.begin_capture()
        empty(40 * MiB)
        graph = stream.end_capture()
        later = [empty(100 * MiB) for _ in range(2)]
    assert stamp_of(seen, stream) == 7
    del graph, later
