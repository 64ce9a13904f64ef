"""What `run`, `replay` and `report` say is true, or says what it leaves out."""

import json
import re

import pytest

from tests.internals import command_line, read_snapshot, read_trace
from tests.report.snapshots import small_program
from tests.support import MiB, run_command

ONE_ARRAY = "import cupy\nx = cupy.empty(30 << 20, 'u1')"


@pytest.mark.parametrize(("name", "start"), [("s.pickle", b"\x80"), ("s.JSON", b"{")])
def test_the_report_has_the_format_that_its_name_says(run, tmp_path, name, start):
    assert "wrote the snapshot" in run(ONE_ARRAY, "--report", name).stderr
    assert (tmp_path / name).read_bytes().startswith(start)
    assert read_snapshot(tmp_path / name)["segments"][0]["allocated_size"] == 30 * MiB


@pytest.mark.parametrize(
    "flags", [("--report", "s.json.gz"), ("--report", "s.pdf"), ("--trace", "t.pickle.xz")]
)
def test_a_name_that_says_another_format_is_refused_before_the_work(run, flags):
    result = run("print('ran')", *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert "end the name in" in result.stderr


def test_the_report_command_follows_the_name_too(tmp_path):
    (source := tmp_path / "in.json").write_text(json.dumps(small_program().snapshot()))
    for name, start in ("a.json", "{"), ("a.txt", "Held"), ("a", "<!doctype"):
        assert command_line(["report", str(source), "-o", str(tmp_path / name)]) == 0
        assert (tmp_path / name).read_text().startswith(start)
    assert command_line(["report", str(source), "--text", "-o", str(tmp_path / "b.html")]) == 2


def test_each_output_says_from_where_another_allocator_served(run, tmp_path):
    source = """import allocator, cupy
allocator.install(max_fragments=99)
with cupy.cuda.using_allocator(allocator.mempool("ours").malloc):
    x = cupy.empty(1 << 20, "u1")
with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
    y = cupy.empty(2 << 20, "u1")
z = cupy.empty(3 << 20, "u1")
cupy.cuda.set_allocator(None)
allocator.install()
"""
    result = run(source, "--trace", "t.csv", "--report", "s.json")
    gaps = [
        "program.py:5 set another allocator, whose arrays are missing in that block",
        "program.py:8 set another allocator, whose arrays are missing from there on",
    ]
    assert re.findall("figures are not complete: (.*)", result.stderr) == gaps
    assert read_trace(tmp_path / "t.csv").notes == tuple(
        f"from event {event} on, it is not complete: {gap}"
        for event, gap in zip((2, 3), gaps, strict=True)
    )
    assert f"it is not complete: {gaps[0]}" in read_trace(tmp_path / "s.json").notes


def test_a_librarys_lines_have_its_name_and_can_be_ignored(run, tmp_path):
    (package := tmp_path / "site-packages/imaging/filters").mkdir(parents=True)
    (package / "core.py").write_text(
        "import cupy\ndef make(size, depth=40):\n"
        "    return make(size, depth - 1) if depth else cupy.empty(size, 'u1')"
    )
    source = """import sys; sys.path.append("site-packages")
from imaging.filters.core import make
x = make(30 << 20)
make(2 << 30)
"""
    assert " imaging/filters/core.py:3 " in run(source, "--report", "out.html").stderr
    summary = run(source, "--ignore", "imaging").stderr
    assert "live arrays: program.py:3 holds 30.00 MiB" in summary
    assert re.search(r"30.00 MiB +1 +program.py:3", summary)


def test_a_leak_under_many_labels_is_one_line_of_the_summary(run):
    source = """import allocator, cupy
kept = [cupy.empty(3 << 20, "u1")]
for step in range(20):
    with allocator.label(f"step {step}"):
        kept.append(cupy.empty(1 << 20, "u1"))
"""
    summary = run(source, "--report", "out.html").stderr
    assert re.search(r"20.00 MiB +20 +program.py:5 .* step 0 \(1.00 MiB\) and 19 more", summary)


@pytest.mark.sim
def test_a_trace_has_every_device_and_replay_names_those_left_out(tmp_path):
    (tmp_path / "job.py").write_text(
        "import cupy\ncupy.empty(10), cupy.empty(10)\n"
        "with cupy.cuda.Device(1):\n    x = cupy.empty(900 << 20, 'u1')"
    )
    launcher = (
        "import runpy, allocator.sim; allocator.sim.install(devices=2); "
        "runpy.run_module('allocator', run_name='__main__')"
    )
    files = "--trace", "t.csv.gz", "--report", "s.json"
    assert run_command("-c", launcher, "run", *files, "job.py", cwd=tmp_path).returncode == 0
    largest, chosen = (read_trace(tmp_path / "t.csv.gz", device) for device in (None, 0))
    assert (largest.peak_live_bytes, chosen.peak_live_bytes) == (900 * MiB, 160)
    assert "left out: device 1 (900.00 MiB at its peak)" in chosen.notes[0]
    assert "left out: device 1" in read_trace(tmp_path / "s.json").notes[0]
    with pytest.raises(ValueError, match="nothing of device 2, only of 0, 1"):
        read_trace(tmp_path / "t.csv.gz", 2)


@pytest.mark.sim
@pytest.mark.parametrize("flag", ["--sim", "--limit"])
def test_replay_fails_if_the_trace_does_not_fit(tmp_path, flag):
    (path := tmp_path / "t.csv").write_text(f"op,id,size,stream\na,1,{100 * MiB},0\n")
    assert [command_line(["replay", str(path), flag, size]) for size in ("64MiB", "1GiB")] == [1, 0]


@pytest.mark.parametrize("command", ["report", "replay"])
@pytest.mark.parametrize(
    "content",
    [
        ' {\n "schemaVersion": 1,\n "deviceProperties": [],\n "traceEvents": [{"ph": "X"},,]}',
        '{"baseTimeNanoseconds": 1, "traceEvents": []}',
        '[{"name": "aten::mm", "ph": "X", "ts": 1}]',
    ],
)
def test_a_profiler_trace_is_named_with_what_to_record(tmp_path, capsys, command, content):
    (path := tmp_path / "trace.json").write_text(content)
    assert command_line([command, str(path)]) == 2
    assert re.search("a profiler trace.*_record_memory_history", capsys.readouterr().err)


def test_sigusr1_shows_one_moment_of_a_busy_program(run, tmp_path):
    source = """
import os, signal, threading, cupy
kept, once = [], threading.Lock()
def grow():
    while not os.path.exists("s.json"):
        kept.append(cupy.empty(1024, "u1"))
        if len(kept) > 1000 and once.acquire(False):
            os.kill(os.getpid(), signal.SIGUSR1)
thread = threading.Thread(target=grow)
thread.start(), grow(), thread.join()
os.rename("s.json", "early.json"), os.rename("t.csv", "early.csv")
os._exit(0)
"""
    result = run(source, "--trace", "t.csv", "--report", "s.json")
    live = int(re.search(r"([\d,]+) live", result.stderr)[1].replace(",", ""))
    segments = read_snapshot(tmp_path / "early.json")["segments"]
    assert sum(segment["allocated_size"] for segment in segments) == 1024 * live
    assert len(read_trace(tmp_path / "early.csv")) == live
