import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

import allocator
import allocator.sim
from tests.support import ROOT, MiB, empty, run_command, run_python

WITHOUT_CUPY = """
    import runpy, sys
    sys.modules["cupy"] = None
    runpy.run_module("allocator", run_name="__main__")
"""


def command(*arguments, **keywords):
    return run_command("-m", "allocator", *arguments, **keywords)


@pytest.fixture
def trace(tmp_path):
    """A buffer that grows from 32 to 160 MiB, on two streams in turn."""
    rows = ["op,id,size,stream"]
    for index in range(5):
        rows.append(f"a,{index},{(index + 1) * 32 * MiB},{index % 2}")
        rows += [f"f,{index - 1},{index * 32 * MiB},{(index - 1) % 2}"] * bool(index)
    path = tmp_path / "[bold]grow.csv"
    path.write_text("\n".join(rows))
    return path


def test_replay_compares_with_cupys_pool(trace):
    ours, theirs = json.loads(command("replay", trace, "--json", "--smallest").stdout)["results"]
    assert ours["peak_live_bytes"] == ours["peak_reserved_bytes"] == 288 * MiB
    assert (theirs["peak_reserved_bytes"], theirs["device_calls"]) == (480 * MiB, 5)
    assert (ours["device_calls"], ours["smallest_device_bytes"]) == (8, 288 * MiB)


def test_replay_takes_options_and_says_where_a_trace_stops_fitting(trace):
    result = command("replay", trace, "--no-release-before-grow")
    assert re.search(
        r"\[bold\]grow +allocator +288.00 MiB +4\d\d.00 MiB \(1.\d\dx\) +5", result.stdout
    )
    assert "simulated" in result.stdout
    result = command("replay", trace, "--sim", "256MiB")
    assert re.search("allocator .* fails at event 8", result.stdout)
    assert "What would help" in result.stderr


def test_a_broken_trace_or_snapshot_gets_one_line(trace, tmp_path):
    trace.write_text("op,id,size,stream\na,1,many,0\n")
    for arguments, words in [
        (["replay", trace], "line 2"),
        (["report", trace, "-o", tmp_path / "out.html"], "grow.csv"),
        (["report", tmp_path / "absent.json", "-o", tmp_path / "out.html"], "absent.json"),
    ]:
        result = command(*arguments)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert words in result.stderr
    assert not (tmp_path / "out.html").exists()


def test_report_needs_neither_cupy_nor_a_device(pool, tmp_path):
    allocator.record_history()
    with allocator.mempool("activations"):
        empty(MiB)
    allocator.dump_snapshot(tmp_path / "snapshot.json")
    result = run_python(
        WITHOUT_CUPY, "report", tmp_path / "snapshot.json", "-o", tmp_path / "out.html"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "activations" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize("arguments", [["demo"], ["doctor", "--sim"], ["run", "-m", "this"]])
def test_without_cupy_one_sentence_says_what_to_install(arguments):
    result = run_python(WITHOUT_CUPY, *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "cupy-cuda12x" in result.stderr


def test_the_demo_measures_both_and_shows_the_graph_hazard():
    result = command("demo")
    assert (result.returncode, result.stderr) == (0, "")
    assert ("simulated device" in result.stdout) == bool(allocator.sim.current())
    assert len(re.findall(r"\d ns ", result.stdout)) == 10
    assert "held, busy" in result.stdout
    assert re.search(
        r"CuPy's pool +4,194,304 bytes overwritten *\nallocator +intact", result.stdout
    )


def test_the_doctor_finds_all_well():
    result = command("doctor", *["--sim"] * bool(allocator.sim.current()))
    assert result.returncode == 0, result.stdout
    assert re.search("fast path +on", result.stdout)
    assert result.stdout.count("\nok ") >= 22


@pytest.mark.sim
def test_the_doctor_never_falls_back_to_the_simulator_by_itself():
    result = command("doctor")
    assert (result.returncode, "doctor --sim" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("sabotage", "words"),
    [
        ("allocator_checks.record_stream = lambda *_: None", "MISMATCH a recorded stream delays"),
        ("allocator_checks.on_oom = lambda *_, **__: os._exit(9)", "during 'a callback evicts"),
    ],
)
@pytest.mark.slow
def test_the_doctor_reports_a_mismatch_and_a_crash(tmp_path, sabotage, words):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os\nfrom tests.internals import allocator_checks\n{sabotage}\n"
    )
    result = command("doctor", "--sim", env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    assert (result.returncode, words in result.stdout) == (1, True), result.stdout
    assert "ok       a graph keeps its memory" in result.stdout.partition(words)[2]


def test_the_doctor_prints_as_it_goes_and_names_the_check_that_hangs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nfrom tests.internals import allocator_checks\n"
        "def hanging(): time.sleep(60)\n"
        "allocator_checks.CHECKS.insert(1, hanging)\n"
    )
    env = {**os.environ, "PYTHONPATH": f"{ROOT}:{tmp_path}"}
    arguments = sys.executable, "-m", "allocator", "doctor", "--sim"
    with subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, text=True) as doctor:
        assert "ok       neighbours keep their data\n" in doctor.stdout
        time.sleep(0.3)  # for the next check to begin
        doctor.send_signal(signal.SIGINT)
        assert "stopped during 'hanging': interrupted" in doctor.stdout.read()
    assert doctor.returncode == 1


@pytest.mark.slow
def test_the_doctor_notices_a_legacy_query_that_speaks_only_for_itself(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import allocator.sim\n"
        "def install(original=allocator.sim.install, **options):\n"
        "    (sim := original(**options)).devices[0].legacy_query_covers_others = False\n"
        "    return sim\n"
        "allocator.sim.install = install\n"
    )
    result = command("doctor", "--sim", env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    assert result.stdout.count("MISMATCH a legacy query covers") == 4, result.stdout
