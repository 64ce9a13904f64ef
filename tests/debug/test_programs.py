"""Whole programs in debug mode: the ways to turn it on, the exit, and the generated ones."""

import pytest

import allocator.sim
from tests.support import run_command, run_on_device, run_python

SIMULATE = ["--sim", "8GiB"] * bool(allocator.sim.current())
OVERRUN = """
import atexit, cupy, sys
array = cupy.empty(10, "uint8")
atexit.register((array.data + int(sys.argv[1])).memset_async, 1, 1)
unflushed = open(sys.argv[2], "w")
unflushed.write("kept")
"""


@pytest.mark.parametrize(
    ("flags", "conf", "offset", "status"),
    [(["--debug"], "", 9, 0), (["--debug"], "", 10, 1), ([], "debug:true", 10, 1)],
)
def test_damage_that_is_found_at_exit_fails_the_run(tmp_path, flags, conf, offset, status):
    (script := tmp_path / "job.py").write_text(OVERRUN)
    command = "-m", "allocator", "run", *SIMULATE, *flags, script, offset, tmp_path / "out"
    result = run_command(*command, env={"CUPY_ALLOCATOR_CONF": conf})
    assert result.returncode == status, result.stderr
    assert (f"allocated at {script}:3" in result.stderr) == bool(status)
    assert (tmp_path / "out").read_text() == "kept"


def test_nothing_of_it_is_imported_while_it_is_off():
    code = """
        import sys
        allocator.install()
        cupy.empty(10), allocator.empty_cache()
        try:
            allocator.verify()
        except RuntimeError as error:
            print(error, [name for name in sys.modules if "allocator._debug" in name])
    """
    assert run_on_device(code).endswith("install(debug=True) first []")


@pytest.mark.parametrize("name", ["take_turns", "pools", "graphs", "sharing"])
@pytest.mark.slow
def test_an_example(name):
    result = run_command("-m", "allocator", "run", *SIMULATE, "--debug", f"examples/{name}.py")
    assert result.returncode == 0, result.stderr
    assert "False" not in result.stdout


def test_the_generated_programs_raise_no_alarm_and_stay_right():
    result = run_command("-m", "benchmarks.debug_programs", "--quick")
    assert result.returncode == 0, result.stdout + result.stderr


def test_its_cost_can_be_measured():
    assert "times slower" in run_command("-m", "benchmarks.debug_cost", "--quick").stdout


def test_a_forked_child_checks_nothing():
    result = run_python("""
        import os, sys, allocator.sim
        allocator.sim.install()
        import cupy
        allocator.install(debug=True)
        array = cupy.empty(10)
        if not os.fork():
            del array
            allocator.verify()
            sys.exit()
        sys.exit(os.wait()[1])
    """)
    assert result.returncode == 0, result.stderr
