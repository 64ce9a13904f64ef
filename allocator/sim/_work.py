"""Queued work, which runs only when something waits for it.

Operations form a graph of dependencies. A wait runs what it depends on and nothing else, and
where the order is open, the newest work goes first. So a race gives wrong bytes on every run.

Work that has a duration runs by the device's clock instead, in the order in which it falls due.
"""

from _thread import start_new_thread
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from operator import attrgetter
from sys import is_finalizing
from threading import get_ident
from time import monotonic
from typing import NamedTuple

from allocator.sim import _libcuda
from allocator.sim._contexts import Context, Contexts
from allocator.sim._devices import Device
from allocator.sim._errors import SimulatorError
from allocator.sim._functions import Launch
from allocator.sim._monitor import Monitor
from allocator.sim._regions import READ_WRITE, Kind, Mapping, MemoryMap, Region, Span

_POLLS_THAT_MAKE_A_WAIT = 3
# A host that asks about timed work this often while the clock stands still is spinning.
_POLLS_THAT_MAKE_A_SPIN = 200
# Hardware's queues are finite too. Without a limit, a program that never waits would only grow.
_MAX_BACKLOG = 20_000
_serial = attrgetter("serial")


class HostCall:
    """A host function. Its arguments can have destructors, which must not run under the lock."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self.call = (function, args)

    def __del__(self, drop_later: Callable[[object], None] = _libcuda.drop_later) -> None:
        drop_later(self.call)
        del self.call


class Copy(NamedTuple):
    dst: int
    dst_kind: Kind
    dst_pitch: int
    src: int
    src_kind: Kind
    src_pitch: int
    width: int
    height: int


class Fill(NamedTuple):
    address: int
    value: int
    size: int


@dataclass(frozen=True, slots=True)
class Work:
    """What an operation or a node of a graph does."""

    name: str
    action: Callable[[], None] | HostCall | None = None
    spans: tuple[Span, ...] = ()
    regions: tuple[Region, ...] = ()  # what lay under the spans when the work was issued
    parameters: Launch | Copy | Fill | None = None  # what a node reports
    may_start: Callable[[], bool] | None = None


MARKER = Work("marker")


@dataclass(eq=False, slots=True)
class Lane:
    """The order of one stream's work, which outlives the stream."""

    context: Context
    last: "Operation | None" = None  # None once everything has finished
    holds: int = 0


@dataclass(eq=False, slots=True)
class Operation:
    serial: int
    lane: Lane
    work: Work
    after: list["Operation"]
    regions: list[Region] = field(default_factory=list)
    on_finish: Callable[[], None] | None = None  # runs even if a fault cancels the work
    running: bool = False
    polls: int = 0
    due: float | None = None  # by the device's clock, if it or earlier work has a duration
    finished_at: float | None = None


def _still_queued(operations: Iterable[Operation | None]) -> list[Operation]:
    """Return the unfinished operations, oldest first."""
    found = [operation for operation in operations if operation and operation.finished_at is None]
    found.sort(key=_serial)
    return found


