"""RMM's own CUDA runtime cannot start on the simulator, so these call its resources directly."""

import importlib.util
import textwrap

import pytest

import allocator.sim
from tests.support import run_command, run_on_device

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("rmm"), reason="needs rmm")

PRELUDE = """
import pytest, rmm
from rmm.pylibrmm.stream import Stream
from tests.support import *

def resource(device=0):
    return rmm.mr.get_per_device_resource(device)

def through_rmm(size):
    "It does what rmm_cupy_allocator does, without a DeviceBuffer."
    memory = cupy.cuda.UnownedMemory(resource().allocate(size), size, None, 0)
    return cupy.cuda.MemoryPointer(memory, 0)
"""


def run(code):
    assert run_on_device(f"{PRELUDE}{textwrap.dedent(code)}print('done')") == "done"


def test_rmm_allocates_from_the_pools():
    run("""
        allocator.install(limit=64 * MiB)
        allocator.attach("rmm")
        freed = empty(8 * MiB).data.ptr
        counting = rmm.mr.StatisticsResourceAdaptor(resource())
        assert counting.allocate(8 * MiB) == freed
        assert stats().allocated_bytes == counting.allocation_counts.current_bytes == 8 * MiB
        counting.deallocate(freed, 8 * MiB)
        assert empty(8 * MiB).data.ptr == freed
        resource().deallocate(resource().allocate(0), 0)

        with allocator.mempool("a"):
            resource().allocate(512)
        assert stats("a").allocated_bytes == 512
        last = runtime.getDeviceCount() - 1
        assert runtime.pointerGetAttributes(resource(last).allocate(512)).device == last
        with pytest.raises(MemoryError, match="limit"):
            resource().allocate(65 * MiB)

        # A buffer that is freed on another stream waits for that stream.
        own, other = new_stream(), new_stream()
        address = resource().allocate(4 * MiB, Stream(own))
        with stalled(other):
            runtime.memsetAsync(address, 1, 4 * MiB, other.ptr)
            resource().deallocate(address, 4 * MiB, Stream(other))
            assert resource().allocate(4 * MiB, Stream(own)) != address
        synchronize()

        cupy.cuda.set_allocator(through_rmm)
        before = stats().allocated_bytes
        assert stamp_of(stamped(16 * MiB, 5)) == 5
        assert stats().allocated_bytes == before + 16 * MiB
    """)


def test_a_loop_and_another_resource_are_refused():
    run("""
        from rmm.allocators.cupy import rmm_cupy_allocator

        allocator.install(allocator=rmm_cupy_allocator)
        with pytest.raises(RuntimeError, match="take their memory from RMM"):
            allocator.attach("rmm")
        allocator.uninstall()

        cupy.cuda.set_allocator(rmm_cupy_allocator)
        allocator.install()
        plain = resource()
        rmm.mr.set_per_device_resource(0, rmm.mr.LimitingResourceAdaptor(plain, 1))
        with pytest.raises(RuntimeError, match="too late.*LimitingResourceAdaptor"):
            allocator.attach("rmm")
        rmm.mr.set_per_device_resource(0, plain)
        allocator.attach("rmm")
        assert stamp_of(stamped(MiB, 5)) == 5
        allocator.uninstall()

        allocator.install(allocator=through_rmm)
        for allocate in empty, resource().allocate:
            with pytest.raises(RuntimeError, match="take their memory from RMM"):
                allocate(MiB)
    """)


def test_the_example():
    simulate = ["--sim", "8GiB"] * bool(allocator.sim.current())
    result = run_command("-m", "allocator", "run", *simulate, "examples/with_rmm.py")
    assert "CuPy's memory: True" in result.stdout, result.stderr
