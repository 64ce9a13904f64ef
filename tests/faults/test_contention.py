"""Other threads at the worst moments: they take what a wait has freed, or never stop capturing."""

import gc
import itertools
import sys
import threading
from contextlib import ExitStack

import cupy
import cupyx
import pytest

import allocator
from tests.internals import core, devices, waiting
from tests.support import (
    KiB,
    MiB,
    copy,
    empty,
    external_stream,
    in_thread,
    in_threads,
    new_stream,
    stalled,
    stamp,
    stamp_of,
    stamped,
    synchronize,
)


def pinned(size):
    return cupyx.empty_pinned(size, "uint8")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A loaded machine must not turn a wait that ends into one that times out."""
    monkeypatch.setattr(waiting, "DURING_CAPTURE", 30)


class Relay:
    """Two threads' captures, each of which ends once the other's has begun, or is held up."""

    def __init__(self):
        self.begun = threading.Event(), threading.Event()

    def capture(self, index, size):
        with allocator.capture():
            stamped(size, 1)
            self.begun[1 - index].clear()
            self.begun[index].set()
            self.begun[1 - index].wait(0.02)


def test_captures_that_always_overlap_reuse_the_memory_of_dropped_graphs(sim, expandable):
    sim.late_destructors = False
    allocator.install(expandable=expandable, limit=200 * MiB)
    relay = Relay()

    def work(index, _):
        cupy.cuda.Device(0).use()
        for _ in range(12):
            relay.capture(index, 16 * MiB)

    in_threads(2, work)
    assert allocator.memory_stats().ooms == 0


@pytest.mark.parametrize("allocate", [empty, pinned])
def test_captures_give_way_to_a_request_that_must_release(expandable, allocate):
    allocator.install(expandable=expandable, limit=60 * MiB, pinned=True, pinned_limit=50 * MiB)
    relay, done = Relay(), threading.Event()

    def work(index, _):
        cupy.cuda.Device(0).use()
        while index < 2 and not done.is_set():
            relay.capture(index, 0)
        try:
            for size in range(32 * MiB, 48 * MiB, 4 * MiB) if index == 2 else ():
                relay.begun[0].wait()
                with new_stream():
                    assert allocate(size).nbytes == size
        finally:
            done.set()

    in_threads(3, work)


def test_threads_whose_pinned_buffers_just_fit_the_limit():
    allocator.install(pinned=True, pinned_limit=4 * 2 * MiB)

    def work(index, _):
        cupy.cuda.Device(0).use()
        with new_stream():
            target = empty(KiB)
            for _ in range(25):
                host = pinned(2 * MiB)
                host[:KiB] = index
                target.set(host[:KiB])
                del host
                assert stamp_of(target) == index

    in_threads(4, work)


def test_a_pinned_array_that_only_the_collector_can_free_makes_way():
    allocator.install(pinned=True, pinned_limit=5 * MiB)
    cycle = [pinned(3 * MiB)]
    cycle.append(cycle)
    gc.collect()  # which leaves it among the oldest
    del cycle
    assert pinned(4 * MiB).nbytes == 4 * MiB


def test_a_finalizer_under_the_lock_does_not_wait_for_a_capture_that_waits_for_it(pool):
    empty(KiB)
    device, taken, left = devices[0], threading.Event(), threading.Event()

    def begin_capture():
        with device.no_new_captures:
            taken.set()
            return left.wait(20)

    def finalize():
        taken.wait()
        with device.lock:
            waiting.synchronize(device)
        left.set()

    assert in_threads(2, lambda index, _: (begin_capture, finalize)[index]())[0]


def test_a_stream_that_gets_an_old_handle_in_the_middle_of_a_fence_is_not_forgotten(sim, pool):
    sources, target, readers = [stamped(16 * MiB, 1)], empty(KiB), []
    synchronize()
    with new_stream() as old:
        old_handle = old.ptr
    del old

    def meanwhile(frame, event, _):
        if event == "call" and "allocator.sim" in frame.f_globals["__name__"]:
            sys.setprofile(None)
            readers.append(new_stream())
            stall.enter_context(sim.hold(readers[0]))
            copy(sources[0], target, readers[0])

    with ExitStack() as stall:
        with devices[0].locked():
            sys.setprofile(meanwhile)
            core.fence(core.ASK_ALL, (0, 0, 0))
        sources.clear()
        with new_stream():
            assert stamp_of(stamped(16 * MiB, 2)) == 2
    assert (readers[0].ptr, stamp_of(target, readers[0])) == (old_handle, 1)


def test_a_fence_finds_its_streams_while_another_thread_makes_and_drops_some(pool):
    busy, done = new_stream(), threading.Event()

    def churn():
        try:
            for _ in range(1000):
                with new_stream():
                    empty(KiB)
        finally:
            done.set()

    def fence():
        while not done.is_set():
            with devices[0].locked():
                assert devices[0].fence()
                assert devices[0].found == core.FOUND_BUSY
                devices[0].process_events()

    target = empty(KiB)
    with stalled(busy):
        stamp(target, 1, busy)
        in_threads(2, lambda index, _: (fence, churn)[index]())


def test_another_thread_uninstalls_at_every_line_of_a_stream_switch():
    """A switch runs Python only while a capture is open."""

    def uninstall_on_cue(frame, event, _):
        if not frame.f_globals["__name__"].endswith("cupy.streams"):
            return None
        if event == "line" and next(lines) == cue:
            in_thread(allocator.uninstall)
        return uninstall_on_cue

    for cue in itertools.count():
        allocator.install()
        lines, tracer = itertools.count(), sys.gettrace()
        other = new_stream()
        in_thread(other.begin_capture, cupy.cuda.runtime.streamCaptureModeRelaxed)
        with external_stream() as stream:
            sys.settrace(uninstall_on_cue)
            try:
                with stream:
                    assert cupy.cuda.get_current_stream() is stream
            finally:
                sys.settrace(tracer)
                other.end_capture()
        assert cupy.cuda.get_current_stream().ptr == 0
        if next(lines) <= cue:
            break
    assert cue > 20
