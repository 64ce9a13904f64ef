"""What programs have come to expect of CuPy's pool, though it promises none of it."""

import cupy
import cupyx
import pytest
from cuda.bindings import driver

from tests.support import MiB, empty, in_thread, needs_two_devices, new_stream, run_on_device


def test_no_bytes_are_plain_memory(any_pool):
    for _ in "a miss", "a hit":
        for memory in cupy.cuda.alloc(0).mem, cupy.empty(0).data.mem:
            assert (type(memory), memory.ptr, memory.size) == (cupy.cuda.Memory, 0, 0)


@pytest.mark.parametrize("size", [512, 64 * MiB], ids=["hit", "miss"])
def test_a_threads_first_array_leaves_it_a_context(any_pool, size):
    def fill():
        array = empty(size)
        return driver.cuMemsetD8(array.data.ptr, 1, 512)[0]

    empty(512)
    assert in_thread(fill) == driver.CUresult.CUDA_SUCCESS


@needs_two_devices
@pytest.mark.parametrize("device", [0, 1])
def test_the_first_array_of_a_process_makes_a_context_on_its_device_only(expandable, device):
    code = f"""
        from cuda.bindings import driver
        allocator.install(expandable={expandable})
        if {device}:
            cupy.cuda.Device({device}).use()
        array = cupy.empty(9)
        print(int(driver.cuCtxGetDevice()[1]), driver.cuDevicePrimaryCtxGetState({1 - device})[2])
    """
    assert run_on_device(code) == f"{device} 0"


def test_a_graph_keeps_its_pinned_source_after_a_plain_install(any_pool):
    runtime, source = cupy.cuda.runtime, cupyx.zeros_pinned(MiB, "uint8")
    with new_stream() as stream:
        target = empty(MiB)
        stream.begin_capture()
        runtime.memcpyAsync(
            target.data.ptr, source.ctypes.data, MiB, runtime.memcpyHostToDevice, stream.ptr
        )
        graph = stream.end_capture()
        del source
        cupyx.empty_pinned(MiB, "uint8")[:] = 9
        graph.launch(stream)
        assert not target.get().any()
