"""User objects: their references, and when their destructors run."""

from _thread import start_new_thread
from collections import Counter, deque
from contextlib import suppress
from ctypes import CFUNCTYPE, c_void_p
from dataclasses import dataclass
from itertools import count
from sys import is_finalizing
from time import sleep

from allocator.sim import _libcuda
from allocator.sim._contexts import Contexts
from allocator.sim._errors import require
from allocator.sim._monitor import Monitor

_NO_DESTRUCTOR_SYNC = 1
_MOVE = 1
_Destructor = CFUNCTYPE(None, c_void_p)
# A late destructor runs after this many calls, or else once the program has made none for a while.
_LATE_BY_CALLS = 50
_QUIET_SECONDS = 0.2


@dataclass(eq=False, slots=True)
class UserObject:
    handle: int
    pointer: int
    destructor: int
    callers_references: int
    graph_references: int = 0


References = Counter[UserObject]


class UserObjects:
    def __init__(self, monitor: Monitor, contexts: Contexts) -> None:
        self.late: bool | None = None if monitor.strict else False  # None mixes late and early
        self.waiting: deque[tuple[int, UserObject]] = deque()  # (due at call, dead object)
        self._monitor = monitor
        self._contexts = contexts
        self._handles = count(0x50_0000_0000, 16)
        self._live: dict[int, UserObject] = {}
        self._deaths = 0
        self._calls = 0
        self._has_timer = False

    # References

    def create(self, pointer: int, destructor: int, references: int, flags: int) -> int:
        require(destructor and references and flags == _NO_DESTRUCTOR_SYNC)
        handle = next(self._handles)
        self._live[handle] = UserObject(handle, pointer, destructor, references)
        return handle

    def retain(self, handle: int, references: int) -> None:
        require(references)
        self._resolve(handle).callers_references += references

    def release(self, handle: int, references: int) -> None:
        require(references)
        released = self._resolve(handle)
        self._take_from_caller(released, references)
        self._bury_if_dead(released)

    def attach(self, held: References, handle: int, references: int, flags: int) -> None:
        require(references and flags in (0, _MOVE))
        attached = self._resolve(handle)
        if flags == _MOVE:
            self._take_from_caller(attached, references)
        held[attached] += references
        attached.graph_references += references

    def detach(self, held: References, handle: int, references: int) -> None:
        dropped = Counter({self._resolve(handle): references})
        require(references and dropped <= held)
        held -= dropped
        self.let_go(dropped)

    @staticmethod
    def share(held: References) -> References:
        for shared, references in held.items():
            shared.graph_references += references
        return held.copy()

    def let_go(self, held: References) -> None:
        for dropped, references in held.items():
            dropped.graph_references -= references
            self._bury_if_dead(dropped)

    def _resolve(self, handle: int) -> UserObject:
        return self._monitor.look_up(self._live, handle, "user object")

    def _take_from_caller(self, owned: UserObject, references: int) -> None:
        if references > owned.callers_references:
            self._monitor.forbid(f"gave up a reference to user object {owned.handle:#x} twice")
        owned.callers_references -= references

    # Destructors

    def set_late(self, late: bool | None) -> None:
        """Set when destructors run, and restart the mixed pattern so that tests are independent."""
        self.late, self._deaths = late, 0
        self._start_timer()

    def count_call(self) -> None:
        self._calls += 1
        while self.waiting and self.waiting[0][0] <= self._calls and not self.late:
            self._destroy(self.waiting.popleft()[1])

    def run_destructors(self) -> None:
        while self.waiting:
            self._destroy(self.waiting.popleft()[1])

    def _bury_if_dead(self, candidate: UserObject) -> None:
        if candidate.callers_references or candidate.graph_references:
            return
        del self._live[candidate.handle]
        # Late, early, early, late, early, late, late, early, and so on. Having no period, this
        # cannot fall into step with a program's loop.
        is_late = self._deaths.bit_count() % 2 == 0 if self.late is None else self.late
        self._deaths += 1
        if is_late:
            self._calls += 1  # so that a timer that is already running starts afresh
            self.waiting.append((self._calls + _LATE_BY_CALLS, candidate))
            self._start_timer()
        else:
            self._destroy(candidate)

    def _destroy(self, dead: UserObject) -> None:
        if is_finalizing():
            return  # At exit, the destructor's code may be gone.
        self._contexts.mark_in_callback("a user object's destructor")
        try:
            _Destructor(dead.destructor)(dead.pointer)
        finally:
            self._contexts.mark_in_callback(None)

    def _start_timer(self) -> None:
        if self.waiting and not self.late and not self._has_timer and not is_finalizing():
            with suppress(RuntimeError):  # Python has begun to exit
                start_new_thread(self._run_timer, ())
                self._has_timer = True

    def _run_timer(self) -> None:
        """Run late destructors for a program that waits for one without calling CUDA."""
        while True:
            calls = self._calls
            sleep(_QUIET_SECONDS)
            if not _libcuda.locked(self._tick, calls):
                return

    def _tick(self, calls_before: int) -> bool:
        if self._calls == calls_before and not self.late:
            self.run_destructors()
        self._has_timer = bool(self.waiting) and not self.late
        return self._has_timer
