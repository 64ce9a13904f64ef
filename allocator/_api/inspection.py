"""Seeing where the installed allocator's memory went."""

import os
from pathlib import Path
from typing import Any

from .. import _core
from .._cuda.streams import HOST
from .._device.device import devices
from .._history import recording
from .._history.frames import Ignore
from .._history.holders import Holders
from .._history.labels import Label
from .._inspect import peaks, snapshot, stats, summary
from .._inspect.selection import Scope
from .._inspect.snapshot_file import write_snapshot
from .arguments import device_index
from .installation import installed
from .named_pools import Pool, existing_pool

_MAX_ENTRIES = 1_000_000_000


def memory_stats(pool: str | Pool | None = None, device: object = None) -> stats.MemoryStats:
    """Return the `MemoryStats` of one pool, or by default of all pools together.

    `pool` is a `Pool` or its name. `device` is a number or a `cupy.cuda.Device`, by default the
    current one, or "host" for pinned host memory.
    """
    allocator, state = existing_pool(pool, "memory_stats()")
    return stats.stats_of(allocator, _device_or_host(device), state)


def memory_summary(device: object = None) -> str:
    """Return a printable table of the statistics of each pool on `device`.

    The default is the current device. Pinned host memory is shown too, if any has been used.
    """
    allocator = installed("memory_summary()")
    has_pinned = bool(allocator.pinned and allocator.pinned.core.served)
    indices = dict.fromkeys([_device_or_host(device), *[HOST] * has_pinned])
    return summary.Summary.of([summary.Table(allocator, index) for index in indices])


def reset_peak_memory_stats(pool: str | Pool | None = None, device: object = None) -> None:
    """Reset the peaks in `memory_stats()` to the current values.

    It acts on one pool, or by default on all. The arguments are those of `memory_stats()`.
    """
    allocator, only = existing_pool(pool, "reset_peak_memory_stats()")
    if (index := _device_or_host(device)) == HOST:
        peaks.restart_window(stats.up_to_date_host(allocator, only).core, reset_peaks=True)
        return
    others = [] if only else stats.up_to_date_pools(allocator, index)
    for core in allocator.budget(index, only).core, *(other.core for other in others):
        peaks.restart_window(core, reset_peaks=True)


def _device_or_host(device: object) -> int:
    return HOST if isinstance(device, str) and device == "host" else device_index(device)


def track(
    device: object = None, *, pool: str | Pool | None = None, this_thread: bool = False
) -> peaks.Usage:
    """Return a context manager that measures the memory allocated inside a `with` block.

    The object that it yields has `peak_bytes`, `net_bytes`, `allocations` and `holders()`. Such
    blocks can be nested.

    By default it counts all pools and all threads on the current device. With `pool` it counts only
    that pool, and with `this_thread=True` only the thread that enters the block.
    """
    if this_thread not in (True, False):
        raise TypeError(f"this_thread must be True or False, not {this_thread!r}")
    allocator, state = existing_pool(pool, "track()")
    return peaks.Usage(Scope(allocator, device_index(device), state), this_thread)


def holders(
    at: str = "now",
    *,
    pool: str | Pool | None = None,
    device: object = None,
    top: int | None = 10,
    ignore: Ignore = (),
) -> Holders:
    """Return the source lines that hold the most memory, as `Holder` rows that print as a table.

    Call `record_history()` before the work. `at` is "now" or "peak". `top` is the most rows to
    return, or None for all. `ignore` names functions, files or packages whose memory is charged to
    their callers. By default it covers all pools on the current device.
    """
    allocator, state = existing_pool(pool, "holders()")
    return Scope(allocator, device_index(device), state).holders(at, top, ignore)


def label(name: str) -> Label:
    """Name a phase of the program, as a context manager or a decorator.

    The name is shown with that phase's allocations in `holders()`, snapshots and the report. It
    applies to the thread that enters it.
    """
    if not isinstance(name, str):
        raise TypeError(f"a label must be a string, as in label('load'), not {name!r}")
    if not name:
        raise ValueError("a label cannot be empty")
    return Label(name)


def layout_key(device: object = None) -> str:
    """Return a digest of where every block lies, on one device or by default on all.

    The same sequence of calls gives the same key, so it shows whether two runs allocate alike.
    """
    indices = sorted(devices) if device is None else [device_index(device)]
    return snapshot.layout_digest(installed("layout_key()"), indices)


def record_history(
    enabled: bool = True, *, max_entries: int = 100_000, max_frames: int = 32
) -> None:
    """Record allocations and frees, for `holders()`, snapshots and the report.

    The last `max_entries` events are kept, with up to `max_frames` frames of each Python stack.
    Each call drops the events recorded so far. `record_history(False)` stops recording.
    """
    if enabled not in (True, False, None):
        raise TypeError(f"enabled must be True or False, not {enabled!r}")
    _require_between("max_entries", max_entries, 1, _MAX_ENTRIES)
    _require_between("max_frames", max_frames, 0, _core.MAX_FRAMES)
    recording.restart(max_entries if enabled else 0, max_frames)


def _require_between(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")


def memory_snapshot() -> dict[str, Any]:
    """Return every segment and block, and any recorded history, in PyTorch's snapshot format."""
    return snapshot.take_snapshot(installed("memory_snapshot()"))


def dump_snapshot(path: str | os.PathLike[str]) -> None:
    """Write `memory_snapshot()` to a file, in the format that the file's suffix names.

    The suffixes .json, .pickle and .pkl give the snapshot itself, and .html gives a report to open
    in a browser. An existing file is replaced only once the new one is complete.
    """
    taken = snapshot.take_snapshot(installed("dump_snapshot()"))
    if os.fspath(path).lower().endswith((".html", ".htm")):
        from .._inspect.report import write_report

        write_report(taken, path, Path(path).stem)
    else:
        write_snapshot(taken, path)
