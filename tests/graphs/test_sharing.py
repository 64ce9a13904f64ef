"""Graphs that do not fit apart share their temporaries, and no result changes for it."""

import random
from contextlib import ExitStack, suppress

import cupy
import pytest

import allocator
from tests.support import (
    GiB,
    MiB,
    copy,
    empty,
    eventually,
    in_thread,
    new_stream,
    stalled,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

TEMPORARY = 128 * MiB


def capture_step(stream, value, output_size, first=False):
    """The output is made `first`, or else where a temporary has just been freed."""
    with stream:
        stream.begin_capture()
        try:
            output = empty(output_size) if first else None
            middle = copy(stamped(TEMPORARY, value), empty(TEMPORARY))
            output = copy(middle, empty(output_size) if output is None else output)
            del middle
        finally:
            graph = stream.end_capture()
    return graph, output


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("output_size", [4096, 6 * MiB])
def test_twelve_fit_and_their_outputs_survive_any_order(install_on, expandable, output_size, first):
    install_on(GiB, expandable=expandable)
    streams, rng = [new_stream() for _ in range(3)], random.Random(0)
    steps = [capture_step(streams[0], value, output_size, first) for value in range(12)]
    for _ in range(2):
        for graph, _ in rng.sample(steps, 12):
            graph.launch(rng.choice(streams))
        synchronize()
        assert [stamp_of(output) for _, output in steps] == list(range(12))
    assert stamp_of(stamped(64 * MiB, 99)) == 99  # They have left room for other arrays.


def test_outputs_are_put_back_through_the_host_if_the_device_is_full(install_on):
    install_on(2 * TEMPORARY + 2 * MiB)
    stream = new_stream()
    with stream:
        stream.begin_capture()
        copy(stamped(TEMPORARY, 1), empty(TEMPORARY))
        overwriting = stream.end_capture()
    graph, output = capture_step(stream, 2, 16 * MiB)
    graph.launch(stream)
    overwriting.launch(stream)
    assert stamp_of(output, stream) == 2


def test_a_launch_follows_one_that_was_queued_before_they_shared(install_on, expandable):
    install_on(3 * TEMPORARY, expandable=expandable)
    origin, slow, other = new_stream(), new_stream(), new_stream()
    first, first_output = capture_step(origin, 1, 4096)
    with stalled(slow):
        first.launch(slow)
        second, second_output = capture_step(origin, 2, 4096)
        second.launch(other)
        assert not other.done
    synchronize()
    assert (stamp_of(first_output), stamp_of(second_output)) == (1, 2)


def test_an_array_on_their_stream_goes_there_too_and_survives_launches(install_on, expandable):
    install_on(2 * TEMPORARY + 64 * MiB, expandable=expandable)
    stream, other = new_stream(), new_stream()
    graph, output = capture_step(stream, 1, 4096, first=True)
    graph.launch(other)
    with stream:
        array = stamped(100 * MiB, 2)
        graph.launch(other)
        assert (stamp_of(array), stamp_of(output, other)) == (2, 1)
        del array
        assert stamp_of(stamped(TEMPORARY, 3)) == 3
    with pytest.raises(allocator.OutOfMemoryError, match="graphs"):
        empty(100 * MiB)


def test_graphs_that_fit_apart_run_side_by_side(install_on):
    install_on(4 * GiB)
    origin, slow, other = new_stream(), new_stream(), new_stream()
    steps = [capture_step(origin, value, 4096) for value in range(3)]
    with stalled(slow):
        steps[0][0].launch(slow)
        steps[2][0].launch(other)
        assert stamp_of(steps[2][1], other) == 2


def test_a_graph_whose_handle_was_taken_lends_nothing(install_on):
    install_on(3 * TEMPORARY)
    stream = new_stream()
    graph, _ = capture_step(stream, 1, 4096)
    assert graph.graphExec
    with pytest.raises(allocator.OutOfMemoryError, match="graphs"):
        capture_step(stream, 2, 4096)


def test_memory_comes_back_as_the_graphs_that_write_it_go(install_on):
    install_on(GiB)
    stream = new_stream()
    steps = [capture_step(stream, value, 4096) for value in range(8)]
    graph, output = steps.pop()
    steps.clear()
    assert eventually(lambda: stats().graph_bytes <= 2 * TEMPORARY + MiB)
    bystander = stamped(TEMPORARY, 9)
    graph.launch(stream)
    assert (stamp_of(output, stream), stamp_of(bystander)) == (7, 9)
    del graph
    assert eventually(lambda: stats().graph_bytes == 0)


def test_graphs_of_different_streams_stay_apart_while_they_fit(install_on, expandable):
    install_on(4 * TEMPORARY + 64 * MiB, expandable=expandable)
    slow, other = new_stream(), new_stream()
    (first, _), (second, output) = capture_step(slow, 1, 4096), capture_step(other, 2, 4096)
    with stalled(slow):
        first.launch(slow)
        second.launch(other)
        assert stamp_of(output, other) == 2


def test_graphs_of_one_stream_leave_room_for_later_arrays(install_on, expandable):
    install_on(GiB, expandable=expandable)
    stream = new_stream()
    steps = [(stamped(40 * MiB, value), capture_step(stream, value, 4096)) for value in range(12)]
    for _, (graph, _) in steps:
        graph.launch(stream)
    synchronize()
    assert [stamp_of(array) for array, _ in steps] == list(range(12))
    assert stamp_of(stamped(200 * MiB, 99)) == 99


@pytest.fixture
def overlapping(sim, install_on, expandable):
    """The simulator, a stream, two graphs, and the second's output, which the first overwrites."""
    install_on(2 * TEMPORARY + 64 * MiB, expandable=expandable)
    stream = new_stream()
    with stream:
        stream.begin_capture()
        copy(stamped(TEMPORARY, 1), empty(TEMPORARY))
        first = stream.end_capture()
        stream.begin_capture()
        output = stamped(TEMPORARY, 2)
        second = stream.end_capture()
    second.launch(stream)
    stream.synchronize()
    made = [sim, stream, first, second, output]
    del first, second, output
    yield made
    made.clear()  # pytest keeps the list until after the check for leaks.


def test_a_read_on_a_third_stream_comes_before_the_launch(overlapping):
    _, stream, first, _, output = overlapping
    reader, seen = new_stream(), empty(MiB)
    with stalled(reader):
        copy(output, seen, reader)
        first.launch(stream)
        assert not stream.done
    assert stamp_of(seen, reader) == 2


def test_a_later_read_on_any_stream_comes_after_it(overlapping):
    simulator, stream, first, _, output = overlapping
    readers = [new_stream() for _ in range(4)]
    simulator.duration = 1
    first.launch(stream)
    simulator.duration = None
    for reader in readers:
        simulator.advance(0.9)
        assert stamp_of(output, reader) == 2


def test_a_launch_does_not_wait_for_an_older_job(install_on):
    install_on(2 * TEMPORARY + 64 * MiB)
    stream, job, flag = new_stream(), new_stream(), empty(512)
    steps = [capture_step(stream, 0, 4096, first=True)]
    with stalled(job):
        stamp(flag, 1, job)
        steps.append(capture_step(stream, 1, 100 * MiB))
        for graph, _ in steps * 2:
            graph.launch(stream)
        assert [stamp_of(output, stream) for _, output in steps] == [0, 1]


def test_an_output_may_be_dropped_while_it_is_read(overlapping):
    simulator, stream, first = overlapping[:3]
    reader, seen, output = new_stream(), empty(MiB), overlapping.pop()
    overlapping.clear()
    simulator.drain()
    allocator.empty_cache()
    first.launch(stream)
    stream.synchronize()
    with stalled(reader):
        copy(output, seen, reader)
        del output
        first.launch(stream)
        simulator.advance(1)
    assert stamp_of(seen, reader) == 2


def test_ctrl_c_during_a_launch_loses_no_output(overlapping):
    simulator, stream, first, _, output = overlapping
    for calls in range(60):
        with simulator.fail("*", KeyboardInterrupt(), after=calls), suppress(KeyboardInterrupt):
            first.launch(stream)
        assert stamp_of(output, stream) == 2


def test_the_handle_of_a_graph_that_shares_is_refused(overlapping):
    with pytest.raises(RuntimeError, match="shares its temporaries"):
        cupy.cuda.runtime.graphLaunch(overlapping[2].graphExec, overlapping[1].ptr)


def test_a_capture_leaves_what_another_thread_frees_meanwhile(install_on, expandable):
    install_on(GiB, expandable=expandable)
    seen, other = empty(MiB), new_stream()

    def copy_and_drop():
        array = stamped(TEMPORARY, 7)
        holds.enter_context(stalled(cupy.cuda.Stream.null))
        copy(array, seen)

    with ExitStack() as holds:
        with allocator.capture() as graph:
            in_thread(copy_and_drop)
            stamped(TEMPORARY, 1)
        graph.launch(other)
        other.synchronize()
    assert stamp_of(seen) == 7


def test_a_pools_second_graph_leaves_the_first_behind_its_warm_up(install_on, expandable):
    install_on(GiB, expandable=expandable)
    seen, (slow, second, other) = empty(MiB), [new_stream() for _ in range(3)]
    with allocator.mempool("p"), slow:
        array = stamped(64 * MiB, 7)
    slow.synchronize()
    with stalled(slow):
        with slow:
            copy(array, seen)
            del array
        with allocator.capture(slow, pool="p") as graph:
            stamped(64 * MiB, 1)
        with allocator.capture(second, pool="p"):
            stamped(MiB, 2)
        graph.launch(other)
        assert not other.done
    assert stamp_of(seen, slow) == 7
