"""Hooks, callbacks, backings and finalizers that raise or allocate in the middle of a request."""

import gc
import itertools
import sys

import cupy
import pytest

import allocator
from tests.faults.checks import assert_intact, assert_sound
from tests.internals import in_simulated_call
from tests.support import (
    KiB,
    MiB,
    copy,
    empty,
    in_thread,
    new_stream,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

STAGES = [
    f"{action}_{moment}process"
    for action in ("malloc", "alloc", "free")
    for moment in ("pre", "post")
]


def hook_at(stage, action):
    """A hook that acts the first time only, since its own allocations come back to it."""
    once = [action]

    def act(self, **facts):
        if once:
            once.pop()()

    return type("Hook", (cupy.cuda.MemoryHook,), {stage: act})()


def assert_all_comes_back(live):
    assert_sound()
    live[9] = stamped(12 * MiB, 9)
    assert_intact(live)
    live.clear()
    gc.collect()
    synchronize()
    allocator.empty_cache()
    assert (stats().reserved_bytes, stats().allocations) == (0, 0)
    assert stats().device_allocs == stats().device_frees


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize("stage", STAGES)
def test_hook_that_raises(any_pool, stage, monkeypatch):
    seen, live = [], {1: stamped(KiB, 1)}
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(report.exc_type))
    try:
        with hook_at(stage, fail):
            empty(12 * MiB)
    except ZeroDivisionError as error:
        seen.append(type(error))
    assert seen == [ZeroDivisionError]
    assert_all_comes_back(live)


@pytest.mark.parametrize("stage", STAGES)
def test_hook_that_allocates_and_releases(any_pool, stage):
    live = {}

    def meddle():
        allocator.empty_cache()
        live[1] = stamped(12 * MiB, 1)
        empty(30 * MiB)
        allocator.empty_cache()

    with hook_at(stage, meddle):
        live[2] = stamped(12 * MiB, 2)
        empty(KiB)
    assert set(live) == {1, 2}
    assert_all_comes_back(live)


@pytest.mark.parametrize("stage", ["alloc_preprocess", "alloc_postprocess"])
def test_hook_that_allocates_cannot_break_the_limit(expandable, stage):
    allocator.install(limit=40 * MiB, expandable=expandable)
    live, other = {}, allocator.mempool("other")
    with (
        hook_at(stage, other(lambda: live.update({1: empty(30 * MiB)}))),
        pytest.raises(MemoryError),
    ):
        live[2] = empty(30 * MiB)
    assert stats().peak_reserved_bytes <= 40 * MiB
    live.clear()
    allocator.empty_cache()
    assert stats().reserved_bytes == 0


@pytest.mark.parametrize("stage", STAGES)
def test_hook_that_closes_the_pool_it_is_called_from(any_pool, stage):
    pool = allocator.mempool("doomed")
    try:
        with hook_at(stage, pool.close):
            pool.malloc(12 * MiB)
    except RuntimeError as error:
        assert "closed" in str(error)  # noqa: PT017
    assert pool.closed
    assert_all_comes_back({})


@pytest.mark.parametrize("error", [ZeroDivisionError, MemoryError, KeyboardInterrupt])
def test_callback_that_raises(expandable, error):
    allocator.install(limit=40 * MiB, expandable=expandable)
    live, calls = {1: stamped(24 * MiB, 1)}, []

    def callback():
        calls.append(error)
        raise error

    allocator.on_oom(callback)
    for _ in range(2):
        with pytest.raises(MemoryError if issubclass(error, Exception) else error):
            empty(24 * MiB)
    assert len(calls) == 2
    assert_all_comes_back(live)


def test_callback_that_runs_out_of_memory_itself_does_not_recurse(expandable):
    allocator.install(limit=40 * MiB, expandable=expandable)
    live = {1: stamped(24 * MiB, 1)}
    allocator.on_oom(lambda: empty(24 * MiB))
    with pytest.raises(MemoryError) as raised:
        empty(24 * MiB)
    assert "comes from one" in str(raised.value.__cause__)
    assert_all_comes_back(live)


def test_callback_that_frees_and_allocates_by_turns_is_given_up_on(expandable):
    allocator.install(limit=40 * MiB, expandable=expandable)
    live, toy, calls = {1: stamped(24 * MiB, 1)}, [], itertools.count()

    def fidget():
        assert next(calls) < 10
        toy[:] = [] if toy else [empty(MiB)]

    allocator.on_oom(fidget)
    with pytest.raises(MemoryError) as raised:
        empty(24 * MiB)
    assert raised.value.__cause__ is None
    toy.clear()
    assert_all_comes_back(live)


def test_callback_that_uninstalls(expandable):
    pool = allocator.install(limit=40 * MiB, expandable=expandable)
    hoard = [empty(24 * MiB)]
    allocator.on_oom(lambda: (hoard.clear(), allocator.uninstall()))
    live = {1: stamped(24 * MiB, 1)}
    assert_intact(live)
    assert pool.used_bytes() == 24 * MiB
    live.clear()
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("backing", [lambda size: fail(), lambda size: None])
def test_broken_backing_is_not_taken_for_a_full_device(backing):
    pool = allocator.CachingPool(backing)
    with pytest.raises((ZeroDivisionError, TypeError)):
        pool.malloc(KiB)
    assert pool.total_bytes() == 0


def test_a_destructor_inside_a_simulated_call_leaves_the_driver_alone(pool, sim):
    reader = new_stream()
    dropped = [stamped(MiB, 1), new_stream()]
    synchronize()
    stamp_of(dropped[0], dropped[1])
    copy(dropped[0], seen := empty(MiB), reader)
    allocator.record_stream(dropped[0], reader)

    def drop():
        before = sum(sim.calls.values())
        dropped.clear()
        return sum(sim.calls.values()) - before

    assert in_thread(lambda: [empty(1), in_simulated_call(drop)][1]) == 0
    assert stamp_of(seen, reader) == 1
