"""Captures that begin and end unseen."""

import threading

import cupy
import pytest

import allocator
from tests.support import (
    ForeignGraph,
    MiB,
    copy,
    empty,
    eventually,
    external_stream,
    in_thread,
    new_stream,
    run_on_device,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

SIZE = 32 * MiB
RELAXED = cupy.cuda.runtime.streamCaptureModeRelaxed


def only_reads(stream, arrays):
    with stream:
        copy(*arrays)


def reads_and_comes_back(stream, arrays):
    with stream:
        copy(*arrays)
    del arrays[0]
    with stream:
        empty(100)


def has_another_thread_drop_it(stream, arrays):
    with stream:
        copy(*arrays)
        in_thread(arrays.__delitem__, 0)


@pytest.mark.parametrize("step", [only_reads, reads_and_comes_back, has_another_thread_drop_it])
def test_a_dropped_input_is_not_released_under_the_graph(any_pool, step):
    arrays = [stamped(SIZE, 1), stamped(SIZE, 0)]
    synchronize()
    with external_stream() as stream, ForeignGraph(stream) as graph:
        step(stream, arrays)
    del arrays[:-1]
    stamped(4 * SIZE, 2)
    graph.launch()
    assert stamp_of(arrays[0]) == 1
    graph.close()


def test_a_forks_output_does_not_go_to_the_origin_stream_unfenced(pool):
    origin, side, target = new_stream(), new_stream(), stamped(SIZE, 0)
    with origin:
        with ForeignGraph(origin, RELAXED) as graph:
            empty(100)
            side.wait_event(origin.record())
            with side:
                output = stamped(SIZE, 1)
            origin.wait_event(side.record())
        graph.launch()
        synchronize()
        graph.close()
        assert eventually(lambda: stats().graph_bytes == 0)
        copy(output, target, side)
        del output
        assert stamp_of(stamped(SIZE, 9)) == 9
    assert stamp_of(target, side) == 1


def test_the_first_free_after_it_has_ended_is_an_ordinary_one(pool):
    with new_stream() as stream:
        with ForeignGraph(stream) as graph:
            empty(100)
        empty(100)
        held = stats().graph_bytes
        with cupy.cuda.Stream.null:
            empty(SIZE)
    assert stats().graph_bytes == held
    graph.close()


def test_other_threads_see_it_open_and_then_ended_while_its_stream_stays_current(pool):
    empty(SIZE)
    with external_stream() as stream, stream:
        with ForeignGraph(stream) as graph:
            empty(100)
            in_thread(allocator.empty_cache)
            assert (stats().skipped_empty_cache, stats().device_frees) == (1, 0)
        in_thread(allocator.empty_cache)
        assert (stats().skipped_empty_cache, stats().device_frees) == (1, 1)
    graph.close()


def test_empty_cache_works_after_a_stream_that_is_never_current_again(pool):
    def capture(stream):
        with ForeignGraph(stream) as graphs[0], stream:
            empty(SIZE)

    graphs = [None]
    empty(2 * SIZE)
    with external_stream() as stream:
        thread = threading.Thread(target=capture, args=[stream])
        thread.start()
        thread.join()
    allocator.empty_cache()
    assert stats().reserved_bytes == stats().graph_bytes + stats().cached_bytes <= 2 * SIZE
    assert stats().skipped_empty_cache == 0
    graphs[0].close()
    assert eventually(lambda: allocator.empty_cache() or stats().reserved_bytes == 0)


def test_captures_on_ever_new_streams_do_not_grow_memory(pool):
    for _ in range(50):
        with new_stream() as stream, ForeignGraph(stream) as graph:
            stamped(SIZE, 1)
        graph.close()
        assert eventually(lambda: stats().graph_bytes == 0)
    assert stats().reserved_bytes <= 10 * SIZE


def test_a_graph_from_before_install_keeps_the_old_pools_cache():
    result = run_on_device("""
        from tests.support import *
        with new_stream() as stream:
            stream.begin_capture()
            result = copy(stamped(32 * MiB, 4), empty(32 * MiB))
            graph = stream.end_capture()
        allocator.install()
        empty(64 * MiB)
        graph.launch()
        print(stamp_of(result))
    """)
    assert result == "4"
