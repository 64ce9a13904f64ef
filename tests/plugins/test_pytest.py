"""The plugin, loaded through the entry point that pyproject.toml declares."""

import re
import tomllib

import pytest

import allocator.sim
from tests.support import ROOT, run_command

DEVICE = ["--gpu-sim", "1GiB"] * bool(allocator.sim.current())

LIMITED = """\
import cupy, pytest, allocator
kept = []
def array(mebibytes):
    return cupy.empty(mebibytes << 20, "u1")

@pytest.fixture
def data():
    return [array(300)]

@pytest.mark.limit_gpu_memory("150MiB")
def test_within(data):
    array(150), allocator.install()

@pytest.mark.limit_gpu_memory(size="150MiB")
class TestOver:
    def test_over(self):
        first = cupy.empty(100 << 20, "u1")
        second = cupy.empty(60 << 20, "u1")

@pytest.mark.limit_gpu_leaks
def test_tight():
    cycle = [cupy.fft.fft(cupy.ones(4096, "complex64"))]
    cycle.append(cycle)

@pytest.fixture
def installed():
    yield allocator.install(expandable=True)
    allocator.uninstall()

@pytest.mark.limit_gpu_leaks("1MiB")
def test_leaky(installed, data):
    data.clear()
    kept.append(cupy.empty(2 << 20, "u1"))

@pytest.mark.limit_gpu_memory(0)
def test_broken():
    assert array(1) is None, "its own error"

@pytest.mark.xfail(strict=True)
@pytest.mark.limit_gpu_memory(0)
def test_known():
    array(1)

@pytest.mark.limit_gpu_memory("lots")
def test_bad_size(): ...

@pytest.mark.limit_gpu_memory
def test_no_size(): ...

def test_nothing_is_left_on():
    assert not allocator.is_installed()
    allocator.install()
    with pytest.raises(RuntimeError, match="needs history"):
        allocator.holders()

@pytest.mark.limit_gpu_memory("1GiB")
def test_displaced():
    cupy.cuda.set_allocator(None)
"""


@pytest.fixture(scope="module")
def run_pytest(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["pytest11"].items()
    (info := site / "checkout-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: checkout\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")

    def run(source, *flags, conftest=""):
        folder = tmp_path_factory.mktemp("project")
        (folder / "test_it.py").write_text(source)
        (folder / "conftest.py").write_text(conftest)
        flags = "--strict-markers", "-W", "error", "-v", "-p", "no:hypothesispytest", *flags
        flags += "-W", "ignore:`NBitBase` is deprecated"  # as CuPy 14.3 is imported
        return run_command("-m", "pytest", *flags, cwd=folder, env={"PYTHONPATH": f"{site}:{ROOT}"})

    return run


@pytest.fixture(scope="module")
def limited(run_pytest):
    return run_pytest(LIMITED, *DEVICE, conftest="import cupy").stdout


def test_only_the_tests_that_break_a_limit_fail(limited):
    outcomes = dict(re.findall(r"::test_(\w+) (PASSED|FAILED|XFAIL|ERROR)", limited))
    failing = "over", "leaky", "broken", "bad_size", "no_size", "displaced"
    passing = "within", "tight", "nothing_is_left_on"
    assert outcomes == (
        dict.fromkeys(failing, "FAILED") | dict.fromkeys(passing, "PASSED") | {"known": "XFAIL"}
    ), limited


@pytest.mark.parametrize(
    "pattern",
    [
        r"peaked at 160.00 MiB on .*device 0, which is 10.00 MiB over its limit of 150.00 MiB",
        r"100.00 MiB +1 +test_it.py:17 .*\n +60.00 MiB +1 +test_it.py:18",
        r"left 2.00 MiB .*\n.*\n.*\n +2.00 MiB +1 +test_it.py:33",
        "AssertionError: its own error",
        "the size in limit_gpu_memory must be",
        "limit_gpu_memory takes one size",
        "cannot be measured",
    ],
)
def test_a_failure_names_its_cause(limited, pattern):
    assert re.search(pattern, limited), limited


def test_unused_it_imports_nothing_else(run_pytest):
    source = """
import sys
def test_it():
    ours = {name for name in sys.modules if name.startswith(("allocator", "cupy", "rich"))}
    assert ours == {"allocator", "allocator._plugins", "allocator._plugins.pytest"}
"""
    result = run_pytest(source)
    assert result.returncode == 0, result.stdout


def test_a_bad_device_size_gets_one_line(run_pytest):
    result = run_pytest("", "--gpu-sim", "80%")
    assert (result.returncode, result.stderr.strip().count("\n")) == (4, 0)
    assert "--gpu-sim: the size must be" in result.stderr


@pytest.mark.sim
def test_without_a_gpu_a_marker_points_to_the_flag(run_pytest):
    result = run_pytest("import pytest\n@pytest.mark.limit_gpu_leaks\ndef test_it(): ...")
    assert (result.returncode, "needs a GPU, or --gpu-sim" in result.stdout) == (1, True)


def test_xdists_workers_get_the_simulated_device(run_pytest):
    pytest.importorskip("xdist")
    source = "import cupy\ndef test_it():\n    assert cupy.cuda.Device().mem_info[1] == 3 << 30"
    result = run_pytest(source, "--gpu-sim", "3GiB", "-n", "1")
    assert (result.returncode, "simulated device of 3GiB" in result.stdout) == (0, True)


DAMAGING = """\
import cupy, pytest, allocator
kept = cupy.empty(10, "u1")
def overrun(array):
    (array.data + array.nbytes).memset_async(1, 1)

@pytest.fixture
def bad_teardown():
    yield
    overrun(kept)

def test_overrun():
    overrun(kept)
def test_innocent(): ...
def test_own_options():
    allocator.install(expandable=True)
    overrun(cupy.empty(5, "u1"))
    allocator.uninstall()
def test_fails_anyway():
    overrun(cupy.empty(6, "u1"))
    assert 0, "its own error"
def test_fixture(bad_teardown): ...
@pytest.mark.limit_gpu_leaks
def test_last():
    cupy.empty(5)
"""


def test_gpu_debug_blames_the_test_that_did_the_damage(run_pytest):
    printed = run_pytest(DAMAGING, *DEVICE, "--gpu-debug").stdout
    assert re.findall(r"::test_(\w+) (?:FAILED|ERROR)", printed) == [
        *("overrun", "own_options", "fails_anyway", "fixture")
    ]
    for words in "test_it.py:2 in <module>", "its own error", "an array of 6 bytes":
        assert words in printed
