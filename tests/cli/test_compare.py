"""`python -m allocator compare`. Each comparison starts four processes, so it checks much."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.cli.conftest import DEVICE
from tests.support import ROOT, MiB

_PRELUDE = """
import os, sys, cupy
def grow():
    for size in 20, 40, 60, 80:
        cupy.empty(size << 20, "uint8")
"""


@pytest.fixture
def start(tmp_path):
    def start(source, *flags, device=DEVICE, target=("program.py",), stdin=subprocess.PIPE):
        (tmp_path / "program.py").write_text(_PRELUDE + textwrap.dedent(source))
        return subprocess.Popen(
            [sys.executable, "-m", "allocator", "compare", *device, *flags, *target],
            env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"},
            cwd=tmp_path,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


@pytest.fixture
def compare(start):
    def compare(source, *flags, text=None, **keywords):
        process = start(source, "--json", *flags, **keywords)
        out, errors = process.communicate(text)
        assert process.returncode == 0, errors
        found = json.loads(out)
        columns = {name: [row[name] for row in found["results"]] for name in found["results"][0]}
        held = [size / MiB for size in columns["peak_reserved_bytes"]]
        return found | columns | {"held": held, "stderr": errors}

    return compare


def test_a_noisy_program_that_reads_a_pipe_and_installs_for_itself(compare):
    found = compare(
        """
        import allocator
        allocator.install(expandable=True)
        os.write(1, f"read {len(sys.stdin.read())} with {sys.argv[1:]}".encode())
        grow()
        allocator.uninstall()
        """,
        text="x" * 200_000,
        target=["-m", "program", "--json"],
    )
    assert found["allocator"] == ["cupy", "default", "expandable"]
    assert found["held"] == [200, 80, 80]
    assert found["peak_allocated_bytes"] == [80 * MiB] * 3
    assert found["driver_calls"][:2] == [8, 8]
    assert found["stderr"].count("read 200000 with ['--json']") == 3
    assert found["advice"].startswith("Use allocator.install(): it held 120.00 MiB (60%) less")


def test_a_killed_program_keeps_its_figures_and_rereads_a_file(compare, tmp_path):
    (tmp_path / "input").write_text("3")
    with (tmp_path / "input").open() as file:
        source = "x = cupy.empty(int(input()) << 20, 'uint8'); os.kill(os.getpid(), 9)"
        found = compare(source, stdin=file)
    assert found["exit_status"] == [-signal.SIGKILL] * 3
    assert found["held"] == [4, 4, 4]  # The driver rounds for CuPy's pool too.
    assert found["advice"].startswith("No advice")


def test_the_table_of_a_program_with_no_arrays_beside_a_pipe_that_never_ends(start):
    reading, writing = os.pipe()
    out, _ = start("sys.exit()", stdin=reading).communicate()
    os.close(reading)
    os.close(writing)
    assert all(title in out for title in ("peak held", "peak live", "install(expandable=True)"))
    assert out.splitlines()[-1].startswith("Keep CuPy's pool: no run took any device memory")


def test_a_limit_binds_all_three(compare):
    source = """
        cupy.empty(100 << 20, "uint8")
        kept = cupy.empty(512, "uint8")  # It pins the cached chunk of CuPy's pool.
        cupy.empty(120 << 20, "uint8")
    """
    found = compare(source, "--limit", "150MiB")
    assert (found["exit_status"], found["ooms"]) == ([1, 0, 0], [1, 0, 0])
    assert "CuPy's pool ran out of memory" in found["advice"]


@pytest.mark.sim
def test_threads_on_two_devices(compare, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import allocator.sim; allocator.sim.install('128MiB', devices=2)"
    )
    source = """
        import threading
        def work(device):
            with cupy.cuda.Device(device):
                grow()
        for device in 0, 1:
            threading.Thread(target=work, args=[device]).start()
    """
    found = compare(source, device=[])
    assert found["held"] == [240, 160, 160]
    assert found["peak_allocated_bytes"] == [160 * MiB] * 3
    assert found["waits"][0] == 2


def test_workers_are_counted(compare):
    found = compare("""
        import multiprocessing
        if __name__ == "__main__":
            for method in "fork", "spawn":
                worker = multiprocessing.get_context(method).Process(target=grow)
                worker.start()
                worker.join()
    """)
    assert found["held"] == [400, 160, 160]


def test_a_programs_own_pool_gets_no_advice(compare):
    found = compare("cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc); grow()")
    assert "an allocator of its own" in found["advice"]


def test_terminating_it_ends_the_run(start):
    process = start("print(os.getpid(), flush=True); import time; time.sleep(100)")
    child = int(next(line for line in process.stderr if line.strip().isdigit()))
    process.terminate()
    assert process.communicate()[0] == ""
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


@pytest.mark.parametrize("flags", [["--expandable"], ["--limit", "lots"], ["missing.py"]])
def test_bad_input(start, flags):
    process = start("", *flags)
    out, errors = process.communicate()
    assert (process.returncode, out, errors.count("\n")) == (2, "", 1)
