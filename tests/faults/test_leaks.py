"""Repeating any operation must hold no more host memory, objects or references."""

import pytest

from tests.support import run_on_device

MEASURE = """
import gc, sys, tracemalloc
from tests.support import *

def held():
    synchronize()
    gc.collect()
    gc.collect()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    ours = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.Filter(False, name) for name in ("*/allocator/sim/*", tracemalloc.__file__)]
    )
    return ours, sum(trace.size for trace in ours.traces)

def assert_flat(name, repeat, times):
    # The smallest object takes 16 bytes, so one leaked each time cannot hide. A cache stops
    # growing in the end, so one flat round is enough.
    for _ in range(3):
        repeat()
    tracemalloc.start()
    growths = []
    before, size = held()
    while len(growths) < 12 and min(growths, default=2**60) >= 16 * times:
        for _ in range(times):
            repeat()
        earlier, (after, now) = before, held()
        growths.append(now - size)
        before, size = after, now
    tracemalloc.stop()
    assert min(growths) < 16 * times, (name, growths, after.compare_to(earlier, "lineno")[:4])
"""


@pytest.mark.slow
def test_operations_leak_nothing(expandable):
    code = f"""
from tests.faults.operations import LIMIT, OPERATIONS, PINNED_LIMIT, Live

allocator.install(limit=LIMIT, expandable={expandable}, pinned=True, pinned_limit=PINNED_LIMIT)
gc.freeze()
for name, operation in OPERATIONS.items():
    def repeat():
        list(operation(live := Live()))
        for step in live.afterwards:
            step()
        live.clear()
        allocator.empty_cache()
    assert_flat(name, repeat, 6)
print(stats().reserved_bytes)
"""
    assert run_on_device(MEASURE + code) == "0"


def test_allocators_threads_and_hits_leak_nothing():
    code = """
def reinstall():
    for expandable in False, True:
        allocator.install(expandable=expandable)
        with allocator.mempool("named"), allocator.capture(pool="graphs"):
            empty(KiB)
        empty(KiB)
        allocator.uninstall()

def on_own_stream():
    with cupy.cuda.Stream.ptds:
        empty(KiB)

reinstall()
gc.freeze()
assert_flat("reinstall", reinstall, 10)
assert_flat("dropped pool", lambda: allocator.CachingPool().malloc(KiB), 10)
pool = allocator.install()
assert_flat("threads", lambda: (in_thread(on_own_stream), allocator.empty_cache()), 10)

block = pool.malloc(KiB)
from tests.internals import device_pools

part = device_pools()[-1]
shared = [block.mem._segment, part, part.core, part.routes]
if getattr(sys, "_is_gil_enabled", lambda: True)():  # Without it, types are not counted exactly.
    shared += type(block), type(block.mem)
before = list(map(sys.getrefcount, shared))
assert_flat("hits", lambda: [pool.malloc(size) for size in (0, 1, KiB)], 2000)
print(list(map(sys.getrefcount, shared)) == before)
"""
    assert run_on_device(MEASURE + code) == "True"
