"""Attached libraries in debug mode. Attaching cannot be undone, so each has its own process."""

import importlib.util
import textwrap

import pytest

from tests.clients.test_numba_and_cuda_core import needs_both
from tests.clients.test_torch import python, real, run_cases, stand_in  # noqa: F401
from tests.support import run_on_device

CHECKS = """
from tests.debug.tools import damage, read, write
held = []
address = allocate()
assert read(address, 1000) == {0xFF}
write(address, 1000)
allocator.verify()
write(address + 1000)
assert damage().offset == 1000
free()
allocator.verify()
write(address + 3)
error = damage()
print(error.offset, error.allocated_at.split()[-1], error.freed_at.split()[-1])
"""


def check(name, code):
    prelude = f"allocator.install(debug=True)\nallocator.attach({name!r})\n"
    assert run_on_device(prelude + textwrap.dedent(code) + CHECKS) == "3 allocate free"


def test_torch(python):  # noqa: F811
    run_cases(python, "debugging")


@needs_both
def test_numba():
    code = """
        from numba import cuda
        def allocate():
            held.append(cuda.device_array(1000, "uint8"))
            return held[0].__cuda_array_interface__["data"][0]
        def free():
            held.clear()
    """
    check("numba", code)


@needs_both
def test_cuda_core():
    code = """
        from cuda import core
        (device := core.Device(0)).set_current()
        def allocate():
            held.append(device.allocate(1000, stream=device.default_stream))
            return int(held[0].handle)
        def free():
            held.pop().close()
    """
    check("cuda.core", code)


@pytest.mark.skipif(not importlib.util.find_spec("rmm"), reason="needs rmm")
def test_rmm():
    code = """
        import rmm
        def allocate():
            return rmm.mr.get_per_device_resource(0).allocate(1000)
        def free():
            rmm.mr.get_per_device_resource(0).deallocate(address, 1000)
    """
    check("rmm", code)
