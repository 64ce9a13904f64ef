import asyncio
import contextvars
import gc
import itertools

import cupy
import pytest

import allocator
from tests.support import (
    GiB,
    MiB,
    empty,
    in_thread,
    in_threads,
    needs_two_devices,
    stamp_of,
    stamped,
    stats,
)

pytestmark = pytest.mark.usefixtures("pool")


def owner(array):
    for segment in allocator.memory_snapshot()["segments"]:
        if 0 <= array.data.ptr - segment["address"] < segment["total_size"]:
            return segment["pool_name"]
    return None


def new_owner():
    return owner(empty(4 * MiB))


def test_the_innermost_context_wins_and_an_exception_unwinds_them():
    arrays = []

    def nest():
        with allocator.mempool("A"):
            arrays.append(stamped(4 * MiB, 0))
            with allocator.mempool("B"):
                arrays.append(stamped(4 * MiB, 1))
                with allocator.mempool("A"), allocator.mempool("A"):
                    arrays.append(stamped(4 * MiB, 2))
                    raise KeyError

    with pytest.raises(KeyError):
        nest()
    arrays.append(stamped(4 * MiB, 3))
    assert list(map(owner, arrays)) == ["A", "B", "A", "default"]
    assert list(map(stamp_of, arrays)) == [0, 1, 2, 3]


def test_a_name_gives_the_same_pool_until_it_is_closed():
    first = allocator.mempool("a", limit="1GiB")
    assert allocator.mempool("a") is allocator.mempool("a", limit=GiB) is first
    assert allocator.pools() == {"a": first}
    with pytest.raises(ValueError, match="'a' already exists with limit=1073741824, not 1024"):
        allocator.mempool("a", limit=1024)
    first.close()
    first.close()
    assert allocator.pools() == {}
    assert allocator.mempool("a", limit=1024) is not first


@pytest.mark.parametrize(("name", "error"), [("", ValueError), (None, TypeError), (3, TypeError)])
def test_a_name_is_text(name, error):
    with pytest.raises(error, match="a pool's name"):
        allocator.mempool(name)


def test_a_closed_pool_refuses_everything():
    named = allocator.mempool("a")
    kept = named.malloc(100)
    named.close()
    uses = [named.__enter__, named.stats, named.trim, named.used_bytes, named.get_limit]
    for use in (
        *uses,
        lambda: named.malloc(100),
        lambda: allocator.capture(pool=named).__enter__(),
    ):
        with pytest.raises(RuntimeError, match="the pool 'a' is closed"):
            use()
    assert stats().allocated_bytes == kept.mem.size


def test_an_open_pool_and_the_default_one_cannot_be_closed():
    with allocator.mempool("a") as named, pytest.raises(RuntimeError, match="has it open"):
        named.close()
    with pytest.raises(RuntimeError, match="default pool cannot be closed"):
        allocator.mempool("default").close()


def test_pools_need_the_allocator_installed():
    named = allocator.mempool("a")
    allocator.uninstall()
    for use in named.__enter__, lambda: allocator.mempool("b"), allocator.capture:
        with pytest.raises(RuntimeError, match="not installed"):
            use()


def test_a_pool_decorates_functions_and_coroutines():
    @allocator.mempool("a")
    def function(depth):
        return [new_owner(), *(function(depth - 1) if depth else [])]

    @allocator.mempool("b")
    async def coroutine():
        await asyncio.sleep(0)
        return new_owner()

    assert (function(1), asyncio.run(coroutine()), new_owner()) == (["a", "a"], "b", "default")
    with pytest.raises(TypeError, match="generator"):
        allocator.mempool("a")(lambda: (yield))


def test_a_context_does_not_catch_other_threads():
    with allocator.mempool("A"):
        assert in_thread(new_owner) == "default"
        assert in_thread(contextvars.copy_context().run, new_owner) == "default"


@pytest.mark.parametrize("names", ["AA", "AB"])
def test_threads_can_be_in_pools_together(names):
    def work(index, barrier):
        with allocator.mempool(names[index]):
            barrier.wait()
            array = stamped(4 * MiB, index)
            barrier.wait()
            return owner(array), stamp_of(array)

    assert in_threads(2, work) == [(names[0], 0), (names[1], 1)]


def test_a_context_covers_tasks_started_inside_it_and_only_until_it_ends():
    async def report(*events):
        owners = []
        for event in events:
            await event.wait()
            owners.append(new_owner())
        return owners

    async def main():
        inside, after = asyncio.Event(), asyncio.Event()
        unrelated = asyncio.create_task(report(inside))
        with allocator.mempool("a"):
            child = asyncio.create_task(report(inside, after))
            inside.set()
            await unrelated
        after.set()
        return await unrelated, await child

    assert asyncio.run(main()) == (["default"], ["a", "default"])


def test_generators_may_leave_contexts_out_of_order():
    def inside(name):
        with allocator.mempool(name):
            yield

    first, second = inside("a"), inside("b")
    next(first), next(second)
    first.close()
    assert new_owner() == "b"
    in_thread(second.close)
    assert new_owner() == "default"


def test_a_pools_own_malloc_ignores_the_context():
    named = allocator.mempool("a")
    with allocator.mempool("b"), cupy.cuda.using_allocator(named.malloc):
        assert new_owner() == "a"
    assert named.malloc.__self__ is named


@needs_two_devices
def test_a_pool_serves_whichever_device_is_current():
    named = allocator.mempool("a")
    with cupy.cuda.Device(1), named:
        array = stamped(4 * MiB, 1)
        assert stamp_of(array) == 1
    assert cupy.cuda.runtime.pointerGetAttributes(array.data.ptr).device == 1
    assert (named.stats(0).allocated_bytes, named.stats(1).allocated_bytes) == (0, 4 * MiB)


def test_a_pools_limit_is_its_own_and_counts_toward_the_overall_one(pool):
    pool.set_limit(100 * MiB)
    with allocator.mempool("a", limit=64 * MiB):
        kept = empty(60 * MiB)
        with pytest.raises(allocator.OutOfMemoryError, match=r"this pool's 64\.00 MiB, which"):
            empty(10 * MiB)
    with pytest.raises(allocator.OutOfMemoryError, match=r"the overall 100\.00 MiB, which"):
        empty(50 * MiB)
    assert pool.used_bytes() == kept.nbytes


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["free", "close", "uninstall"])), ids="-".join
)
def test_arrays_outlive_their_pool_and_the_allocator_in_any_order(pool, order, expandable):
    with allocator.mempool("a", expandable=expandable) as named:
        arrays = [stamped(30 * MiB, 1), stamped(100, 2)]
    steps = {"free": arrays.clear, "close": named.close, "uninstall": allocator.uninstall}
    for step in order:
        assert list(map(stamp_of, arrays)) in ([1, 2], [])
        steps[step]()
    gc.collect()
    assert pool.total_bytes() == 0
