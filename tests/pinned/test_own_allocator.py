"""A pinned allocator that the program has set is left alone."""

import cupy
import pytest

import allocator
from tests.support import MiB, run_on_device, stats

set_allocator, pinned = cupy.cuda.set_pinned_memory_allocator, cupy.cuda.alloc_pinned_memory
SIZE = 3 * MiB


@pytest.fixture(params=["none", "pool", "function"])
def own(request):
    """Gives a function that sets the allocator, and one that says whether that is in use."""
    default, pool, sizes = cupy.get_default_pinned_memory_pool(), cupy.cuda.PinnedMemoryPool(), []

    def function(size):
        sizes.append(size)
        return default.malloc(size)

    def is_in_use():
        sizes.clear()
        memory = pinned(SIZE).mem
        if request.param == "none":
            return type(memory) is cupy.cuda.PinnedMemory
        return memory.pool() is pool if request.param == "pool" else sizes == [SIZE]

    chosen = {"none": None, "pool": pool.malloc, "function": function}[request.param]
    yield lambda: set_allocator(chosen), is_in_use
    set_allocator(default.malloc)
    default.free_all_blocks()


@pytest.mark.parametrize("when", ["before", "after"])
def test_installing_and_uninstalling_leave_it_in_place(own, when):
    (set_own, is_in_use), cupys = own, cupy.get_default_pinned_memory_pool()
    saved = cupys.malloc  # A program may keep it, to put it back later.
    if when == "after":
        allocator.install()
    set_own()
    allocator.install()
    assert is_in_use()
    assert stats(device="host").peak_reserved_bytes == 0
    allocator.uninstall()
    assert is_in_use()
    assert cupy.get_default_pinned_memory_pool() is cupys is saved.__self__


def test_cupys_default_is_replaced_once_it_has_been_put_back(own):
    own[0]()
    set_allocator(cupy.get_default_pinned_memory_pool().malloc)
    allocator.install()
    assert pinned(SIZE).size() == stats(device="host").reserved_bytes == SIZE


def test_finding_out_neither_calls_it_nor_starts_cuda(sim):
    code = """
        import gc
        gc.freeze()
        cupys = cupy.get_default_pinned_memory_pool()
        allocator.install()
        print(cupy.get_default_pinned_memory_pool() is cupys)
        cupy.cuda.set_pinned_memory_allocator(print)
        allocator.uninstall(), allocator.install()
        print(cupy.get_default_pinned_memory_pool() is cupys, sim.started)
    """
    assert run_on_device(code).split() == ["False", "True", "False"]


def test_uninstalling_unwraps_the_copies():
    before = cupy.ndarray.get, cupy.ndarray.set
    allocator.install()
    assert cupy.ndarray.set.__doc__ == before[1].__doc__
    allocator.uninstall()
    assert (cupy.ndarray.get, cupy.ndarray.set) == before
