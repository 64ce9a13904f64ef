"""The settings and the result of one run."""

import signal
from typing import Any, NamedTuple

CUPY, DEFAULT, EXPANDABLE = "cupy", "default", "expandable"
TITLES = {CUPY: "CuPy's pool", DEFAULT: "install()", EXPANDABLE: "install(expandable=True)"}


class Settings(NamedTuple):
    allocator: str
    options: dict[str, Any]
    simulated_bytes: int | None


class Result(NamedTuple):
    allocator: str
    exit_status: int  # minus the signal's number, if one ended it
    seconds: float
    held_on: dict[int, int]  # the peak, by device
    live: int
    driver_calls: int
    waits: int
    ooms: int
    processes: int  # how many processes allocated
    installs: bool  # The program called install() itself.
    bypassed: bool  # The program gave CuPy an allocator of its own.

    @property
    def held(self) -> int:
        return sum(self.held_on.values())

    @property
    def ending(self) -> str:
        killers = {-each.value: f"killed by {each.name}" for each in signal.Signals}
        return killers.get(self.exit_status, str(self.exit_status))

    def as_dict(self) -> dict[str, object]:
        return {
            "allocator": self.allocator,
            "peak_reserved_bytes": self.held,
            "peak_allocated_bytes": self.live,
            "driver_calls": self.driver_calls,
            "waits": self.waits,
            "ooms": self.ooms,
            "wall_seconds": self.seconds,
            "exit_status": self.exit_status,
        }
