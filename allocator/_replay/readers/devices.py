"""A file may hold several devices, of which a replay takes one."""

from collections.abc import Iterable
from dataclasses import replace

from allocator._replay.trace import Trace, TraceBuilder
from allocator._sizes import format_bytes


def left_out_note(device: int, others: Iterable[str]) -> str:
    names = ", ".join(others)
    return f"this is device {device} alone, and --device chooses another; left out: {names}"


class Devices:
    """The parts of a CSV file. Rows above its first `device` row are of device 0."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._are_named = False
        self.current = TraceBuilder(name)
        self._builders = {0: self.current}
        self.notes: list[str] = []  # These apply to the whole file.

    def switch_to(self, device: int) -> None:
        self._are_named = True
        self.current = self._builders.setdefault(device, TraceBuilder(self._name))

    def build(self, wanted: int | None) -> Trace:
        """The trace of device `wanted`, or by default of the one that needs the most memory."""
        traces = {device: builder.build() for device, builder in sorted(self._builders.items())}
        device = max(traces, key=lambda each: traces[each].needed_bytes)
        used = [each for each in traces if traces[each].needed_bytes]
        if wanted is not None and self._are_named and used:
            if wanted not in used:
                known = ", ".join(map(str, used))
                raise ValueError(f"the trace has nothing of device {wanted}, only of {known}")
            device = wanted
        others = [
            f"device {each} ({format_bytes(traces[each].peak_live_bytes)} at its peak)"
            for each in used
            if each != device
        ]
        notes = self.notes + [left_out_note(device, others)] * bool(others)
        return replace(traces[device], notes=(*notes, *traces[device].notes))
