"""Attaching PyTorch cannot be undone, so the cases in `with_torch` run in a process of their own.

They run against a stand-in, and against the real one in the interpreter that `TORCH_PYTHON` names.
"""

import os
import subprocess
import textwrap
from functools import partial

import pytest

import allocator.sim
from benchmarks import torch_peer
from tests.support import ROOT, run_command

HERE = ROOT / "tests/clients"
SIMULATE = ["--sim", "1GiB"] * bool(allocator.sim.current())


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    library = tmp_path_factory.mktemp("stand_in") / "caller.so"
    without_sanitizer = {**os.environ, "LD_PRELOAD": ""}
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", *os.environ.get("CFLAGS", "").split()]
    subprocess.run(
        ["c++", *flags, HERE / "stand_in/caller.cpp", "-o", library],
        check=True,
        env=without_sanitizer,
    )
    env = {"STAND_IN_LIBRARY": str(library), "PYTHONPATH": f"{ROOT}:{HERE / 'stand_in'}"}
    return partial(run_command, env=env)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    python = os.environ.get("TORCH_PYTHON")
    probe = "import cupy, hypothesis, pytest, rich, torch; assert torch.version.cuda"
    if not python or run_command("-c", probe, python=python).returncode:
        pytest.skip(
            "needs TORCH_PYTHON: a CUDA build of PyTorch, CuPy, rich, pytest and hypothesis"
        )
    folder = tmp_path_factory.mktemp("runtime")
    env = {"LD_PRELOAD": str(torch_peer.build_simulated_runtime(folder))} if SIMULATE else {}
    return partial(run_command, env=env, python=python)


@pytest.fixture(params=["stand_in", "real"])
def python(request):
    return request.getfixturevalue(request.param)


def run_cases(python, *names):
    files = [HERE / f"with_torch/{name}.py" for name in names]
    # A sanitizer writes its report straight to the descriptor.
    result = python("-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider", *files)
    assert result.returncode == 0, result.stdout + result.stderr


def test_pools_streams_and_graphs(python):
    run_cases(python, "pools", "streams", "graphs")


def test_graphs_when_it_is_not_attached(real):
    run_cases(real, "unattached")


def test_native_threads(stand_in):
    run_cases(stand_in, "threads")


@pytest.mark.gpu
def test_training_graphs_and_dlpack(real):
    run_cases(real, "kernels")


def test_run_attaches_it_and_exits_with_tensors_alive(python, tmp_path):
    program = """
        import threading, torch, allocator

        def tensor(size, empty=torch.empty, dtype=torch.uint8):
            return empty(size, dtype=dtype, device="cuda")

        class Late:
            def __del__(self, tensor=tensor):
                print("at exit:", tensor(512).nbytes, tensor(16 << 20).nbytes)

        allocator.install(max_wait=0)  # which replaces the launcher's
        late, kept, local = Late(), tensor(6 << 20), threading.local()
        local.recorded = tensor(512)
        local.recorded.record_stream(torch.cuda.Stream())
    """
    (script := tmp_path / "script.py").write_text(textwrap.dedent(program))
    result = python("-m", "allocator", "run", *SIMULATE, "--attach", "torch", script)
    assert (result.returncode, result.stdout) == (0, "at exit: 512 16777216\n"), result.stderr
    assert "6.00 MiB" in result.stderr
    assert "Error" not in result.stderr


def test_it_refuses_when_it_is_too_late_or_there_is_no_cuda(python, tmp_path):
    program = """
        import torch, allocator

        def attempt():
            try:
                allocator.attach("torch")
            except RuntimeError as error:
                print(error, torch.cuda.get_allocator_backend())

        torch.version.cuda, version = None, torch.version.cuda
        attempt()
        torch.version.cuda = version
        torch.empty(512, dtype=torch.uint8, device="cuda")
        attempt()
    """
    (script := tmp_path / "script.py").write_text(textwrap.dedent(program))
    result = python("-m", "allocator", "run", *SIMULATE, script)
    without_cuda, too_late = result.stdout.splitlines()
    assert without_cuda.endswith("has no CUDA native")
    assert too_late.startswith("it is too late")
    assert too_late.endswith("native")


@pytest.mark.sim
@pytest.mark.parametrize("switch", ["supports_peer_access = False", "max_peers = 1"])
def test_expandable_tensors_move_between_devices_that_were_given_no_access(real, switch):
    program = f"""
        import allocator, allocator.sim
        sim = allocator.sim.install(devices=3, strict=True)
        for device in sim.devices:
            device.{switch}
        import torch
        allocator.install(expandable=True)
        allocator.attach("torch")
        here = torch.tensor([1, 2, 3]).cuda()
        there = here.to("cuda:1")
        print(there.tolist(), there.to("cuda:0").tolist(), sim.violations)
    """
    result = real("-c", textwrap.dedent(program))
    assert result.stdout == "[1, 2, 3] [1, 2, 3] []\n", result.stderr


def test_the_example_and_the_benchmark(real):
    result = real("-m", "allocator", "run", *SIMULATE, "examples/with_torch.py")
    assert "peak at 80 MiB.\nCUDA out of memory" in result.stdout, result.stderr
    result = real("-m", "benchmarks.torch_speed", "--quick")
    assert "inside a named pool" in result.stdout, result.stderr


def test_run_names_an_unknown_library():
    result = run_command("-m", "allocator", "run", *SIMULATE, "--attach", "torch,jax", "-m", "this")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "cannot attach 'jax'" in result.stderr
