"""Debug mode in captures and launches."""

import gc

import pytest

import allocator
from tests.debug.tools import damage, write
from tests.support import (
    ForeignGraph,
    MiB,
    copy,
    empty,
    eventually,
    new_stream,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

pytestmark = pytest.mark.usefixtures("debugged")


@pytest.mark.parametrize("victim", ["input", "dropped input", "temporary", "output"])
def test_an_overrun_by_a_launch(victim):
    arrays = {"input": empty(100), "dropped input": empty(200)}
    with allocator.capture() as graph:
        arrays |= {"temporary": empty(300), "output": empty(400)}
        write(arrays[victim].data.ptr + (size := arrays[victim].size))
        del arrays["temporary"], arrays["dropped input"]
        stamped(2000, 1)
    allocator.verify()
    graph.launch()
    error = damage()
    assert (error.size, error.offset) == (size, size)


def test_an_overrun_by_a_graph_that_is_gone():
    with allocator.capture() as graph:
        (empty(100).data - 1).memset_async(7, 1)
    graph.launch()
    synchronize()
    graph.close()
    assert eventually(lambda: not stats().graph_bytes)
    assert damage().offset == -1


def test_temporaries_are_reused_and_inputs_and_state_are_left_alone():
    held, results = stamped(1000, 2), [empty(1000), empty(1000)]
    with allocator.capture() as graph:
        state = empty(1000)
        copy(state, results[0])
        copy(held, results[1])
        stamp(held, 9)
        del held
        for size in range(1, 9):
            stamped(4 * MiB - size * 700, 1)
            allocator.verify()
    assert stats().graph_bytes < 24 * MiB
    for value, was_held in (3, 2), (4, 9):
        stamp(state, value)
        graph.launch()
        allocator.verify()
        assert list(map(stamp_of, results)) == [value, was_held]


def test_a_temporary_of_a_joined_stream_breaks_nothing():
    origin, fork = new_stream(), new_stream()
    with origin:
        origin.begin_capture()
        fork.wait_event(origin.record())
        with fork:
            temporary = stamped(1000, 1)
            origin.wait_event(fork.record())
            del temporary
            unused = empty(1000)
        output = stamped(unused.size, 2)
        graph = origin.end_capture()
        graph.launch()
        assert stamp_of(output) == 2


def test_verify_finds_older_damage_during_a_capture_and_spares_it():
    array = empty(100)
    write(array.data.ptr + 100)
    synchronize()
    with allocator.capture() as graph:
        assert damage().offset == 100
        stamp(array, 3)
    graph.launch()
    assert stamp_of(array) == 3


def test_another_librarys_capture():
    with new_stream() as stream:
        source, result = stamped(1000, 3), empty(1000)
        with ForeignGraph(stream) as graph:
            copy(copy(source, empty(1000)), result)
            del source
            allocator.verify()
        gc.collect()
        allocator.verify()
        graph.launch()
        assert stamp_of(result) == 3
        graph.close()
