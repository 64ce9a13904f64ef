"""Streams that a fence cannot simply record an event on."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import cupy
import pytest
from cuda.bindings import driver

import allocator
from tests.sim.helpers import create_context, ok
from tests.support import (
    ForeignGraph,
    MiB,
    copy,
    empty,
    in_thread,
    new_stream,
    stalled,
    stalled_for,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

pytestmark = pytest.mark.sim
SIZE = 16 * MiB


@pytest.fixture
def in_another_context(any_pool):
    """Makes streams on which recording one of our events gives error 400."""
    empty(1)
    context = create_context()
    ok(driver.cuCtxPopCurrent())

    def make():
        ok(driver.cuCtxPushCurrent(context))
        stream = new_stream()
        ok(driver.cuCtxPopCurrent())
        return stream

    yield make
    allocator.empty_cache()
    ok(driver.cuCtxDestroy(context))


@pytest.mark.parametrize("is_busy", [False, True])
def test_all_else_works_after_a_stream_of_another_context_is_dropped(in_another_context, is_busy):
    stream = in_another_context()
    stamped(SIZE, 1)
    if is_busy:
        with stalled(stream):
            assert stamp_of(stamped(2 * SIZE, 2)) == 2
    del stream
    assert stamp_of(stamped(3 * SIZE, 3)) == 3
    allocator.empty_cache()
    assert stats().reserved_bytes == 0


def test_the_cache_of_another_contexts_busy_stream_is_not_lent(in_another_context):
    stream = in_another_context()
    with stalled(stream):
        with stream:
            address = empty(SIZE).data.ptr
        with new_stream():
            assert empty(SIZE).data.ptr != address


def test_a_block_recorded_on_another_contexts_stream_waits_until_it_is_idle(in_another_context):
    stream, array = in_another_context(), empty(SIZE)
    with stalled(stream):
        stamp(array, 1, stream)
        allocator.record_stream(array, stream)
        del array
        empty(2 * SIZE)
        assert stats().pending_bytes == SIZE
    allocator.empty_cache()
    assert stats().reserved_bytes == 0


@contextmanager
def read_on_another_threads_stream(sources, target):
    """The copy cannot finish for 0.2 s, and the thread lives until the block ends."""
    queued, left = threading.Event(), threading.Event()

    def read():
        stream = cupy.cuda.Stream.ptds
        with stalled(stream):
            copy(sources[0], target, stream)
            allocator.record_stream(sources[0], stream)
            queued.set()
            left.wait(0.2)
        left.wait()
        stream.synchronize()

    thread = threading.Thread(target=read)
    thread.start()
    queued.wait()
    try:
        yield
    finally:
        left.set()
        thread.join()


@pytest.mark.parametrize("empties", [False, True])
def test_a_blocking_streams_event_says_nothing_of_another_threads_stream(empties):
    allocator.install(expandable=True, max_wait=0)
    sources, target, blocking = [stamped(SIZE, 1)], empty(SIZE), cupy.cuda.Stream()
    with new_stream():
        synchronize()
        with read_on_another_threads_stream(sources, target):
            with stalled_for(blocking, 0.02):
                sources.clear()
                allocator.empty_cache() if empties else empty(2 * MiB)
            blocking.synchronize()
            assert stamp_of(stamped(SIZE, 2)) == 2
    assert stamp_of(target) == 1


def test_a_fence_covers_the_stream_that_a_thread_was_using_when_it_ended(any_pool):
    source, target, reader = stamped(SIZE, 1), empty(SIZE), new_stream()
    others, entered, go_on = [new_stream() for _ in range(20)], *map(threading.Semaphore, (0, 0))
    synchronize()

    def read(array):
        reader.use()
        entered.release()
        go_on.acquire()
        copy(array, target)

    thread = threading.Thread(target=read, args=[source])
    thread.start()
    entered.acquire()
    for stream in others:
        with stream:
            empty(1)
    allocator.empty_cache()
    go_on.release()
    thread.join()
    del source, thread
    with others[0]:
        assert stamp_of(stamped(SIZE, 2)) == 2
    synchronize()
    assert stamp_of(target) == 1


def test_a_fence_spares_a_capture_on_a_handle_that_was_kept(pool):
    graphs = []
    for _ in range(7):
        with allocator.capture() as graph:
            graphs.append(graph)
    empty(SIZE)
    streams = [new_stream() for _ in range(40)]
    handles = [SimpleNamespace(ptr=stream.ptr) for stream in streams]
    for size, handle in enumerate(handles[:7], 2):
        for stream in streams:
            with stream:
                pass
        graphs.pop().close()  # which makes the allocator look at the streams, but not fence them.
        with ForeignGraph(handle) as graph:
            in_thread(empty, size * SIZE)
        graph.close()
