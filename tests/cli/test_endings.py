"""`run` writes everything however the program ends, and for each of its workers."""

import re
import signal

import pytest

import allocator.sim
from tests.internals import read_trace
from tests.support import MiB

FILES = "--report", "out.html", "--trace", "out.csv.gz"
HOLDING = """
import os, signal, sys, time, cupy
def main():
    x = cupy.empty(500 << 20, "u1")
    {}
main()
"""


def holds_500(result):
    return re.search(r"^default +500.00 MiB", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(0)", 0),
        ("raise KeyError", 1),
        ("signal.raise_signal(signal.SIGINT)", 130),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM),
    ],
    ids=["exit", "exception", "interrupt", "terminate"],
)
def test_what_was_live_at_the_end_is_in_the_summary_and_the_files(run, tmp_path, ending, status):
    source = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + HOLDING
    result = run(source.format(ending), *FILES)
    assert (result.returncode, bool(holds_500(result))) == (status, True), result.stderr
    assert re.search(r"at the end.*\n.*\n +500.00 MiB +1 +program.py:4", result.stderr)
    assert "program.py" in (tmp_path / "out.html").read_text()
    assert list(read_trace(tmp_path / "out.csv.gz").sizes) == [500 * MiB]


def test_sigusr1_writes_the_files_and_the_program_goes_on(run, tmp_path):
    steps = """signal.raise_signal(signal.SIGUSR1)
    while not os.path.exists("out.html"):
        time.sleep(0.01)
    os.rename("out.csv.gz", "early.gz")
    cupy.empty(1 << 20, "u1")"""
    result = run(HOLDING.format(steps), *FILES)
    assert (result.returncode, result.stderr.count("wrote the report")) == (0, 2)
    assert holds_500(result)
    assert [len(read_trace(tmp_path / name)) for name in ("early.gz", "out.csv.gz")] == [1, 4]


def test_the_programs_own_handlers_work_as_they_would_alone(run):
    steps = """def handle(number, frame):
        print(number, previous is signal.getsignal(signal.SIGUSR1), previous.name, flush=True)
        signal.signal(number, signal.SIG_DFL)
    for number in signal.SIGUSR1, signal.SIGTERM:
        previous = signal.signal(number, handle)
        signal.raise_signal(number)
    signal.raise_signal(signal.SIGTERM)"""
    result = run(HOLDING.format(steps))
    assert result.stdout == "10 False SIG_DFL\n15 True SIG_DFL\n"
    assert (result.returncode, result.stderr.count("peak reserved")) == (-signal.SIGTERM, 1)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_each_worker_is_covered_with_files_of_its_own(run, tmp_path, method):
    source = f"""
import multiprocessing, os, cupy
def work(size):
    cupy.empty(size << 20, "u1")
    print(os.getpid(), cupy.get_default_memory_pool().get_limit() >> 20, flush=True)
if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    process = context.Process(target=work, args=[10])
    process.start(), process.join()
    with context.Pool(1) as pool:  # which ends its worker with SIGTERM
        pool.apply(work, [20])
"""
    result = run(source, "--limit", "100MiB", *FILES)
    assert (result.returncode, "no device memory" in result.stderr) == (0, False), result.stderr
    for line, size in zip(result.stdout.splitlines(), [10, 20], strict=True):
        worker, limit = line.split()
        assert (limit, result.stderr.count(f"worker {worker},")) == ("100", 1)
        assert read_trace(tmp_path / f"out.{worker}.csv.gz").peak_live_bytes == size * MiB
        assert (tmp_path / f"out.{worker}.html").exists()


@pytest.mark.parametrize("parents", ["signal.SIG_DFL", "print"])
def test_a_worker_that_sleeps_through_sigterm_still_ends(run, parents):
    """A signal that another thread takes, like an early one, leaves the main thread asleep."""
    source = f"""
import multiprocessing, signal, threading, time
def terminate():
    time.sleep(0.1)
    signal.raise_signal(signal.SIGTERM)
signal.signal(signal.SIGTERM, {parents})
def work():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=terminate).start()
    time.sleep(1000)
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start(), worker.join(30), worker.kill(), print(worker.exitcode)
"""
    assert run(source).stdout == "-15\n"


@pytest.mark.parametrize("ending", ["", "raise SystemExit"])
def test_what_outlives_the_script_can_still_pickle_its_functions(run, ending):
    source = "import atexit, pickle\ndef f():\n    print(bool(pickle.dumps(f)))\natexit.register(f)"
    assert run(f"{source}\n{ending}").stdout == "True\n"


def test_a_child_forked_after_cuda_started_leaves_the_files_alone(run, tmp_path):
    steps = "os.wait() if os.fork() else sys.exit()"
    result = run(HOLDING.format(steps), *FILES, env={"PYTHONWARNINGS": "ignore"})
    assert (result.returncode, result.stderr.count("peak reserved")) == (0, 1)
    assert sorted(path.name for path in tmp_path.glob("*out*")) == ["out.csv.gz", "out.html"]
    assert len(read_trace(tmp_path / "out.csv.gz")) == 2


def test_the_summary_says_when_workspaces_are_estimates(run):
    result = run("import cupy; cupy.sort(cupy.ones(9))")
    assert ("are estimates" in result.stderr) == bool(allocator.sim.current())
