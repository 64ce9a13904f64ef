"""Graphs that do not fit apart share their temporaries, and no result changes for it."""

import random

import pytest

import allocator
from tests.support import (
    GiB,
    MiB,
    copy,
    empty,
    eventually,
    new_stream,
    stalled,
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
    install_on(GiB)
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
