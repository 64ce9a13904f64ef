"""A replay of a recording holds what the program held, or says what it lacks."""

import json
import re
from contextlib import contextmanager, suppress

import cupy
import pytest

import allocator
from tests.internals import Recorder, command_line, format_bytes, read_trace
from tests.support import ROOT, GiB, MiB, copy, empty, new_stream, run_command
from tests.traces.samples import RMM_LOG, SNAPSHOT

pytestmark = pytest.mark.sim


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.csv"


@contextmanager
def recording(path):
    recorder = Recorder(path)
    try:
        yield
        recorder.save()
    finally:
        recorder.stop()


def end_program():
    allocator.uninstall()
    allocator.sim.current().drain()
    allocator.empty_cache()


def six_graphs(pool=None, size=256 * MiB):
    graphs = []
    for _ in range(6):
        with allocator.capture(pool=pool) as graph:
            empty(size), empty(size)
            graphs.append((graph, empty(40 * MiB)))
    return graphs


def graphs_that_share():
    return six_graphs("decode")


def graphs_in_turn():
    for size in 300, 200, 100, 300:
        with new_stream() as stream:
            stream.begin_capture()
            empty(size * MiB)
            stream.end_capture()
        allocator.sim.current().drain()


def a_forked_capture_that_frees_an_input():
    source, side = empty(100 * MiB), new_stream()
    with allocator.capture() as graph:
        origin = cupy.cuda.get_current_stream()
        del source
        side.wait_event(origin.record())
        with side:
            empty(60 * MiB)
        origin.wait_event(side.record())
        empty(60 * MiB)
    return graph, empty(100 * MiB), empty(60 * MiB)


def inputs_that_only_graphs_keep():
    for _ in range(3):
        inside, after, unused = empty(100 * MiB), empty(200 * MiB), empty(50 * MiB)
        with allocator.capture() as graph:
            copy(inside, after)
            del inside, unused
        del after
        empty(200 * MiB), empty(100 * MiB), empty(50 * MiB)
        graph.close()
        allocator.memory_stats(), allocator.sim.current().drain(), allocator.empty_cache()


def inputs_of_a_graph_that_allocates_nothing():
    for _ in range(2):
        source, target = empty(100 * MiB), empty(200 * MiB)
        with allocator.capture() as graph:
            copy(source, target)
        del source, target
        empty(200 * MiB), empty(100 * MiB)
        graph.close()
        allocator.memory_stats(), allocator.sim.current().drain(), allocator.empty_cache()


def pools_with_options():
    for name in 'a, "b"', "=é\n":
        with allocator.mempool(name, release_before_grow=False):
            empty(100 * MiB)
            empty(200 * MiB)
    with cupy.cuda.using_allocator(allocator.mempool("c", expandable=True).malloc):
        return empty(50 * MiB), allocator.pools()['a, "b"'].malloc


def pools_that_are_trimmed_and_closed():
    for finish in allocator.Pool.trim, allocator.Pool.close, lambda _: allocator.empty_cache():
        with allocator.mempool("p", release_before_grow=False) as pool:
            empty(300 * MiB)
        finish(pool)
        empty(200 * MiB)
        allocator.empty_cache()


def a_limit_that_changes():
    pool = allocator.install()
    for size in 100, 200, 300:
        empty(size * MiB)
        pool.set_limit(310 * MiB)


def a_failure_that_is_caught():
    empty(700 * MiB)
    with suppress(MemoryError):
        empty(100 * GiB)
    empty(800 * MiB)


def model(name, size, **options):
    with allocator.mempool(name, expandable=True, **options) as pool:
        arrays = [empty(size * MiB), empty(100 * MiB)]
        with allocator.capture() as graph:
            empty(50 * MiB)
            arrays.append(empty(MiB))
    pool.pause(keep=False)
    return pool, arrays, graph


def pools_that_take_turns():
    (a, of_a, _), (b, *_), (c, *_) = models = model("a", 300), model("b", 400), model("c", 500)
    with suppress(RuntimeError):
        a.malloc(MiB)
    del of_a[0]
    for step in a.resume, b.resume, a.pause, b.pause, c.resume, c.resume:
        step()
    return models


def a_pool_that_is_closed_while_paused():
    first = model("a", 300)
    first[0].close()
    with allocator.mempool("a"):
        array = empty(400 * MiB)
    first[0].resume()
    return array


