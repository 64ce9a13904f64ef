"""The controls of an installed simulator."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING, Protocol, Self

from allocator._sizes import format_bytes, parse_bytes
from allocator.sim._notes import notes

if TYPE_CHECKING:
    from allocator.sim._devices import Device
    from allocator.sim._machine import Machine
    from allocator.sim._monitor import Injection
    from allocator.sim._work import Lane

_OLDEST_DRIVER = 12000
_MAX_PARAMETER_BYTES = 32764


class _Stream(Protocol):
    @property
    def ptr(self) -> int: ...


class Hold:
    """Keeps a stream's work from finishing, until `release()` or the end of a `with` block."""

    def __init__(self, machine: Machine, lane: Lane) -> None:
        self._machine = machine
        self._lane: Lane | None = lane

    def release(self) -> None:
        """Let the work finish. Any thread may call this, any number of times."""
        self._machine.locked(self._release)

    def _release(self) -> None:
        if self._lane is not None:
            self._lane.holds -= 1
            self._lane = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Failure:
    """An injected failure, armed until it is spent, cancelled, or its `with` block ends."""

    def __init__(self, machine: Machine, injection: Injection) -> None:
        self._machine = machine
        self._injection = injection

    @property
    def fired(self) -> int:
        """How many calls it has failed."""
        return self._injection.fired

    def cancel(self) -> None:
        self._machine.locked(self._machine.monitor.cancel, self._injection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()


class Simulator:
    """What `allocator.sim.install()` returns."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.devices: tuple[Device, ...] = tuple(machine.devices)
        #: How often each CUDA function was called, failed calls included.
        self.calls: Counter[str] = machine.monitor.calls
        #: Undefined behaviour seen so far, even where a destructor swallowed the exception.
        self.violations: list[str] = machine.monitor.violations
        #: A sentence for each kind of estimate that the figures so far rest on.
        self.notes: list[str] = notes

    def __repr__(self) -> str:
        size = format_bytes(self.devices[0].capacity)
        return f"<Simulator: {len(self.devices)} x {size}{', strict' if self.strict else ''}>"

    @property
    def strict(self) -> bool:
        return self._machine.monitor.strict

    @property
    def started(self) -> bool:
        """Whether anything has initialised CUDA."""
        return self._machine.monitor.started

    @property
    def used_bytes(self) -> int:
        """Device memory in use, on all devices together."""
        return self._machine.usage.used_bytes

    @property
    def peak_bytes(self) -> int:
        """The highest `used_bytes` since `reset_peak()`."""
        return self._machine.usage.peak_bytes

    @property
    def waits(self) -> int:
        """How many times a call has made the host wait for unfinished work."""
        return self._machine.scheduler.waits

    @property
    def driver_seconds(self) -> float:
        """The time that the calls so far would take at the latencies of an idle H200."""
        return self._machine.monitor.driver_seconds

    @property
    def clock(self) -> float:
        """The device's time, in seconds. Only `advance()` and waits for timed work move it."""
        return self._machine.scheduler.clock

    @property
    def duration(self) -> float | None:
        """How long each kernel, copy or fill that is queued from now on takes by the `clock`.

        With `math.inf` it lasts until `drain()`. With None it runs when something waits for it.
        """
        return self._machine.scheduler.duration

    @duration.setter
    def duration(self, seconds: float | None) -> None:
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise ValueError(f"duration must be 0 or more seconds, or None, not {seconds!r}")
        self._machine.scheduler.duration = seconds

    def advance(self, seconds: float) -> None:
        """Let time pass on the host, and run the work that falls due meanwhile."""
        if not (isinstance(seconds, int | float) and 0 <= seconds < inf):
            raise ValueError(f"seconds must be a finite number, 0 or more, not {seconds!r}")
        self._machine.locked(self._machine.scheduler.run_until, self.clock + seconds)

    @property
    def late_destructors(self) -> bool | None:
        """When user objects' destructors run: at `drain()` if true, and at once if false.

        With None, which is how strict mode starts, some run at once and some a little later.
        """
        return self._machine.user_objects.late

    @late_destructors.setter
    def late_destructors(self, late: bool | None) -> None:
        choice = None if late is None else bool(late)
        self._machine.locked(self._machine.user_objects.set_late, choice)

    @property
    def host_bytes(self) -> int:
        """The limit on `overflow`. It may exceed RAM, as unwritten memory costs nothing."""
        return max(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 32 << 30)

    @property
    def timeout(self) -> float:
        """Seconds after which a wait that cannot finish raises `SimulatorError`."""
        return self._machine.scheduler.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._machine.scheduler.timeout = seconds

    @property
    def driver_version(self) -> int:
        """The driver's version, such as 12020 for CUDA 12.2. Newer functions are absent."""
        return self._machine.driver_version

    @driver_version.setter
    def driver_version(self, version: int) -> None:
        if not isinstance(version, int) or not _OLDEST_DRIVER <= version < 2**31:
            raise ValueError(f"driver_version must be {_OLDEST_DRIVER} or more, not {version!r}")
        self._machine.driver_version = version

    @property
    def reserved_addresses(self) -> int:
        """How many bytes of addresses are reserved now."""
        return self._machine.virtual.reserved_addresses

    @property
    def address_limit(self) -> int | None:
        """The most bytes of addresses that may be reserved at once, or None for no limit."""
        return self._machine.virtual.address_limit

    @address_limit.setter
    def address_limit(self, size: int | str | None) -> None:
        limit = None if size is None else parse_bytes(size, "address_limit")
        self._machine.virtual.address_limit = limit

    def reset_peak(self) -> None:
        def reset() -> None:
            for usage in (self._machine.usage, *self.devices):
                usage.peak_bytes = usage.used_bytes

        self._machine.locked(reset)

    def resize(self, memory: int | str) -> None:
        """Set the capacity of every device. What is already allocated stays."""
        capacity = parse_bytes(memory, "memory")
        for device in self.devices:
            self._machine.locked(setattr, device, "capacity", capacity)

    def hold(self, stream: _Stream | int) -> Hold:
        """Keep the work of a CuPy stream or a handle, queued or to come, from finishing."""
        handle = stream if isinstance(stream, int) else stream.ptr
        return Hold(self._machine, self._machine.locked(self._machine.streams.hold, handle))

    def make_kernel(self, parameter_sizes: Iterable[int], *, library: bool = False) -> int:
        """A new CUfunction for cuLaunchKernel, or with `library` a CUkernel.

        It computes nothing, but faults if a word of its arguments points at memory that is gone.
        """
        sizes = tuple(parameter_sizes)
        if (
            not all(isinstance(n, int) and n > 0 for n in sizes)
            or sum(sizes) > _MAX_PARAMETER_BYTES
        ):
            raise ValueError(
                "parameter_sizes must be positive byte counts, "
                f"at most {_MAX_PARAMETER_BYTES} in all, not {sizes!r}"
            )
        create = self._machine.functions.create
        return self._machine.locked(create, "from make_kernel()", sizes, bool(library)).handle

    def drain(self) -> None:
        """Run everything that is queued, and then any destructors that were put off."""
        self._machine.locked(self._machine.scheduler.drain)
        self._machine.locked(self._machine.user_objects.run_destructors)

    def fail(
        self, name: str, status: int | BaseException = 2, after: int = 0, times: int = 1
    ) -> Failure:
        """Let `after` calls of the CUDA function `name` through, then fail the next `times`.

        "*" matches every counted call. `status` is a CUDA error code or an exception to raise.
        """
        monitor = self._machine.monitor
        if name != "*" and name not in monitor.known_calls:
            raise ValueError(f"name must be '*' or a modelled call like 'cudaMalloc', not {name!r}")
        if not isinstance(status, BaseException) and not (isinstance(status, int) and status > 0):
            raise ValueError(f"status must be an error code or an exception, not {status!r}")
        if after < 0 or times < 1:
            raise ValueError(f"after must be at least 0 and times at least 1, not {after}, {times}")
        injection = self._machine.locked(monitor.inject, name, status, after, times)
        return Failure(self._machine, injection)

    def clear_errors(self) -> None:
        """Drop injected failures and any sticky error. On hardware that takes a new process."""
        self._machine.locked(self._machine.monitor.clear_errors)
