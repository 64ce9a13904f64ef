"""What a capture allocated or freed stays its graph's, however the capture was begun."""

import weakref

import cupy
import pytest

import allocator
from tests.support import (
    ForeignGraph,
    GiB,
    MiB,
    copy,
    empty,
    eventually,
    in_thread,
    new_stream,
    stalled,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

from .conftest import MODES

SIZE = 16 * MiB
pytestmark = pytest.mark.usefixtures("any_pool")


def reserved_after_emptying():
    allocator.empty_cache()
    return stats().reserved_bytes


@pytest.mark.parametrize("mode", MODES)
def test_a_replay_overwrites_no_later_array(capturing, mode):
    with capturing(mode) as graph:
        result = copy(stamped(SIZE, 5), empty(SIZE))
    assert stats().graph_bytes >= SIZE
    later = [stamped(SIZE, 7), stamped(100, 7)]
    allocator.empty_cache()
    graph.launch()
    assert [stamp_of(array) for array in (result, *later)] == [5, 7, 7]

    graph.close()
    del later, result
    assert eventually(lambda: reserved_after_emptying() == 0)


@pytest.mark.parametrize("allocates", [True, False])
def test_an_input_freed_inside_the_capture_is_held(capturing, allocates):
    source, result = stamped(SIZE, 1), empty(SIZE)
    synchronize()
    with capturing() as graph:
        result = copy(source, empty(SIZE) if allocates else result)
        del source
    for _ in range(2):
        later = [stamped(SIZE, 2), stamped(SIZE, 2)]
        graph.launch()
        assert [stamp_of(array) for array in (result, *later)] == [1, 2, 2]
    graph.close()
    assert eventually(lambda: stats().graph_bytes == 0)


def test_an_input_dropped_after_the_capture_is_neither_released_nor_lent(capturing):
    source = stamped(SIZE, 1)
    synchronize()
    with capturing() as graph:
        result = copy(source, empty(SIZE))
    del source
    with new_stream():
        later = [stamped(SIZE, 2), stamped(8 * SIZE, 2)]
        assert list(map(stamp_of, later)) == [2, 2]
    graph.launch()
    assert stamp_of(result) == 1
    graph.close()


def test_temporaries_are_reused_inside_the_capture(capturing):
    with capturing() as graph:
        addresses = {stamped(SIZE, value).data.ptr for value in range(10)}
    assert len(addresses) == 1
    graph.close()


def test_a_fork_follows_the_capture_and_a_bystander_does_not(capturing):
    side, bystander = new_stream(), new_stream()
    with capturing("relaxed") as graph:
        origin = cupy.cuda.get_current_stream()
        first = stamped(40 * MiB, 1).data.ptr
        side.wait_event(origin.record())
        with side:
            second = stamped(40 * MiB, 2).data.ptr
        origin.wait_event(side.record())
        with bystander:
            third = stamped(40 * MiB, 3)
    assert first != second
    assert 80 * MiB <= stats().graph_bytes < 120 * MiB
    graph.launch()
    synchronize()
    assert stamp_of(third) == 3
    held = stats().graph_bytes
    del third
    # Another library's graph is not read to its end, so it holds all that was live.
    assert stats().graph_bytes == held + 40 * MiB * isinstance(graph, ForeignGraph)
    graph.close()


def test_other_threads_allocate_meanwhile(capturing):
    def elsewhere():
        with their_stream:
            empty(SIZE)
            allocator.empty_cache()
            return stamped(3 * SIZE, 9)

    their_stream = new_stream()
    with capturing() as graph:
        temporary = stamped(SIZE, 1)
        theirs = in_thread(elsewhere)
        result = copy(temporary, empty(SIZE))
    graph.launch()
    synchronize()
    assert (stamp_of(result), stamp_of(theirs), stats().device_frees) == (1, 9, 0)
    graph.close()


def test_outputs_outlive_the_graph(capturing):
    with capturing() as graph:
        result = copy(stamped(SIZE, 4), empty(SIZE))
    graph.launch()
    synchronize()
    graph.close()
    assert eventually(lambda: stats().graph_bytes == 0)
    later = [stamped(SIZE, 6) for _ in range(3)]
    allocator.empty_cache()
    assert [stamp_of(array) for array in (result, *later)] == [4, 6, 6, 6]
    del result, later
    assert reserved_after_emptying() == 0


def test_a_graph_dropped_while_its_launch_is_pending_keeps_its_memory(capturing):
    result, stream = stamped(SIZE, 0), new_stream()
    synchronize()
    with capturing() as graph:
        copy(stamped(SIZE, 4), result)
    with stalled(stream):
        graph.launch(stream)
        graph.close()
        later = stamped(SIZE, 6)
        assert stamp_of(later) == 6
        assert stats().graph_bytes >= SIZE
    stream.synchronize()
    assert (stamp_of(result), stamp_of(later)) == (4, 6)
    assert eventually(lambda: stats().graph_bytes == 0)


@pytest.mark.sim
def test_memory_waits_for_a_destructor_that_fires_late(capturing, sim):
    sim.late_destructors = True
    with capturing() as graph:
        stamped(SIZE, 1)
    graph.close()
    assert reserved_after_emptying() >= SIZE
    sim.drain()
    assert reserved_after_emptying() == 0


class Plan:
    gpus = None

    def __init__(self, value):
        self.work_area = stamped(SIZE, value).data


def test_cached_fft_plans_live_as_long_as_the_graph_and_so_do_the_work_areas_it_uses(capturing):
    cache = cupy.fft.config.get_plan_cache()
    cache["warmed up",], cache["unrelated",] = Plan(1), Plan(2)
    synchronize()
    with capturing() as graph:
        (result := empty(SIZE)).data.copy_from_device_async(cache["warmed up",].work_area, 512)
        cache["made inside",] = Plan(3)
    stats(), allocator.empty_cache()
    plans = [weakref.ref(node.plan) for _, node in cache]
    cache.clear()
    assert [bool(plan()) for plan in plans] == [True] * 3
    assert stats().graph_bytes // SIZE == (3 if isinstance(graph, ForeignGraph) else 2)
    later = [stamped(SIZE, 9) for _ in range(3)]
    graph.launch()
    assert stamp_of(result[:512]) == 1
    graph.close()
    del later, result
    assert eventually(lambda: reserved_after_emptying() == 0)
    assert not any(plan() for plan in plans)


def test_a_plan_that_the_program_still_has_keeps_its_work_area(pool):
    cache = cupy.fft.config.get_plan_cache()
    cache["kept",] = plan = Plan(1)
    with allocator.capture() as _graph:
        pass
    cache.clear()
    assert (stats().allocated_bytes, bool(plan.work_area.mem.ptr)) == (SIZE, True)


def test_running_out_in_a_capture_frees_nothing_and_says_why(capturing, any_pool):
    any_pool.set_limit(GiB + 512 * MiB)
    with allocator.mempool("idle", expandable=False, release_before_grow=False):
        empty(GiB)
    called = []
    allocator.on_oom(lambda: called.append(True))
    with capturing() as graph:
        with pytest.raises(allocator.OutOfMemoryError, match="capture is open") as caught:
            empty(GiB + 256 * MiB)
        frees = stats().device_frees
        result = stamped(SIZE, 3)
    assert (caught.value.capture_open, frees, called) == (True, 0, [])
    graph.launch()
    assert stamp_of(result) == 3
    assert stamp_of(stamped(GiB + 256 * MiB, 4)) == 4
    graph.close()