def inputs_that_are_dropped_while_paused():
    with allocator.mempool("a", expandable=True) as pool:
        before, during, unused = empty(128 * MiB), empty(128 * MiB), empty(256 * MiB)
        with allocator.capture() as graph:
            copy(before, during)
    del before
    pool.pause(keep=False)
    del during, unused
    other = model("b", 50), empty(500 * MiB)
    pool.resume()
    return graph, other


def reserves_that_are_kept():
    allocator.mempool("unused", reserve="1GiB")
    first = model("a", 300, reserve="2GiB")
    empty(500 * MiB)
    first[0].resume()
    with first[0]:
        empty(700 * MiB)


def reserves_that_come_and_go():
    for size in "1GiB", "25%", "500MiB":
        allocator.mempool("p", reserve=size).close()
    empty(100 * MiB)


@pytest.mark.parametrize(
    "options", [{}, {"release_before_grow": False}, {"expandable": True}, {"reserve": "8MiB"}]
)
@pytest.mark.parametrize(
    "program",
    [
        six_graphs,
        graphs_that_share,
        graphs_in_turn,
        a_forked_capture_that_frees_an_input,
        inputs_that_only_graphs_keep,
        inputs_of_a_graph_that_allocates_nothing,
        pools_with_options,
        pools_that_are_trimmed_and_closed,
        a_limit_that_changes,
        a_failure_that_is_caught,
        pools_that_take_turns,
        a_pool_that_is_closed_while_paused,
        inputs_that_are_dropped_while_paused,
        reserves_that_are_kept,
        reserves_that_come_and_go,
    ],
)
@pytest.mark.slow
def test_a_replay_reserves_what_the_program_did(replay, path, program, options):
    allocator.install(**options)
    with recording(path):
        program()
    recorded = allocator.memory_stats().peak_reserved_bytes
    end_program()
    device = allocator.sim.current().devices[0]  # A library may still hold some of it.
    result = replay(path, "--sim", str(device.capacity - device.used_bytes))
    assert (result["peak_reserved_bytes"], result["error"]) == (recorded, None)
    assert result["peak_live_bytes"] <= recorded


# A trace does not have PyTorch's tensors.
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if path.stem != "with_torch")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_replay_agrees_with_run_on_an_example(replay, path, example):
    result = run_command("-m", "allocator", "run", "--sim", "8GiB", "--trace", path, example)
    totals = re.findall(r"^(?:default|all pools)  .*", result.stderr, re.MULTILINE)[-1]
    recorded = re.split(r"  +", totals)[4]
    assert format_bytes(replay(path, "--sim", "8GiB")["peak_reserved_bytes"]) == recorded


@pytest.mark.parametrize(
    "program", [pools_that_take_turns, a_pool_that_is_closed_while_paused, reserves_that_are_kept]
)
@pytest.mark.slow
def test_a_snapshot_carries_pauses_and_reserves(replay, tmp_path, pool, program):
    allocator.record_history()
    program()
    allocator.dump_snapshot(tmp_path / "snapshot.json")
    recorded = allocator.memory_stats().peak_reserved_bytes
    end_program()
    assert replay(tmp_path / "snapshot.json")["peak_reserved_bytes"] == recorded


@pytest.mark.slow
def test_the_smallest_device_need_not_hold_paused_pools(replay, path, pool):
    with recording(path):
        models = [model(name, 300) for name in "abc"]
    del models
    end_program()
    result = replay(path, "--smallest", "--no-expandable")
    assert result["peak_live_bytes"] == 450 * MiB
    assert result["smallest_device_bytes"] < 480 * MiB


@pytest.mark.parametrize("options", ["pool,,,,default,reserve:1GiB", "pool,,,,p,reserve:1GiB"])
def test_the_smallest_device_has_room_for_a_reserve(replay, path, options):
    path.write_text(f"op,id,size,stream,pool,options\n{options}\na,1,{50 * MiB},0,,\n")
    assert GiB <= replay(path, "--smallest")["smallest_device_bytes"] < 1.1 * GiB


