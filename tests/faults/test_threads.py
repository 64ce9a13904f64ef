"""Everything at once, on eight threads, with the collector running at every chance."""

import gc
import os
import random
import sys
from collections import deque
from contextlib import nullcontext

import cupy
import pytest

import allocator
from tests.faults.checks import assert_sound
from tests.support import (
    KiB,
    MiB,
    copy,
    empty,
    eventually,
    in_threads,
    new_stream,
    stamp,
    stamp_of,
    stats,
    synchronize,
)

THREADS = 8
STEPS = 60
SEEDS = range(int(os.environ.get("FAULT_SEEDS", 2)))
SIZES = 100, 3 * KiB, 700 * KiB, MiB + 1, 5 * MiB, 12 * MiB, 30 * MiB


@pytest.fixture
def restless_interpreter():
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(1)
    sys.setswitchinterval(1e-5)
    yield
    gc.set_threshold(*thresholds)
    sys.setswitchinterval(interval)


class Cycle:
    """Garbage that only the collector frees, on whichever thread and at whatever line."""

    def __init__(self, *contents):
        self.contents, self.itself = contents, self


class Worker:
    """A correct program: it touches only its own arrays, and waits before handing one on."""

    def __init__(self, seed, index, mailbox):
        self.random = random.Random(f"{seed} {index}")
        self.name = f"worker {index}"
        self.stamps = range(1 + 30 * index, 31 + 30 * index)
        self.mailbox = mailbox
        self.stream = new_stream()
        self.live = []

    def run(self):
        steps = [self.allocate] * 4 + [self.free, self.free_in_cycle, self.hand_on, self.take_over]
        steps += [self.read_on_other_stream, self.capture, self.change_stream, self.use_own_pool]
        steps += [allocator.empty_cache, self.inspect]
        for _ in range(STEPS):
            with self.stream:
                self.random.choice(steps)()
        with self.stream:
            while self.live:
                self.free()

    def new(self):
        value = self.random.choice(self.stamps)
        return stamp(empty(self.random.choice(SIZES)), value), value

    def checked(self):
        """One of its arrays, with nothing queued on it any more."""
        if not self.live:
            self.allocate()
        array, value = self.live.pop(self.random.randrange(len(self.live)))
        assert stamp_of(array) == value
        return array, value

    def allocate(self):
        with allocator.mempool("shared") if self.random.random() < 0.3 else nullcontext():
            self.live.append(self.new())

    def free(self):
        self.checked()

    def free_in_cycle(self):
        Cycle(self.checked(), new_stream())

    def hand_on(self):
        self.mailbox.append(self.checked())

    def take_over(self):
        try:
            array, value = self.mailbox.popleft()
        except IndexError:
            return
        assert stamp_of(array) == value

    def read_on_other_stream(self):
        source, value = self.checked()
        target, reader = empty(source.nbytes), new_stream()
        self.stream.synchronize()
        copy(source, target, reader)
        allocator.record_stream(source, reader)
        del source
        stamp_of(stamp(empty(target.nbytes), 255))
        assert stamp_of(target, reader) == value

    def capture(self):
        with allocator.capture() as graph:
            temporary, value = self.new()
            output = copy(temporary, empty(temporary.nbytes))
            del temporary
            allocator.empty_cache()
        self.allocate()
        graph.launch()
        assert stamp_of(output) == value
        if self.random.random() < 0.5:
            Cycle(graph)

    def change_stream(self):
        self.stream.synchronize()
        self.stream = new_stream()

    def use_own_pool(self):
        with allocator.mempool(self.name) as pool:
            self.live.append(self.new())
        pool.close()

    def inspect(self):
        assert_sound()
        for segment in allocator.memory_snapshot()["segments"]:
            assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.usefixtures("restless_interpreter")
def test_stamps_survive_eight_threads_doing_everything(expandable, seed):
    allocator.install(expandable=expandable, **({"max_cache": "40MiB"} if seed % 2 else {}))
    allocator.record_history(seed % 2 == 0, max_entries=20, max_frames=2)
    mailbox = deque()

    def work(index, barrier):
        cupy.cuda.Device(0).use()
        Worker(seed, index, mailbox).run()

    in_threads(THREADS, work)

    def all_is_back():
        gc.collect()
        synchronize()
        allocator.empty_cache()
        return stats().reserved_bytes == 0

    mailbox.clear()
    assert eventually(all_is_back), stats()
    assert stats().allocations == 0
    assert stats().device_allocs == stats().device_frees > 0
