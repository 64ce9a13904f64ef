"""Programs that capture graphs, which a trace alone cannot express."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from allocator._cuda.cupy import cupy
from allocator._replay import engine
from allocator._replay.trace import FREE, Trace, TraceBuilder

from ..workloads import Program

_ILLEGAL_ADDRESS = 700


class CapturingProgram(Program):
    def __init__(self, builder: TraceBuilder) -> None:
        super().__init__(builder)
        self.captures: list[range] = []

    @contextmanager
    def graph(self) -> Iterator[None]:
        """Captures the block. The graph is launched, waited for and dropped at its end."""
        start = self.events
        yield
        self.captures.append(range(start, self.events))


def replay(
    trace: Trace, captures: Sequence[range], make_pool: engine.PoolFactory, memory: int | None
) -> engine.Outcome:
    """Replay a trace on one stream. A launch that faults is a failure, as running out of memory is.

    Short of room inside a capture, CuPy's pool frees temporaries that the graph still uses.
    """
    device, pool = engine.simulator(), make_pool()
    with (
        engine.replayer(trace, lambda: pool, memory),
        cupy.cuda.Stream(non_blocking=True) as stream,
    ):
        calls, waits, seconds = Counter(device.calls), device.waits, device.driver_seconds
        held_by_others = device.used_bytes
        device.reset_peak()
        player = _Player(trace, pool, stream)
        error = player.play(captures)
        return engine.Outcome(
            peak_reserved_bytes=device.peak_bytes - held_by_others,
            calls=Counter(device.calls) - calls,
            failed_at_event=None if error is None else player.played,
            error=error,
            waits=device.waits - waits,
            driver_seconds=device.driver_seconds - seconds,
        )


class _Player:
    def __init__(self, trace: Trace, pool: Any, stream: Any) -> None:
        self.played = 0
        self._events = zip(trace.slots, trace.sizes, strict=True)
        self._blocks: dict[int, Any] = {}
        self._pool = pool
        self._stream = stream

    def play(self, captures: Sequence[range]) -> str | None:
        """Play the trace, and return the message of the error that stopped it, if any."""
        try:
            for events in captures:
                self._advance(events.start - self.played)
                self._capture(len(events)).launch(self._stream)
                self._stream.synchronize()
            self._advance(None)
        except MemoryError as error:
            return str(error)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status != _ILLEGAL_ADDRESS:
                raise
            engine.simulator().clear_errors()
            return str(error)
        finally:
            self._blocks.clear()
        return None

    def _capture(self, count: int) -> Any:
        self._stream.begin_capture()
        try:
            self._advance(count, touch=True)
        finally:
            graph = self._stream.end_capture()
        return graph

    def _advance(self, count: int | None, touch: bool = False) -> None:
        for slot, size in itertools.islice(self._events, count):
            self.played += 1
            if size == FREE:
                del self._blocks[slot]
                continue
            self._blocks[slot] = self._pool.malloc(size)
            # Only the two ends, since bytes that are written cost the host memory.
            for offset in (0, size - 1) if touch else ():
                (self._blocks[slot] + offset).memset_async(0, 1, self._stream)
