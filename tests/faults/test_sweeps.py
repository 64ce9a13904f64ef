"""Each kind of fault, at the points of each operation in turn.

The numerous kinds take a seeded sample. FAULT_POINTS=10000 strikes every point, in some minutes.
"""

import os
import shutil

import pytest

from tests.support import run_on_device

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
EVERY_POINT = 10_000


def sweep(kind, points):
    """How many of the strikes raised."""
    points = int(os.environ.get("FAULT_POINTS", points))
    code = f"from tests.faults.sweep import sweep\nprint(sweep({kind!r}, {points}), flush=True)"
    if kind == "driver interrupted":
        # From 3.14, Python dies of SIGINT at exit if one of CuPy's destructors has reported one.
        code += "\nimport os; os._exit(0)"
    return int(run_on_device(code))


@pytest.mark.sim
@pytest.mark.parametrize(
    ("kind", "points"),
    [
        ("driver out of memory", EVERY_POINT),
        ("driver interrupted", 3),
        ("sticky error", 3),
    ],
)
@pytest.mark.slow
def test_driver_call_fails(kind, points):
    assert sweep(kind, points) > 30


def test_interrupt():
    assert sweep("interrupt", 6) > 100


@pytest.mark.parametrize("kind", ["finalizer that allocates", "finalizer that releases"])
@pytest.mark.slow
def test_finalizer_runs(kind):
    assert sweep(kind, 4) == 0


@needs_compiler
def test_host_allocation_fails():
    assert sweep("host memory", 7) > 100


@needs_compiler
def test_heap_runs_out_of_nodes():
    code = """
        from tests.faults.checks import assert_sound
        from tests.faults.faults import HostFault
        from tests.support import *

        fault = HostFault()
        for expandable in False, True:
            pool = allocator.install(expandable=expandable)
            other, blocks = new_stream(), [None] * 2000
            with other:
                pool.malloc(4 * MiB)
            pool.malloc(512), stats()
            fault.arm(0, 10**6, 32 * KiB)  # Only a slab of nodes is this large.
            with pytest.raises(MemoryError):
                for index in range(len(blocks)):
                    blocks[index] = pool.malloc(512)
            for size in 512, 3 * MiB, 50 * MiB:  # a split, a loan and new memory
                with pytest.raises(MemoryError):
                    pool.malloc(size)
                assert_sound()
            fault.disarm()
            print(stamp_of(stamped(50 * MiB, 1)), stats().allocations == index)
            del blocks
            allocator.empty_cache()
            print(stats().reserved_bytes)
            allocator.uninstall()
    """
    assert run_on_device(code).split() == ["1", "True", "0"] * 2


@pytest.mark.sim
def test_dead_device_is_not_taken_for_a_full_one():
    code = """
        from tests.support import *

        allocator.install()
        allocator.on_oom(lambda: print("called back"))
        live = stamped(KiB, 1)
        sim.fail("cudaMalloc", 700)
        for attempt in (lambda: empty(4 * MiB), lambda: empty(4 * MiB), allocator.empty_cache):
            empty(KiB)
            try:
                attempt()
            except cupy.cuda.runtime.CUDARuntimeError as error:
                print(error.status)
            live = None
        print(stats().ooms, stats().allocations)
    """
    assert run_on_device(code).split() == ["700", "700", "700", "0", "0"]
