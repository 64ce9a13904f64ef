import pytest

import allocator.sim
from tests.internals import read_trace
from tests.support import MiB, run_command


@pytest.mark.parametrize("flags", [(), ("-m", "program")])
def test_the_program_gets_its_arguments_and_its_own_stdout(run, flags):
    source = "import sys, cupy\nx = cupy.empty(30 << 20, 'u1')\nprint(__name__, sys.argv[1:])"
    arguments = ["--limit", "3", "--expandable", "true", "-m", "x"]
    result = run(source, *flags, arguments=arguments)
    assert (result.returncode, result.stdout) == (0, f"__main__ {arguments}\n")
    assert "30.00 MiB" in result.stderr
    assert ("simulated" in result.stderr) == bool(allocator.sim.current())


def test_the_exit_status_is_the_programs(run):
    assert run("raise SystemExit(7)").returncode == 7
    result = run("def f():\n    raise KeyError('mine')\nf()")
    assert result.returncode == 1
    assert "KeyError: 'mine'" in result.stderr
    assert "runpy" not in result.stderr


def test_code_outranks_flags_which_outrank_the_variable(run):
    source = """
import allocator
print(allocator.install(max_fragments=3) is allocator.install())
settings = allocator.memory_snapshot()["allocator_settings"]
print(*(settings[name] for name in ("max_fragments", "max_cache", "expandable", "share_streams")))
"""
    flags = "--max-fragments=2", "--max-cache", "2 gb", "--expandable"
    env = {"CUPY_ALLOCATOR_CONF": "max_fragments:1,max_cache:1,share_streams:0"}
    assert run(source, *flags, env=env).stdout == "True\n3 2000000000 True False\n"


def test_the_kind_of_memory_in_code_replaces_that_of_a_flag(run):
    source = """
import allocator
allocator.install(expandable=True)
print(allocator.memory_snapshot()["allocator_settings"]["expandable"])
"""
    assert run(source, "--managed").stdout == "True\n"


def test_the_report_is_written_when_the_program_dies_of_out_of_memory(run, tmp_path):
    source = """
import allocator, cupy
def hoard():
    with allocator.mempool("[red]\\x1b[2J"):
        return [cupy.empty(300 << 20, "u1") for _ in range(9)]
hoard()
"""
    result = run(source, "--report", "out.html")
    assert result.returncode == 1
    assert "What would help" in result.stderr
    assert "[red]\\x1b[2J" in result.stderr
    assert "\x1b" not in result.stderr
    assert "hoard" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize("name", ["trace.csv", "trace.csv.xz"])
def test_a_recorded_trace_covers_all_threads_and_reads_back(run, tmp_path, name):
    source = """
import os, threading, cupy
os.chdir("/")
kept = cupy.empty(1 << 20, "u1")
def work():
    with cupy.cuda.Stream():
        cupy.empty(5 << 20, "u1")
threading.Thread(target=work).start()
"""
    assert run(source, "--trace", name).returncode == 0
    trace = read_trace(tmp_path / name)
    assert (list(trace.sizes), list(trace.streams)) == ([MiB, 5 * MiB, -1], [0, 1, 1])


def test_it_warns_if_the_program_replaces_the_allocator(run):
    assert "replaced the allocator" in run("import cupy; cupy.cuda.set_allocator(None)").stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--limit", "lots"], "limit must be"),
        (["--conf=expandable:maybe"], "expandable must be true or false"),
        (["--sim", "80%"], "--sim must be"),
        (["--report", "missing/out.html"], "there is no directory"),
        (["--trace", "program.py"], "would be overwritten"),
        (["absent.py"], "absent.py: no such file"),
    ],
)
def test_bad_input_gets_one_line_before_the_program_runs(run, flags, words):
    result = run("print('ran')", *flags)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr


@pytest.mark.sim
def test_without_a_gpu_it_points_to_the_simulator(tmp_path):
    (tmp_path / "program.py").write_text("import cupy; cupy.empty(1)")
    result = run_command("-m", "allocator", "run", tmp_path / "program.py")
    assert result.returncode != 0
    assert "--sim" in result.stderr
