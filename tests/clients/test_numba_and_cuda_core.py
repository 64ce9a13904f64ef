"""Attaching cannot be undone, so the cases in `with_plugins` run in a process of their own."""

import importlib.metadata
import importlib.util
import sys

import pytest
from packaging.version import Version

import allocator
from tests.support import run_command, run_on_device

needs_both = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda")
    or Version(importlib.metadata.version("cuda-core")) < Version("1.3"),
    reason="needs numba-cuda, and cuda-core 1.3",
)


@needs_both
def test_arrays_and_buffers():
    files = [f"tests/clients/with_plugins/{name}.py" for name in ("numba_arrays", "core_buffers")]
    result = run_command("-m", "pytest", "-q", "-p", "no:cacheprovider", *files)
    assert result.returncode == 0, result.stdout + result.stderr


@needs_both
def test_too_late_changes_nothing():
    code = """
        from cuda import core
        from numba import cuda

        def refusal(*names):
            try:
                allocator.attach(*names)
            except RuntimeError as error:
                print(error)

        allocator.install()
        cuda.set_memory_manager(cuda.cudadrv.driver.NumbaCUDAMemoryManager)
        refusal("numba")
        array = cuda.device_array(9)
        refusal("cuda.core", "numba")
        assert type(core.Device().memory_resource).__module__.startswith("cuda.core")
        refusal("cuda.core")
        assert allocator.memory_stats().allocations == 0
    """
    other, numba, core = run_on_device(code).splitlines()
    assert "another memory manager" in other
    assert "too late to attach 'numba'" in numba
    assert "too late to attach 'cuda.core'" in core


@needs_both
def test_attaching_twice_starts_nothing_and_arrays_may_outlive_a_fork_and_the_exit():
    code = """
        import os
        allocator.install()
        allocator.attach("numba", "cuda.core")
        assert not (allocator.sim.current() and sim.started)
        from cuda import core
        from numba import cuda

        stream = cuda.stream()
        kept = [cuda.device_array(9, stream=stream) for _ in range(2)]
        allocator.attach("cuda.core", "numba")
        kept += [core.Device().allocate(9, stream=core.Device().default_stream) for _ in range(2)]
        if not os.fork():
            del kept[0]
            os._exit(0)
        print(os.wait()[1], allocator.memory_stats().allocations)
    """
    assert run_on_device(code, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"}) == "0 4"


@pytest.mark.parametrize("name", ["numba", "cuda.core"])
def test_a_missing_library(name, pool, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(
        ModuleNotFoundError, match=f"cannot attach '{name}', which is not installed"
    ):
        allocator.attach(name)
