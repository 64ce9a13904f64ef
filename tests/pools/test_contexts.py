import asyncio
import contextvars
import gc
import itertools
import sys
import tracemalloc

import cupy
import pytest

import allocator
from tests.internals import core
from tests.support import (
    GiB,
    MiB,
    empty,
    in_thread,
    in_threads,
    needs_two_devices,
    run_on_device,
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


def inside(pool):
    with pool:
        yield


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
    first, second = inside(allocator.mempool("a")), inside(allocator.mempool("b"))
    next(first), next(second)
    first.close()
    assert new_owner() == "b"
    in_thread(second.close)
    assert new_owner() == "default"


def entered(pool, count):
    """Generators that have entered the pool, each inside the last."""
    generators = [inside(pool) for _ in range(count)]
    for generator in generators:
        next(generator)
    return generators


def chain_length():
    """How many scopes a hit may have to pass, open or closed."""
    scope, length = core.scope_variable.get(None), 0
    while scope:
        scope, length = scope.step_out(), length + 1
    return length


def lines_run(function):
    lines = itertools.count()

    def trace(*_):
        next(lines)
        return trace

    gc.collect()  # so that no finalizer's lines are counted
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(lines)


@pytest.mark.parametrize("overlap", [1, 7])
def test_a_job_that_starts_its_successor_leaves_no_chain_behind(overlap):
    tasks, lengths = [], []

    @allocator.mempool("a")
    async def job(left):
        if left:
            tasks.append(asyncio.create_task(job(left - 1)))
        else:
            lengths.append(chain_length())
        for _ in range(overlap):
            await asyncio.sleep(0)
        return left % 100 or new_owner()

    async def main():
        tasks.append(asyncio.create_task(job(500)))
        return [await task for task in tasks]

    assert asyncio.run(main())[::100] == ["a"] * 6
    assert lengths[0] <= overlap + 4


def test_hits_shorten_a_chain_of_closed_contexts(pool):
    with allocator.mempool("a"):
        empty(512)
        generators = entered(allocator.mempool("b"), 1000)
        task = contextvars.copy_context()
        for generator in reversed(generators):
            generator.close()
        for _ in range(10):
            task.run(pool.malloc, 512)
        assert task.run(chain_length) == 2
        assert task.run(new_owner) == "a"


def test_the_work_for_a_task_does_not_grow_with_the_tasks_in_the_pool():
    @allocator.mempool("a")
    async def job():
        await asyncio.sleep(0)

    async def main(count):
        await asyncio.gather(*(job() for _ in range(count)))

    few, many = (lines_run(lambda n=n: asyncio.run(main(n))) / n for n in (50, 500))
    assert many <= few


@pytest.mark.parametrize("where", ["task", "thread"])
def test_leaving_from_elsewhere_does_not_go_through_all_the_entries(where):
    def cost(generators):
        # Tracing starts after the collection, which allocates on free-threaded Python.
        lines = lines_run(lambda: tracemalloc.start() or generators.pop().close())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return lines, peak

    def cost_among(count):
        generators = contextvars.Context().run(entered, allocator.mempool("a"), count)
        return cost(generators) if where == "task" else in_thread(cost, generators)

    (few_lines, few_bytes), (many_lines, many_bytes) = cost_among(10), cost_among(3000)
    assert many_lines <= few_lines
    assert many_bytes < few_bytes + 3000 * 4  # less than a pointer for each
    allocator.mempool("a").close()


def test_a_context_is_found_behind_those_of_another_thread():
    def enter_another():
        return entered(allocator.mempool("b"), 3), contextvars.copy_context()

    with allocator.mempool("a"):
        generators, context = in_thread(contextvars.copy_context().run, enter_another)
        assert context.run(new_owner) == "a"
        generators.clear()
    assert context.run(new_owner) == "default"


def test_a_long_chain_is_freed_without_recursion():
    code = """
        import contextvars, threading

        pool = allocator.install() and allocator.mempool("a")

        def nest():
            for _ in range(20_000):
                pool.__enter__()
            task = contextvars.copy_context()
            for _ in range(20_000):
                pool.__exit__(None, None, None)
            del task
            print("freed")

        threading.stack_size(128 << 10)
        threading.Thread(target=nest).start()
    """
    assert run_on_device(code) == "freed"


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
