"""Work that takes time by the device's clock."""

import math

import cupy
import pytest

from allocator.sim import SimulatorError
from tests.support import new_stream

pytestmark = pytest.mark.sim


@pytest.fixture
def memory(sim):
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(512), 0)
    yield memory
    sim.drain()


def fill(sim, memory, stream, seconds, value=1):
    sim.duration = seconds
    memory.memset_async(value, 1, stream)
    sim.duration = None


def first_byte(memory):
    return int(cupy.ndarray(1, "uint8", memory).get()[0])


def test_a_stream_runs_its_work_in_turn_and_streams_run_side_by_side(sim, memory):
    first, second, began = new_stream(), new_stream(), sim.clock
    for stream in first, first, second:
        fill(sim, memory, stream, 2)
    assert [first.done, second.done] * 5 == [False] * 10
    sim.advance(3)
    assert (first.done, second.done) == (False, True)
    first.synchronize()
    assert sim.clock == pytest.approx(began + 4)


def test_the_work_that_ends_last_writes_last(sim, memory):
    slow, quick = new_stream(), new_stream()
    fill(sim, memory, quick, 1, value=1)
    fill(sim, memory, slow, 2, value=2)
    slow.synchronize()
    assert (quick.done, first_byte(memory)) == (True, 2)


def test_an_event_carries_the_delay_to_another_stream(sim, memory):
    first, second, began = new_stream(), new_stream(), sim.clock
    fill(sim, memory, first, 5)
    second.wait_event(first.record())
    fill(sim, memory, second, 1)
    second.synchronize()
    assert sim.clock == pytest.approx(began + 6)


def test_spinning_on_a_query_counts_as_a_wait(sim, memory):
    stream, began, waits = new_stream(), sim.clock, sim.waits
    fill(sim, memory, stream, 1)
    while not stream.done:
        pass
    assert (sim.clock, sim.waits) == (pytest.approx(began + 1), waits + 1)


def test_endless_work_lasts_until_a_drain(sim, memory):
    stream = new_stream()
    fill(sim, memory, stream, math.inf, value=7)
    sim.advance(1e6)
    assert not any(stream.done for _ in range(300))
    with pytest.raises(SimulatorError, match="never ends"):
        stream.synchronize()
    sim.drain()
    assert (stream.done, first_byte(memory)) == (True, 7)


@pytest.mark.parametrize("value", [-1, math.nan, "1s"])
def test_a_bad_time_is_refused_by_name(sim, value):
    with pytest.raises(ValueError, match="duration"):
        sim.duration = value
    with pytest.raises(ValueError, match="seconds"):
        sim.advance(value)