class Scheduler:
    def __init__(self, monitor: Monitor, contexts: Contexts, memory: MemoryMap) -> None:
        self.timeout = 10.0
        self.waits = 0
        self.clock = 0.0
        self.duration: float | None = None
        self._timetable: list[tuple[float, int, Operation]] = []
        self._spins: Counter[Operation] = Counter()
        self._monitor = monitor
        self._contexts = contexts
        self._memory = memory
        self._serials = count()
        self._unfinished: dict[Operation, None] = {}  # an ordered set
        self.waiting_frees: list[tuple[int, Collection[Device]]] = []  # (thread id, devices)
        self._backlog_limit = _MAX_BACKLOG

    def describe(
        self,
        name: str,
        action: Callable[[], None] | None,
        spans: Iterable[Span],
        parameters: Launch | Copy | Fill | None = None,
    ) -> Work:
        spans = tuple(spans)
        return Work(name, action, spans, tuple(self._regions_under(spans)), parameters)

    def add(self, lane: Lane, work: Work, after: Iterable[Operation | None]) -> Operation:
        operation = Operation(next(self._serials), lane, work, _still_queued(after))
        if work.spans:
            operation.regions = self._regions_under(work.spans)
            for region in operation.regions:
                region.pending += 1
        self._unfinished[operation] = None
        earlier = [other.due for other in operation.after if other.due is not None]
        if earlier or self.duration is not None:
            lasts = 0.0 if work is MARKER else self.duration or 0.0
            operation.due = max([self.clock, *earlier]) + lasts
            heappush(self._timetable, (operation.due, operation.serial, operation))
        return operation

    def run_until(self, moment: float) -> None:
        self.clock = max(self.clock, moment)
        self._spins.clear()
        while self._timetable and self._timetable[0][0] <= self.clock:
            self._advance([heappop(self._timetable)[2]])

    def limit_backlog(self) -> None:
        if len(self._unfinished) > self._backlog_limit:
            self._advance(list(self._unfinished)[: len(self._unfinished) // 2])
            self._backlog_limit = max(_MAX_BACKLOG, 2 * len(self._unfinished))  # some may be held

    def poll(self, operations: Iterable[Operation | None]) -> bool:
        """Whether all have finished. Asking again and again counts as waiting, but never blocks."""
        unfinished = _still_queued(operations)
        if not unfinished:
            return True
        for operation in unfinished:
            if operation.due is None:
                operation.polls += 1
            else:
                self._poll_timed(operation, operation.due)
        if due := [op for op in unfinished if op.polls >= _POLLS_THAT_MAKE_A_WAIT]:
            self.waits += any(op.polls == _POLLS_THAT_MAKE_A_WAIT for op in due)
            self._advance(due)
            self._monitor.check_health()
        return not _still_queued(unfinished)

    def _poll_timed(self, operation: Operation, due: float) -> None:
        self._spins[operation] += 1
        if self._spins[operation] == _POLLS_THAT_MAKE_A_SPIN:
            self.waits += 1
            if due < inf:
                self.run_until(due)
        if due <= self.clock:
            self._advance([operation])
            self._monitor.check_health()

    def wait(self, operations: Iterable[Operation | None]) -> None:
        if goals := _still_queued(operations):
            self.waits += 1
            if self._timetable:
                due = max(goal.due or 0.0 for goal in goals)
                if due == inf and not is_finalizing():
                    raise SimulatorError("waited for work that never ends")
                self.run_until(due)
            self._block(lambda: self._advance(goals))
        self._monitor.check_health()

    def hurry(self, operations: list[Operation]) -> None:
        """Run what can run of work that another process is waiting for."""
        if timed := [op.due for op in operations if op.due is not None and op.due < inf]:
            self.run_until(max(timed))
        self._advance(operations)

    def wait_for_context(self, context: Context) -> None:
        self.wait(self.queued_in([context]))

    def queued_in(self, contexts: Collection[Context]) -> list[Operation]:
        return [op for op in self._unfinished if op.lane.context in contexts]

    def wait_for_region(self, region: Region) -> None:
        if region.pending:
            self.wait(op for op in self._unfinished if region in op.regions)

    def wait_to_free(self, devices: Collection[Device]) -> None:
        """Wait for every stream, and hold up other threads' launches meanwhile.

        CUDA promises no such wait, so strict mode counts the wait and lets no work finish.
        """
        if not self._unfinished:
            return
        queued = (op for op in self._unfinished if op.lane.context.device in devices)
        if self._monitor.strict:
            self.waits += any(queued)
            return
        free = (get_ident(), devices)
        try:
            self.waiting_frees.append(free)
            self.wait(queued)
        finally:
            self.waiting_frees.remove(free)

    def wait_to_launch(self, device: Device) -> None:
        me = get_ident()  # a destructor or a signal handler may launch inside this thread's free
        self._block(
            lambda: not any(by != me and device in where for by, where in self.waiting_frees),
            "another thread's free, which waits for ",
        )

    def drain(self) -> None:
        goals = list(self._unfinished)
        self.run_until(max((due for due, *_ in self._timetable if due < inf), default=0.0))
        while self._timetable:
            self._timetable.pop()[2].due = None
        self._block(lambda: self._advance(goals))

    def _regions_under(self, spans: tuple[Span, ...]) -> list[Region]:
        return [region for span in spans for region in self._memory.cover(span.address, span.size)]

    def _block(self, is_over: Callable[[], bool], cause: str = "") -> None:
        deadline = None
        while not is_over():
            deadline = deadline or monotonic() + self.timeout
            if is_finalizing():
                return  # whoever would have let the work finish is gone
            if monotonic() > deadline:
                raise SimulatorError(
                    f"waited {self.timeout:g} s for {cause}"
                    "a stream that is held or in a host function"
                )
            _libcuda.nap()

    def _advance(self, goals: list[Operation]) -> bool:
        """Run as much of what `goals` need as can run now, and say whether that was all."""
        stack = list(goals)
        expanded: set[Operation] = set()
        while stack:
            operation = stack[-1]
            if operation.finished_at is not None:
                stack.pop()
            elif operation not in expanded:
                expanded.add(operation)
                stack.extend(other for other in operation.after if other not in expanded)
            else:
                stack.pop()
                is_early = operation.due is not None and operation.due > self.clock
                is_waiting = operation.work.may_start and not operation.work.may_start()
                stuck = operation.lane.holds or operation.running or is_early or is_waiting
                if not stuck and all(other.finished_at is not None for other in operation.after):
                    self._run(operation)
        return all(goal.finished_at is not None for goal in goals)

    def _run(self, operation: Operation) -> None:
        action = operation.work.action
        if not self._monitor.sticky and self._may_touch_memory(operation):
            if not isinstance(action, HostCall):
                if action is not None:
                    action()
            elif not is_finalizing():
                # A host function gets its own thread, as on hardware, so it cannot block a poll.
                start_new_thread(self._call_host, (operation, action))
                operation.running = True
                return
        self._finish(operation)

    def _may_touch_memory(self, operation: Operation) -> bool:
        work, device = operation.work, operation.lane.context.device
        is_kernel = isinstance(work.parameters, Launch)
        for span in work.spans:
            objection = self._memory.objection(span, device, is_kernel)
            if objection:
                where = f"{span.size} bytes at {span.address:#x}"
                self._monitor.fault(f"{work.name} touched {where}, but {objection}")
                return False
            if span.access == READ_WRITE and not is_kernel:
                for region in self._memory.cover(span.address, span.size):
                    region.written = True
        for region in operation.regions:
            if region.freed and isinstance(region, Mapping):
                self._monitor.fault(f"{work.name} touched {region}, unmapped since it was queued")
                return False
        for region in work.regions:
            # A graph may use new pages mapped at its addresses, but a new allocation there is luck.
            if region.freed and not isinstance(region, Mapping):
                self._monitor.fault(f"{work.name} touched {region}, freed since it was issued")
                return False
        return True

    def _call_host(self, operation: Operation, host: HostCall) -> None:
        function, args = host.call
        _libcuda.locked(self._contexts.mark_in_callback, "a host function")
        try:
            function(*args)
        finally:
            _libcuda.locked(self._contexts.mark_in_callback, None)
            _libcuda.locked(self._finish, operation)

    def _finish(self, operation: Operation) -> None:
        del self._unfinished[operation]
        operation.finished_at = monotonic()
        if operation.lane.last is operation:
            operation.lane.last = None
        for region in operation.regions:
            region.pending -= 1
        on_finish, operation.on_finish = operation.on_finish, None
        operation.work, operation.after, operation.regions = MARKER, [], []
        if on_finish is not None:
            on_finish()