@pytest.mark.parametrize("form", ["trace", "snapshot"])
@pytest.mark.parametrize("failing", ["resume", "reserve"])
def test_a_resume_or_a_reserve_that_failed_must_fit(replay, path, install_on, form, failing):
    install_on(4 * GiB)
    allocator.record_history()
    with recording(path):
        kept = model("a", 2000), empty(3 * GiB)
        with suppress(MemoryError):
            kept[0][0].resume() if failing == "resume" else allocator.mempool("b", reserve="2GiB")
    if form == "snapshot":
        allocator.dump_snapshot(path := path.with_suffix(".json"))
    del kept
    end_program()
    fits = [replay(path, "--sim", size)["error"] is None for size in ("4GiB", "6GiB")]
    assert fits == [False, True]


def test_a_long_recording_is_whole_whenever_it_is_saved(path, pool):
    recorder = Recorder(path := path.with_suffix(".gz"))
    for count in 6000, 12000:
        for _ in range(6000):
            pool.malloc(512)
        recorder.save()
        assert len(read_trace(path)) == 2 * count
    recorder.stop()


def test_the_smallest_device_allows_for_graphs_that_share(replay, path, pool):
    with recording(path):
        six_graphs()
    end_program()
    assert 712 * MiB <= replay(path, "--smallest")["smallest_device_bytes"] < GiB


def test_a_flag_overrides_the_recorded_limit(replay, path):
    allocator.install(limit="1GiB")
    with recording(path), suppress(MemoryError):
        empty(2 * GiB)
    end_program()
    assert "limit" in replay(path)["error"]
    assert replay(path, "--limit", "3GiB")["error"] is None


@pytest.mark.parametrize("form", ["trace", "snapshot", "rmm"])
def test_a_last_request_that_failed_must_fit(replay, path, install_on, form):
    install_on(4 * GiB)
    allocator.record_history()
    with recording(path), suppress(MemoryError):
        empty(GiB), empty(6 * GiB)
    if form == "snapshot":
        allocator.dump_snapshot(path := path.with_suffix(".json"))
    elif form == "rmm":
        rows = f"1,,allocate,0x10,{GiB},0", f"1,,allocate failure,(nil),{6 * GiB},0"
        path.write_text("\n".join([RMM_LOG.splitlines()[0], *rows]))
    end_program()
    result = replay(path, "--sim", "2GiB", "--smallest")
    assert (result["failed_at_event"], result["smallest_device_bytes"]) == (2, 7 * GiB)
    assert "failed request for 6.00 GiB" in result["notes"][0]


def test_a_snapshots_unknown_actions_are_said_to_be_left_out(read):
    notes = read(json.dumps(SNAPSHOT).replace('"segment_alloc"', '"Alloc"')).notes
    assert "entries with an unknown action, such as 'Alloc', are skipped: 1" in notes


def test_traces_of_one_name_are_told_apart_by_path(sim, tmp_path, capsys):
    paths = [tmp_path / "run.csv", tmp_path / "run.log"]
    for path in paths:
        path.write_text("op,id,size,stream\na,1,512,0\n")
    assert command_line(["replay", *map(str, paths), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [row["trace"] for row in rows[::2]] == list(map(str, paths))


def test_earlier_failed_requests_are_said_to_be_left_out(read):
    assert read(RMM_LOG).notes == ("failed requests that the program went on from are left out: 1",)


@pytest.mark.parametrize(("entries", "warned"), [(20, True), (1000, False)])
def test_a_ring_that_has_wrapped_gets_a_warning(replay, tmp_path, pool, entries, warned):
    allocator.record_history(max_entries=entries)
    for size in 3500, *[500] * 10:
        empty(size * MiB)
        allocator.empty_cache()
    allocator.dump_snapshot(tmp_path / "snapshot.json")
    result = replay(tmp_path / "snapshot.json")
    assert result["peak_live_bytes"] == (500 if warned else 3500) * MiB
    assert any("wrapped" in note for note in result["notes"]) == warned


def test_a_snapshot_carries_pools_and_captures(replay, tmp_path, pool):
    allocator.record_history()
    with allocator.mempool("scratch"):
        graphs = six_graphs(size=128 * MiB)
    allocator.dump_snapshot(tmp_path / "snapshot.json")
    result = replay(tmp_path / "snapshot.json")
    assert result["peak_reserved_bytes"] == allocator.memory_stats().peak_reserved_bytes
    assert (len(graphs), "when graphs go" in result["notes"][0]) == (6, True)
