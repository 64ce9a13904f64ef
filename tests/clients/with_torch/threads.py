"""Threads that know nothing of Python allocate beside CuPy. Only the stand-in has them."""

import ctypes
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import allocator
from tests import support
from tests.clients.with_torch.tensors import tensor
from tests.clients.with_torch.tools import (
    attached,  # noqa: F401
    reinstall,
)
from tests.support import MiB, stats

pytestmark = pytest.mark.sim
THREADS = 4


@pytest.fixture
def churn():
    """Two threads share the default stream with CuPy."""
    streams = (ctypes.c_void_p * THREADS)(0, 0, *(torch.cuda.Stream().cuda_stream for _ in "ab"))

    def churn(steps, largest, *, record=False, library=torch._C.library):
        return library.churn(streams, THREADS, steps, largest, record)

    return churn


def test_hits_and_frees_never_take_the_gil(churn, expandable):
    reinstall(expandable=expandable, share_streams=False, release_before_grow=False)
    assert churn(100, 1000) == 0
    hits = stats().hits
    tracemalloc.start()  # which makes Python's own malloc take the GIL
    try:
        assert churn(20_000, 1000, library=torch._C.holding_gil) == 0
    finally:
        tracemalloc.stop()
    assert (stats().hits - hits, stats().allocations) == (THREADS * 20_000, 0)


def test_a_hit_in_a_pool_context_does_not_take_the_gil():
    def hold_the_gil():
        torch._C.library.wait_for_allocating_thread()
        return torch._C.holding_gil.hold_until_allocated()

    with allocator.mempool("named"):
        tensor(512)
    with ThreadPoolExecutor(1) as executor, allocator.mempool("named"):
        held = executor.submit(hold_the_gil)
        torch._C.library.allocate_once_held()
    assert (held.result(), stats("named").hits) == (True, 1)


@pytest.mark.parametrize("history", [False, True])
def test_misses_beside_cupy_neither_hang_nor_corrupt(churn, expandable, history):
    def use_cupy(seed):
        rng, live = random.Random(seed), {}
        while not done.is_set():
            slot = rng.randrange(8)
            if slot in live:
                assert support.stamp_of(live.pop(slot)) == 100 + slot
            with allocator.mempool(rng.choice(["default", "named"])):
                live[slot] = support.stamped(rng.randrange(1, 4 * MiB), 100 + slot)
            support.synchronize()
            rng.choice([allocator.empty_cache, allocator.memory_snapshot, stats, stats])()

    reinstall(expandable=expandable, max_cache=16 * MiB)
    allocator.record_history(history, max_entries=500)
    done = threading.Event()
    with ThreadPoolExecutor(2) as executor:
        users = [executor.submit(use_cupy, seed) for seed in range(2)]
        try:
            failures = churn(150, 3 * MiB, record=True), churn(500 if history else 30_000, 4000)
        finally:
            done.set()
    assert (failures, [user.result() for user in users]) == ((0, 0), [None, None])
    assert stats().allocations == 0


def test_every_thread_gets_its_own_exception(churn, expandable):
    reinstall(expandable=expandable, limit=2 * MiB)
    assert churn(5, 2**40) == THREADS * 5 * 2  # 2 for each failure that is out of memory
    assert stats().ooms == THREADS * 5
