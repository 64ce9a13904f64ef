"""Telling what has happened to pools and graphs between two of a program's requests.

It compares their state with what it last saw, so the allocator need only say when to look.
"""

import dataclasses
from collections import deque
from collections.abc import Callable
from functools import partial

from .. import _core
from .._api.installation import last_installed
from .._cuda.cupy import cupy
from .._cuda.streams import Place
from .._device import captures
from .._options import Options, show
from .._pools import contexts
from .._pools.pool import Allocator, PoolState


def serving_pool() -> PoolState:
    """The pool that the calling thread's next array comes from."""
    owner = getattr(cupy.cuda.get_allocator(), "__self__", None)
    return getattr(owner, "_state", None) or entered_pool()


def entered_pool() -> PoolState:
    """The pool that serves the caller in an attached library, which bypasses CuPy's allocator."""
    return contexts.pool_of_caller(last_installed())


class Observer:
    """Calls `write(op, **cells)` for each step that it finds on one device. Not thread-safe.

    `after_graphs(likely)` is called whenever graphs may have released arrays.
    """

    def __init__(
        self, device: int, write: Callable[..., object], after_graphs: Callable[[bool], None]
    ) -> None:
        self.graphs: set[int] = set()  # the keys of live graphs
        self._after_graphs = after_graphs
        self._device = device
        self._write = write
        self._pools: dict[str, tuple[PoolState, object]] = {}  # with the limit last written
        self._reserved: dict[PoolState, int] = {}
        self._paused: set[PoolState] = set()
        self._total = 0
        self._captured: dict[int, int] = {}  # by stream
        self._gone: deque[int] = deque()

    def before_request(self, pool: PoolState) -> None:
        """Write changes to pools. Cache that went between requests is a trim by the program."""
        allocator = last_installed()
        self._describe(allocator, allocator.default)
        if pool.closed or allocator.budget(self._device).core.reserved != self._total:
            for state, part in list(allocator.device_pools.get(self._device, {}).items()):
                if state.is_overflow:
                    continue
                self._describe(allocator, state)
                shrunk = part.core.reserved < self._reserved.get(state, 0)
                if shrunk and not part.core.idle and not (state.closed or state.is_halted):
                    self._end_captures(None)
                    self._write("trim", pool=state.name)
            for state, _ in list(self._pools.values()):
                self._describe(allocator, state)
            self.after_request()
        self._describe(allocator, pool)

    def after_request(self) -> None:
        allocator = last_installed()
        if (total := allocator.budget(self._device).core.reserved) != self._total:
            parts = list(allocator.device_pools.get(self._device, {}).items())
            self._total = total
            self._reserved = {state: part.core.reserved for state, part in parts}

    def follow_pools(self) -> None:
        """Write any pause, resume or reserve that a call on a pool has just caused."""
        allocator = last_installed()
        self._end_captures(None)
        present = allocator.device_pools.get(self._device, {})
        for state in allocator.default, *present, *self._paused:
            if state.is_overflow:
                continue
            self._describe(allocator, state)
            if state.is_paused and state not in self._paused and not self._captured:
                self._paused.add(state)
                self._write("pause", pool=state.name)
            elif not state.is_paused and state in self._paused:
                self._paused.remove(state)
                self._after_graphs(True)
                self._write("resume", pool=state.name)
        self.after_request()

    def core_of(self, pool: PoolState) -> _core.PoolCore | None:
        budget = pool.budgets.get(self._device)
        return budget.core if budget else None

    def _describe(self, allocator: Allocator, pool: PoolState) -> None:
        known, written = self._pools.get(pool.name, (None, None))
        is_default = pool is allocator.default
        if known and known.closed and not is_default:
            del self._pools[pool.name]
            self._write("close", pool=pool.name)
        if pool.closed:
            return
        limit = allocator.budget(self._device, None if is_default else pool).given_limit
        if (known, written) != (pool, limit):
            self._pools[pool.name] = pool, limit
            given = allocator.options if is_default else pool.options
            usual = Options() if is_default else allocator.options.for_named_pool({})
            options = dataclasses.asdict(given) | {"limit": limit, "debug": usual.debug}
            text = ",".join(
                f"{name}:{show(value)}"
                for name, value in options.items()
                if value != getattr(usual, name)
            )
            self._write("pool", pool=pool.name, options=text)

    def follow_captures(self, place: Place | None, pool: PoolState) -> None:
        """Write the captures that began, forked or ended. `place` is None for a free."""
        self._end_captures(place)
        for capture in captures.open_now(_core.thread_serial()):
            key, stream = capture.key, capture.stream
            is_new = key not in self.graphs and stream not in self._captured
            if is_new and capture.device == self._device:
                self.graphs.add(key)
                self._captured[stream] = key
                capture.on_gone.append(partial(self._gone.append, key))
                memory = pool.shared_graphs.get(self._device)
                shared = "shared" * bool(memory and capture in memory._members)
                self._write("capture", id=key, stream=stream, pool=pool.name, options=shared)
        if (
            place
            and place.stream not in self._captured
            and place.capture in self._captured.values()
        ):
            self._captured[place.stream] = place.capture
            self._write("capture", id=place.capture, stream=place.stream)

    def _end_captures(self, place: Place | None) -> None:
        before = len(self._captured), len(self.graphs)
        open_now = {key for key, _ in _core.open_captures()}
        for stream, key in list(self._captured.items()):
            if key not in open_now or (place and stream == place.stream and key != place.capture):
                self._end(key)
        while self._gone:
            self._end(key := self._gone.popleft())
            if key in self.graphs:
                self.graphs.remove(key)
                self._write("destroy", id=key)
        changed = before != (len(self._captured), len(self.graphs))
        if changed or not self._captured:
            self._after_graphs(changed)

    def _end(self, key: int) -> None:
        if key in self._captured.values():
            self._captured = {stream: k for stream, k in self._captured.items() if k != key}
            self._write("end", id=key)
