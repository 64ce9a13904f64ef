"""Striking each operation at each of its points. Run it in a process that it may spoil."""

import gc
import random
import re
import sys
from functools import partial

import allocator
import allocator.sim
from tests.faults.checks import assert_intact, assert_sound
from tests.faults.faults import FAULTS
from tests.faults.operations import LIMIT, OPERATIONS, PINNED_LIMIT, Live
from tests.internals import abort_capture, captures, device_pools, devices, forget_everything
from tests.support import KiB, MiB, empty, stamp, synchronize


def sweep(kind, most_points):
    """Returns how many strikes raised. Past `most_points` an operation, it takes a sample."""
    fault, raised, covered = prepare(kind), 0, set()
    for expandable in False, True:
        for name, operation in OPERATIONS.items():
            points = points_of(fault, operation, expandable)
            for point in _choose(points, most_points, fault.delicate, covered):
                try:
                    raised += strike(fault, point, operation, expandable)
                except BaseException as error:
                    error.add_note(f"{kind} in {name} at {point}, {expandable=}")
                    raise
    return raised


def _choose(points, most, delicate, covered):
    """A seeded sample, and each delicate place in the code that has not been struck yet."""
    chosen = random.Random(len(points)).sample(points, min(most, len(points)))
    for point in points:
        if delicate and re.search(delicate, str(point)) and point[:2] not in covered:
            covered.add(point[:2])
            chosen.append(point)
    return dict.fromkeys(chosen)


def prepare(kind):
    allocator.install()
    allocator.uninstall()
    fault = FAULTS[kind]()
    gc.freeze()
    return fault


def points_of(fault, operation, expandable):
    found = []
    _run(operation, expandable, lambda work, _: work())  # so that lazy imports are over
    _run(operation, expandable, lambda work, _: found.extend(fault.points(work)))
    return found


def strike(fault, point, operation, expandable):
    escaped = {}

    def note(error):
        escaped[repr(error)] = fault.explains(error)

    def struck(work, live):
        # A destructor cannot raise, so Python reports its error and goes on.
        sys.unraisablehook = lambda report: note(report.exc_value)
        sys.excepthook = lambda *_: None  # CuPy's destructors report here as well
        try:
            try:
                fault.strike(point, work, live)
            except BaseException as error:
                note(error)
                assert_sound()  # with the traceback alive, as a notebook keeps it
            if fault.kills_device:
                _let_go_of_dead_device(live)
        finally:
            sys.unraisablehook, sys.excepthook = sys.__unraisablehook__, sys.__excepthook__
            sys.last_traceback = sys.last_value = sys.last_exc = None

    _run(operation, expandable, struck, fault.may_leak(point), fault.exact_counts)
    assert all(escaped.values()), escaped
    return bool(escaped)


def _run(operation, expandable, perform, may_leak=False, exact_counts=True):
    sim = allocator.sim.current()
    used_before = sim and sim.used_bytes
    if sim:
        sim.late_destructors = None  # restarts its pattern, so that a strike meets the same points
    allocator.install(limit=LIMIT, expandable=expandable, pinned=True, pinned_limit=PINNED_LIMIT)
    live = Live()
    steps = operation(live)
    next(steps)
    perform(partial(next, steps), live)
    if sim:
        sim.clear_errors()
    next(steps, None)
    for step in live.afterwards:
        step()
    assert_sound()
    assert len({pool.core for pool in device_pools()}) == len(device_pools()), (
        "a pool is there twice"
    )

    synchronize()
    live.unstamped += empty(KiB), empty(2 * MiB)
    live.update((value, stamp(array, value)) for value, array in enumerate(live.unstamped, 10))
    assert_intact(live)
    live.clear()
    gc.collect()
    synchronize()
    if sim:
        sim.drain()  # CUDA may report late that a graph is gone.
    allocator.empty_cache()
    assert_sound()
    for stats in allocator.memory_stats(), allocator.memory_stats(device="host"):
        assert may_leak or (stats.reserved_bytes, stats.allocations) == (0, 0), f"leaked: {stats}"
        assert not exact_counts or may_leak or stats.device_allocs == stats.device_frees, stats

    allocator.uninstall()
    if may_leak:
        forget_everything()  # so that the next strike starts clean
    assert not device_pools(), "a pool outlived its allocator"
    assert not captures.open_now(), "a capture is still thought to be open"
    if sim:
        assert not sim.violations, sim.violations
        assert may_leak or sim.used_bytes == used_before, "the device has lost memory"


def _let_go_of_dead_device(live):
    live.clear()
    gc.collect()
    assert_sound()
    allocator.sim.current().clear_errors()  # stands in for the new process that hardware needs
    for stream, _ in devices[0].dropped:
        abort_capture(stream)
    allocator.empty_cache()
