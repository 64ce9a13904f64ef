"""Programs that fit on CuPy's pool fit here."""

import random
from contextlib import ExitStack

import cupy
import pytest

import allocator
from tests.internals import format_bytes
from tests.support import (
    GiB,
    KiB,
    MiB,
    empty,
    external_stream,
    in_thread,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

pytestmark = pytest.mark.sim

TiB = 1024 * GiB


def label(value):
    return format_bytes(value).replace(" ", "") if value >= 100 * KiB else None


def cases(names, *rows):
    return pytest.mark.parametrize(names, rows, ids=label)


@cases(
    ("device", "size"),
    (8 * GiB, 8 * MiB),
    (GiB, 6 * MiB),
    (2 * GiB, 34 * MiB),
    (256 * MiB, 700 * KiB),
)
def test_equal_arrays_fill_the_device(install_on, expandable, device, size):
    install_on(device, expandable=expandable)
    spare = device // 50 + 36 * MiB
    arrays = [empty(size) for _ in range((device - spare) // size)]
    assert (stats().allocations, stats().ooms) == (len(arrays), 0)


@cases(
    ("limit", "size", "count"),
    (64 * MiB, 8 * MiB, 7),
    (60 * MiB, 6 * MiB, 10),
    (100 * MiB, 7 * MiB, 12),
    (48 * MiB, 5 * MiB, 9),
)
def test_equal_arrays_fill_a_limit(expandable, limit, size, count):
    allocator.install(limit=limit, expandable=expandable)
    arrays = [stamped(size, value) for value in range(count)]
    assert list(map(stamp_of, arrays)) == list(range(count))
    assert stats().peak_reserved_bytes <= limit


@cases(
    ("device", "count", "tile", "wanted"),
    (8 * GiB, 1500, 4 * MiB, 6 * GiB),
    (2 * GiB, 130, 14 * MiB, 1750 * MiB),
    (512 * MiB, 200, 2 * MiB, 430 * MiB),
)
def test_a_few_surviving_tiles_leave_the_rest_of_the_device_free(
    install_on, expandable, device, count, tile, wanted
):
    install_on(device, expandable=expandable)
    tiles = random.Random(0).sample([empty(tile) for _ in range(count)], count // 10)
    assert stamp_of(stamped(wanted, 1)) == 1
    assert stats().allocations == len(tiles)


@cases(
    ("device", "count", "size", "wanted"),
    (8 * GiB, 80, 96 * MiB, 3400 * MiB),
    (2 * GiB, 60, 30 * MiB, 1080 * MiB),
)
def test_dropping_every_second_array_frees_half(
    install_on, expandable, device, count, size, wanted
):
    install_on(device, expandable=expandable)
    arrays = [stamped(size, value) for value in range(count)][::2]
    synchronize()
    assert stamp_of(stamped(wanted, 255)) == 255
    assert list(map(stamp_of, arrays)) == list(range(0, count, 2))


@cases(("device", "first", "step"), (8 * GiB, GiB, 64 * MiB), (GiB, 100 * MiB, 10 * MiB))
def test_a_graph_can_be_captured_again_and_again_with_a_larger_temporary(
    install_on, expandable, device, first, step
):
    install_on(device, expandable=expandable)
    for round_ in range(30):
        with allocator.capture() as graph:
            stamped(first + round_ * step, round_)
        graph.launch()
        synchronize()
        del graph
    assert stats().ooms == 0


@pytest.fixture
def underreport(sim):
    device = sim.devices[0]
    yield lambda size: setattr(device, "unreported_free_bytes", size)
    device.unreported_free_bytes = 0


@cases(
    ("unreported", "idle", "wanted"),
    (5 * GiB, 0, 4 * GiB),
    (8 * GiB, 0, 100 * MiB),
    (3 * GiB, 4 * GiB, 6 * GiB),
    (7 * GiB, 600 * MiB, 7900 * MiB),
)
def test_a_request_is_tried_whatever_the_driver_reports_as_free(
    install_on, expandable, underreport, unreported, idle, wanted
):
    install_on(8 * GiB, expandable=expandable)
    with allocator.mempool("idle"):
        empty(idle)
    underreport(unreported)
    assert stamp_of(stamped(wanted, 1)) == 1


@pytest.mark.parametrize("kind", ["threads", "destroyed external streams", "kept external streams"])
@cases("size", 30 * MiB, 200 * MiB)
def test_streams_that_come_and_go_leave_no_memory_behind(install_on, expandable, kind, size):
    def job(stream):
        with stream:
            stamped(size, 1)
            stream.synchronize()

    install_on(80 * GiB, expandable=expandable)
    with ExitStack() as kept:
        for _ in range(20):
            if kind == "threads":
                in_thread(job, cupy.cuda.Stream.ptds)
            elif kind == "kept external streams":
                job(kept.enter_context(external_stream()))
            else:
                with external_stream() as stream:
                    job(stream)
    assert stats().peak_reserved_bytes <= 4 * size


def refuse_for_fragments(size):
    pieces = [empty(KiB) for _ in range(40)][::2]
    if size:
        with pytest.raises(allocator.FragmentationError):
            empty(size)
    del pieces


def refuse_for_cache(size):
    with allocator.mempool("idle") as idle:
        empty(64 * MiB)
    if size:
        with pytest.raises(allocator.CacheLimitError):
            empty(size)
    idle.close()


@pytest.mark.parametrize("guard", ["max_fragments", "fail_on_cache_limit_hit"])
@cases("size", TiB, 6 * GiB)
def test_a_refusal_changes_nothing(install_on, expandable, guard, size):
    def held_after(refused):
        value, refuse = (
            (10, refuse_for_fragments) if guard == "max_fragments" else (True, refuse_for_cache)
        )
        install_on(2 * TiB, limit=size + 32 * MiB, expandable=expandable, **{guard: value})
        refuse(refused)
        held, kept = [], []
        for step in range(1, 9):
            temporary = empty(step * 22 * MiB)
            kept.append(empty(6 * MiB))
            del temporary
            held.append(stats().reserved_bytes)
        kept.clear()
        allocator.uninstall()
        return held

    assert held_after(size) == held_after(0)


@pytest.mark.parametrize("seed", range(12))
def test_a_job_that_fitted_once_fits_again(install_on, expandable, seed):
    """As in a notebook, all is freed between runs. The peak is 85% of the device."""

    def run():
        rng, live = random.Random(seed), []
        for _ in range(150):
            size = int(2 ** rng.uniform(20, 29))
            while sum(array.nbytes for array in live) + size > 0.85 * 4 * GiB:
                del live[rng.randrange(len(live))]
            live.append(empty(size))
            if rng.random() < 0.3:
                del live[rng.randrange(len(live))]

    install_on(4 * GiB, expandable=expandable)
    try:
        run()
    except allocator.OutOfMemoryError:
        assert not expandable
        pytest.skip("it does not fit the first time")
    for _ in range(4):
        run()
    assert stats().ooms == 0
