"""Hand arrays to another process through a queue, and watch memory and file descriptors."""

import multiprocessing
import os
import time

import numpy

import allocator
import allocator.sim
from allocator._cli import console, devices

from . import harness

SIZES = 4 << 10, 1 << 20, 3 << 20
MODES = {"segments": False, "pages": True}
STAGES = 5


def usage() -> tuple[int, int]:
    """This process's resident bytes and open descriptors."""
    return harness.resident_bytes(), len(os.listdir("/proc/self/fd"))


def read(handles, reports, simulated: bool) -> None:
    if simulated:
        allocator.sim.install(strict=True)
    wrong = 0
    for item in iter(handles.get, None):
        if item == "report":
            reports.put((wrong, *usage()))
        else:
            wrong += int((item[1].open()[-64:].get() != item[0]).any())


def hand_over(count: int, expandable: bool, simulated: bool) -> list[list[str]]:
    import cupy

    allocator.install(expandable=expandable)
    context = multiprocessing.get_context("spawn")
    handles, reports, rows = context.Queue(8), context.Queue(), []
    reader = context.Process(target=read, args=(handles, reports, simulated), daemon=True)
    reader.start()
    for stage in range(1, STAGES + 1):
        started = time.perf_counter()
        for index in range(count // STAGES):
            array = cupy.empty(SIZES[index % len(SIZES)], "uint8")
            array[-64:].set(numpy.full(64, index % 251, "uint8"))
            handles.put((index % 251, allocator.share(array)), timeout=60)
        handles.put("report")
        wrong, reader_bytes, reader_files = reports.get(timeout=60)
        each = (time.perf_counter() - started) / (count // STAGES)
        owner_bytes, owner_files = usage()
        sizes = allocator.memory_stats().peak_reserved_bytes, owner_bytes, reader_bytes
        figures = wrong, *(size >> 20 for size in sizes), owner_files, reader_files
        rows.append([f"{stage * count // STAGES:,}", *map(str, figures), f"{each * 1e3:.2f}"])
    handles.put(None)
    reader.join()
    allocator.uninstall()
    return rows


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    if simulated := not devices.has_gpu():
        allocator.sim.install(strict=True)
        print(f"On the {console.SIMULATED}\n")
    header = ["arrays", "wrong", "pool MiB", "owner MiB", "reader MiB", "owner files"]
    for mode, expandable in MODES.items():
        rows = hand_over(50 if options.quick else 10_000, expandable, simulated)
        console.print_table(f"From {mode}", [*header, "reader files", "ms each"], rows)


if __name__ == "__main__":
    main()
