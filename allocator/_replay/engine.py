"""Driving a real pool, ours or CuPy's, through a trace on the simulated device."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from .. import sim
from .._cuda.cupy import cupy
from .._sizes import GiB
from .pools import give_back, is_ours, pools_of
from .smallest import device_sizes
from .trace import FREE, Step, Trace

PoolFactory = Callable[[], Any]
# Called with the number of events replayed since the last call
Progress = Callable[[int], None]

_DEVICE_CALLS = ("cudaMalloc", "cudaFree", "cuMemCreate", "cuMemRelease")
_EVENTS_PER_REPORT = 50_000
_MAX_SMALLEST_RATIO = 10
_LARGEST_DEVICE = 1 << 62


@dataclass(frozen=True)
class Outcome:
    peak_reserved_bytes: int
    calls: Counter[str] = field(repr=False)
    failed_at_event: int | None = None  # counted from 1
    error: str | None = None
    peak_overflow_bytes: int = 0
    waits: int = 0  # for unfinished work
    driver_seconds: float = 0.0  # implied by an H200's latencies

    @property
    def device_calls(self) -> int:
        return sum(self.calls[name] for name in _DEVICE_CALLS)


def simulator() -> sim.Simulator:
    return sim.current() or sim.install()


def our_pool(options: Mapping[str, object]) -> PoolFactory:
    simulator()
    from .._api.caching_pool import CachingPool

    return lambda: CachingPool(None, **options)


def cupy_pool() -> Any:
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(0)
    return pool


def ample_memory(trace: Trace) -> int:
    """A device too large for any of the pools to fill."""
    return max(1024 * GiB, min(100 * trace.needed_bytes, _LARGEST_DEVICE))


class Replayer:
    """One pool on a device of one size. It can play the trace many times over."""

    def __init__(self, trace: Trace, pool: Any, streams: list[Any]) -> None:
        self._trace = trace
        self._pools = pools_of(pool, trace)
        self._streams = streams
        self._device = simulator()
        self._held_by_others = self._device.used_bytes
        self._captures: dict[Hashable, list[Any]] = {}  # each with its streams, its origin first
        self._graphs: dict[Hashable, Any] = {}
        self._played = self._stream = 0

    def play(
        self,
        progress: Progress | None = None,
        after_allocation: Callable[[Any], None] | None = None,
    ) -> Outcome:
        trace, device = self._trace, self._device
        blocks: list[Any] = [None] * trace.slot_count
        calls, waits, seconds = Counter(device.calls), device.waits, device.driver_seconds
        device.reset_peak()

        def so_far() -> Outcome:
            return Outcome(
                peak_reserved_bytes=device.peak_bytes - self._held_by_others,
                calls=Counter(device.calls) - calls,
                peak_overflow_bytes=self._pools.peak_overflow_bytes(),
                waits=device.waits - waits,
                driver_seconds=device.driver_seconds - seconds,
            )

        events = zip(trace.slots, trace.sizes, trace.streams, trace.pools, strict=True)
        outcome, self._played = None, 0
        try:
            for step in *trace.steps, None:
                end = len(trace) if step is None else step.position
                while count := min(end - self._played, _EVENTS_PER_REPORT):
                    self._play(itertools.islice(events, count), blocks, after_allocation)
                    if progress:
                        progress(count)
                if step:
                    outcome = so_far() if step.op == "fail" else outcome
                    self._take(step)
            return outcome or so_far()
        except MemoryError as error:
            return replace(outcome or so_far(), failed_at_event=self._played + 1, error=str(error))
        finally:
            for graph in list(self._captures):
                self._end_capture(graph)
            self._use(0)
            blocks.clear()
            self._graphs.clear()

    def _play(
        self,
        events: Iterator[tuple[int, int, int, int]],
        blocks: list[Any],
        after_allocation: Callable[[Any], None] | None,
    ) -> None:
        current_pool = -1
        for slot, size, stream, pool in events:
            if size == FREE:
                blocks[slot] = None
            else:
                self._use(stream)
                if pool != current_pool:
                    malloc = self._pools.malloc_of(current_pool := pool)
                blocks[slot] = malloc(size)
                if after_allocation:
                    after_allocation(blocks[slot])
            self._played += 1

    def _use(self, stream: int) -> None:
        if stream != self._stream:
            self._stream = stream
            self._streams[stream].use()

    def _take(self, step: Step) -> None:
        stream = self._streams[step.stream]
        match step.op:
            case "pool":
                self._pools.set_options(step.pool, step.options or {})
            case "trim":
                self._pools.trim(step.pool)
            case "close":
                self._pools.close(step.pool)
            case "pause":
                self._pools.pause(step.pool)
            case "resume":
                self._pools.resume(step.pool)
            case "capture":
                self._use(step.stream)
                self._pools.begin_capture(stream, step)
                self._captures[step.graph] = [stream]
            case "fork":
                stream.wait_event(self._captures[step.graph][0].record())
                self._captures[step.graph].append(stream)
            case "end":
                self._end_capture(step.graph)
            case "destroy":
                del self._graphs[step.graph]
                self._device.drain()
            case "fail":
                self._use(step.stream)
                self._pools.retry(step.pool, step.size)

    def _end_capture(self, graph: Hashable) -> None:
        origin, *forks = self._captures.pop(graph)
        for fork in forks:
            origin.wait_event(fork.record())
        self._graphs[graph] = origin.end_capture()


@contextmanager
def replayer(trace: Trace, make_pool: PoolFactory, memory: int | None = None) -> Iterator[Replayer]:
    device = simulator()
    capacity = device.devices[0].capacity
    device.resize(device.used_bytes + (ample_memory(trace) if memory is None else memory))
    try:
        pool = make_pool()
        others = (cupy.cuda.Stream(non_blocking=True) for _ in range(trace.stream_count - 1))
        try:
            yield Replayer(trace, pool, [cupy.cuda.Stream.null, *others])
        finally:
            device.drain()
            give_back(pool)
    finally:
        device.resize(capacity)


def replay(
    trace: Trace,
    make_pool: PoolFactory,
    memory: int | None = None,
    progress: Progress | None = None,
) -> Outcome:
    """Play the trace once on a new pool, with all device work taken to be finished."""
    with replayer(trace, make_pool, memory) as player, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is in host memory")  # The outcome says so.
        return player.play(progress)


def smallest_device(
    trace: Trace, make_pool: PoolFactory, trying: Callable[[int], None] | None = None
) -> int | None:
    """The smallest device that completes the trace.

    Returns None if even a far larger one fails, as when a limit or a guard is the cause.
    """
    least, most = trace.needed_bytes, _MAX_SMALLEST_RATIO * trace.needed_bytes
    pool = make_pool()
    # Graphs and reserves hold more than is live, and so does a pool that cannot pause.
    if trace.steps or (is_ours(pool) and pool._allocator.options.reserve):
        most = max(most, 2 * replay(trace, make_pool).peak_reserved_bytes)
    for size in device_sizes(least):
        if size > min(most, _LARGEST_DEVICE):
            break
        if trying:
            trying(size)
        if replay(trace, make_pool, size).failed_at_event is None:
            return size
    return None
