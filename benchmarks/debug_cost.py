"""What debug mode costs in time and memory, against the same pool without it."""

import allocator
from allocator._cli import console
from allocator._cuda.cupy import cupy
from allocator._sizes import MiB, format_bytes

from . import harness

_LIVE = 8


def _loop(size: int, count: int, debug: bool) -> tuple[float, int]:
    """The seconds for an allocation and a free, and the peak of reserved bytes."""
    clock = harness.own_clock()
    with harness.installed({"debug": debug}) as pool:
        live = [pool.malloc(size) for _ in range(_LIVE)]
        for _ in range(2):  # The first pass fills the quarantine.
            began = clock()
            for index in range(count):
                live[index % _LIVE] = pool.malloc(size)
            cupy.cuda.runtime.deviceSynchronize()
            seconds = (clock() - began) / count
        live.clear()
        return seconds, allocator.memory_stats().peak_reserved_bytes


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.choose_device()
    cases = {1024: 20, MiB: 20} if options.quick else {1024: 2000, MiB: 300, 16 * MiB: 40}
    # Debug mode leaves CuPy's frees a little slower for good, so it goes second.
    off, on = (
        {size: _loop(size, n, debug) for size, n in cases.items()} for debug in (False, True)
    )
    rows = [
        [
            format_bytes(size),
            *(harness.nanoseconds(each[size][0]) for each in (off, on)),
            f"{on[size][0] / off[size][0]:,.0f}",
            *(format_bytes(each[size][1]) for each in (off, on)),
        ]
        for size in cases
    ]
    header = ["size", "off", "on", "times slower", "peak, off", "peak, on"]
    console.print_table(f"An allocation and a free, among {_LIVE} live arrays", header, rows)


if __name__ == "__main__":
    main()
