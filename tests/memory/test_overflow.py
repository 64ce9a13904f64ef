"""Memory beyond the device: `overflow` and `managed=True`."""

import json

import cupy
import pytest

import allocator
from tests.support import (
    GiB,
    MiB,
    copy,
    empty,
    needs_two_devices,
    new_stream,
    run_command,
    stalled,
    stamp_of,
    stamped,
    stats,
)

pytestmark = pytest.mark.filterwarnings("ignore:.* is in host memory")
SIZE = 64 * MiB


def is_on_host(array):
    return array.data.mem.identity == "ManagedMemory"


@pytest.fixture
def full(install_on, expandable):
    """Four arrays fill the device, and the host has room for four more."""
    install_on(4 * SIZE, expandable=expandable, overflow=4 * SIZE)
    yield (arrays := [stamped(SIZE, value) for value in range(4)])
    arrays.clear()


@pytest.mark.sim
def test_twelve_gibibytes_fit_on_eight(install_on, expandable, sim):
    install_on(8 * GiB, expandable=expandable, overflow="32GiB")
    advised = sim.calls["cuMemAdvise"]
    with pytest.warns(RuntimeWarning, match="1.00 GiB did not fit on device 0") as warned:
        arrays = [stamped(GiB, value) for value in range(12)]
    assert list(map(stamp_of, arrays)) == list(range(12))
    assert list(map(is_on_host, arrays)) == [False] * 8 + [True] * 4
    assert (stats().overflow_bytes, stats().reserved_bytes, stats().ooms) == (4 * GiB, 8 * GiB, 0)
    assert (len(warned), sim.calls["cuMemAdvise"] - advised) == (1, 8)


def test_a_program_that_fits_runs_as_without_it(install_on, expandable):
    def outcome(**options):
        install_on(4 * SIZE, expandable=expandable, **options)
        for size in 3 * SIZE, SIZE, 4 * SIZE, 100:
            stamp_of(stamped(size, 1))
        found = stats().as_dict() | {"wait_seconds": 0}
        allocator.uninstall()
        return found

    assert outcome(overflow="1GiB") == outcome()


def test_it_is_not_reused_while_the_device_has_room(full):
    address = empty(SIZE).data.ptr
    assert (stats().overflow_bytes, empty(SIZE).data.ptr) == (0, address)
    full.pop()
    assert not is_on_host(empty(SIZE))


def test_callbacks_come_first_and_a_request_may_exceed_the_device(install_on):
    install_on(SIZE, overflow=4 * SIZE)
    cache = [empty(SIZE)]
    allocator.on_oom(cache.clear)
    assert not is_on_host(empty(SIZE))
    assert stamp_of(stamped(3 * SIZE, 5)) == 5


def test_past_both_the_error_says_so(full):
    empty(3 * SIZE)  # Its cache gives way.
    spilled = [empty(2 * SIZE), empty(2 * SIZE)]
    with pytest.raises(allocator.OutOfMemoryError, match=r"256\.00 MiB of host memory is in use"):
        empty(SIZE)
    assert stats().overflow_bytes == sum(each.nbytes for each in spilled)


def test_a_busy_stream_keeps_what_it_has_freed_there(full):
    with (busy := new_stream()), stalled(busy):
        result = copy(stamped(SIZE, 7), full[0])
        with new_stream():
            assert stamp_of(stamped(SIZE, 8)) == 8
    assert stamp_of(result, busy) == 7


def test_a_graph_keeps_what_overflowed(full):
    source = stamped(SIZE, 7)
    with allocator.capture() as graph:
        result = copy(source, empty(SIZE))
    del source
    later = stamped(SIZE, 9)
    graph.launch()
    assert (stamp_of(result), stamp_of(later), stats().overflow_bytes) == (7, 9, 3 * SIZE)


def test_it_shows_by_pool_in_the_summary_holders_and_snapshots(full):
    allocator.record_history()
    with allocator.mempool("model") as model:
        weights = empty(SIZE)
    assert (model.stats().overflow_bytes, stats("default").overflow_bytes) == (SIZE, 0)
    assert "model (overflow)" in allocator.memory_summary()
    assert [each.pool for each in allocator.holders(pool="model")] == ["model (overflow)"]
    assert "model (overflow)" in [each["name"] for each in allocator.memory_snapshot()["pools"]]
    model.close()
    assert (weights.nbytes, stats().overflow_bytes) == (SIZE, SIZE)
    with allocator.mempool("strict", overflow=0), pytest.raises(allocator.OutOfMemoryError):
        empty(SIZE)


@needs_two_devices
def test_the_bound_is_for_all_devices_together():
    allocator.install(limit=MiB, overflow=3 * SIZE)
    first = empty(2 * SIZE)
    with cupy.cuda.Device(1), pytest.raises(allocator.OutOfMemoryError, match="overflow"):
        empty(2 * SIZE)
    assert is_on_host(first)


@pytest.mark.sim
def test_a_trace_replays_with_it(tmp_path):
    trace = tmp_path / "trace.csv"
    ran = run_command(
        "-m", "allocator", "run", "--sim", "1GiB", "--trace", trace, "examples/overflow.py"
    )
    assert "32 MiB is on the host. Right: True" in ran.stdout, ran.stderr
    assert "default (overflow)" in ran.stderr
    replayed = run_command("-m", "allocator", "replay", trace, "--json")
    ours = json.loads(replayed.stdout)["results"][0]
    assert (ours["peak_overflow_bytes"], ours["failed_at_event"]) == (32 * MiB, None)


def test_a_managed_pool_outgrows_the_device_and_lends_no_other_its_memory(install_on, expandable):
    install_on(SIZE, expandable=expandable, limit=0)
    with allocator.mempool("big", managed=True) as big:
        array = stamped(2 * SIZE, 3)
        empty(SIZE // 2)
    assert (stamp_of(array), is_on_host(array), array.__dlpack_device__()[0]) == (3, True, 13)
    array.data.mem.prefetch(cupy.cuda.get_current_stream())
    with stalled(busy := new_stream()), busy:
        stamped(1, 1)
        big.close()
        assert not is_on_host(empty(SIZE // 2))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"overflow": "1000TiB"}, "more than the host's"),
        ({"overflow": "50%"}, "overflow"),
        ({"managed": True, "expandable": True}, "two kinds of memory"),
    ],
)
def test_bad_options_change_nothing(options, words):
    with pytest.raises(ValueError, match=words):
        allocator.install(**options)
    assert not allocator.is_installed()
    allocator.install()
    with pytest.raises(ValueError, match=words):
        allocator.mempool("bad", **options)
    assert not allocator.pools()


@pytest.mark.parametrize("options", [{"overflow": "1GiB"}, {"managed": True}])
def test_a_platform_that_cannot_oversubscribe_is_named_at_once(sim, monkeypatch, options):
    monkeypatch.setattr(sim.devices[0], "supports_oversubscription", False)
    with pytest.raises(RuntimeError, match="concurrentManagedAccess"):
        allocator.install(**options)
