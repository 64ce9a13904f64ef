"""The part of `benchmarks.speed` that times what surrounds a hit: streams, captures and misses.

The two sides take turns, and CuPy's runs with this allocator uninstalled, so that it is stock. A
figure is the best of many short batches, some of which a busy machine leaves undisturbed.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import allocator
from allocator._cli import console
from allocator._cuda.cupy import cupy

from . import harness

Step = Callable[[], object]
BATCHES = 20
MISS, REQUEST = 2 << 20, 48 << 20
GROWING, DRIVER = "a miss that only grows", "the driver's part of that"


class Cost(NamedTuple):
    seconds: float
    driver_calls: float  # counted only on the simulated device


def new_stream() -> object:
    return cupy.cuda.Stream(non_blocking=True)


def switching() -> Step:
    stream = new_stream()

    def step() -> None:
        with stream:
            pass

    return step


def tasks(work: Step) -> Step:
    def step() -> None:
        with new_stream():
            work()

    return step


def request() -> None:
    """Serve one request: make a stream and an array, queue work, and wait for it."""
    with new_stream() as stream:
        array = cupy.empty(REQUEST, "uint8")
        array.data.memset_async(0, 8)
        stream.synchronize()


def one_kernel(in_place: bool = True) -> Step:
    array = cupy.ones(1024)
    kernel = partial(cupy.add, array, array, out=array if in_place else None)
    kernel()  # Compiling cannot be captured.
    return kernel


def capturing(work: Step) -> Step:
    stream = new_stream()

    def step() -> None:
        with stream:
            stream.begin_capture()
            work()
            stream.end_capture()

    return step


def through_capture(work: Step) -> Step:
    stream = new_stream()

    def step() -> None:
        with allocator.capture(stream):
            work()

    return step if allocator.is_installed() else capturing(work)


def growing(allocate: Callable[[int], object]) -> Step:
    kept = []
    return lambda: kept.append(allocate(MISS))


# How to prepare each step, and how many make a batch of about a millisecond
CASES: dict[str, tuple[Callable[[], Step], int]] = {
    "with stream:, in and out": (switching, 500),
    "making and dropping a stream": (lambda: new_stream, 40),
    "  entered once": (lambda: tasks(int), 20),
    "  with a kernel on it": (lambda: tasks(one_kernel()), 10),
    "a whole request on a new stream": (lambda: request, 10),
    "capturing a one-kernel graph": (lambda: capturing(one_kernel()), 5),
    "  through capture()": (lambda: through_capture(one_kernel()), 5),
    "  whose output is a new array": (lambda: capturing(one_kernel(in_place=False)), 5),
    GROWING: (lambda: growing(cupy.cuda.alloc), 10),
    DRIVER: (lambda: growing(cupy.cuda.Memory), 10),
}


def measure(prepare: Callable[[], Step], count: int) -> Cost:
    """Time one case from an empty cache and an idle device, so that cases are independent."""
    cupy.cuda.runtime.deviceSynchronize()
    cupy.cuda.get_allocator().__self__.free_all_blocks()
    step, clock, times = prepare(), harness.own_clock(), []
    step()
    calls = harness.driver_calls()
    for _ in range(BATCHES):
        started = clock()
        for _ in range(count):
            step()
        times.append(clock() - started)
    return Cost(min(times) / count, (harness.driver_calls() - calls) / (BATCHES * count))


def costs(ours: bool) -> dict[str, Cost]:
    with harness.installed({} if ours else None):
        return {title: measure(*case) for title, case in CASES.items()}


def best(rounds: list[dict[str, Cost]]) -> dict[str, Cost]:
    result = {title: min(each[title] for each in rounds) for title in CASES}
    miss, driver = result.pop(GROWING), result.pop(DRIVER)
    beyond = Cost(miss.seconds - driver.seconds, miss.driver_calls - driver.driver_calls)
    return result | {GROWING: miss, "  beyond the driver's allocation": beyond}


def compare(simulated: bool, rounds: int) -> None:
    turns = [(costs(ours=True), costs(ours=False)) for _ in range(rounds)]
    ours, theirs = (best(list(side)) for side in zip(*turns, strict=True))
    rows = []
    for title, cost in ours.items():
        own, stock = cost.seconds * 1e6, theirs[title].seconds * 1e6
        row = [title, f"{own:.2f} µs", f"{stock:.2f} µs", f"{own / stock:.2f}x"]
        calls = cost.driver_calls - theirs[title].driver_calls
        rows.append([*row, f"{own - stock:.2f} µs", f"{calls:.0f}" if simulated else "-"])
    header = ["", "allocator", "CuPy", "time over CuPy", "added", "driver calls added"]
    note = ", less the time in the simulated driver" if simulated else ""
    print()
    console.print_table(f"Around a hit{note}", header, rows)
