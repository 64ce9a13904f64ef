"""What every call passes first: accounting, injected failures, sticky errors and violations."""

from collections import Counter
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from allocator.sim import _latencies, _libcuda
from allocator.sim._errors import STICKY, CudaError, SimulatorError, Status

_T = TypeVar("_T")

# C answers these calls from its mirror when it can. A partial count would mislead, so none is kept.
MIRRORED = frozenset(
    {
        "cudaGetDevice",
        "cudaStreamIsCapturing",
        "cuStreamIsCapturing",
        "cuStreamGetCaptureInfo",
        "cuStreamGetId",
    }
)


@dataclass(eq=False)
class Injection:
    name: str
    status: int | BaseException
    after: int
    times: int
    fired: int = 0


class Monitor:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.started = False
        self.sticky = 0
        self.calls: Counter[str] = Counter()
        self.driver_seconds = 0.0
        self.violations: list[str] = []
        self.known_calls: set[str] = set()
        self._injections: list[Injection] = []

    def start(self) -> None:
        self.started = True
        self._update_mirror()

    def admit(self, name: str) -> None:
        """Count a call, and fail it in a forked child or if a failure was injected."""
        if _libcuda.forked_after_start():
            self.calls[name] += 1
            raise CudaError(Status.NOT_INITIALIZED)
        if name not in MIRRORED:
            self.calls[name] += 1
        if self._injections:
            self._fire_injection(name)

    def spend(self, call: str, size: int = 0) -> None:
        """Add the time that a call takes on hardware."""
        self.driver_seconds += _latencies.seconds(call, size)

    def check_health(self) -> None:
        if self.sticky:
            raise CudaError(self.sticky)

    def inject(self, name: str, status: int | BaseException, after: int, times: int) -> Injection:
        injection = Injection(name, status, after, times)
        self._injections.append(injection)
        self._update_mirror()
        return injection

    def cancel(self, injection: Injection) -> None:
        if injection in self._injections:
            self._injections.remove(injection)
            _libcuda.drop_later(injection)
            self._update_mirror()

    def clear_errors(self) -> None:
        self.sticky = 0
        for injection in list(self._injections):
            self.cancel(injection)

    def forbid(self, what: str) -> NoReturn:
        """Record undefined behaviour and raise. The record outlasts a swallowed exception."""
        self.violations.append(what)
        raise SimulatorError(what)

    def fault(self, what: str) -> None:
        """Record an illegal access by queued work. Whoever waits next gets the error."""
        self.violations.append(what)
        self.sticky = self.sticky or Status.ILLEGAL_ADDRESS

    def look_up(self, table: dict[int, _T], handle: int, kind: str) -> _T:
        """Resolve a handle. Hardware may return an error for a dead one, or may crash."""
        found = table.get(handle)
        if found is not None:
            return found
        what = f"use of {kind} {handle:#x}, which was destroyed or never existed"
        if self.strict:
            self.forbid(what)
        self.violations.append(what)
        raise CudaError(Status.INVALID_HANDLE)

    def _fire_injection(self, name: str) -> None:
        for injection in self._injections:
            if injection.name != name and (injection.name != "*" or name in MIRRORED):
                continue
            if injection.after:
                injection.after -= 1
                continue
            injection.fired += 1
            if injection.fired == injection.times:
                self.cancel(injection)
            if isinstance(injection.status, BaseException):
                raise injection.status
            if injection.status in STICKY:
                self.sticky = injection.status
            raise CudaError(injection.status)

    def _update_mirror(self) -> None:
        aimed_at_mirror = any(injection.name in MIRRORED for injection in self._injections)
        _libcuda.mirror_process(self.started, not aimed_at_mirror)
