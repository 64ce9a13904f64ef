"""The two CSV formats: this project's traces and RMM's allocation logs."""

import re
from collections.abc import Hashable

from allocator._files import TruncatedError
from allocator._options import parse_conf
from allocator._replay.readers.cells import NumberReader, quote
from allocator._replay.readers.devices import Devices
from allocator._replay.readers.table import Table, is_filler
from allocator._replay.trace import DEFAULT_POOL, DEFAULT_STREAM, TraceBuilder

_TRACE_COLUMNS = ("op", "id", "size", "stream")
_RMM_COLUMNS = ("action", "pointer", "size", "stream")

# What `tail` or `grep` leaves of an RMM log has no header.
_RMM_ROW = r"[\d:.]+,(allocate|free),0x[0-9a-f]+,\d+,\w+"
_RMM_WITHOUT_HEADER = {
    re.compile(rf"\d+,{_RMM_ROW}"): ("thread", "time", *_RMM_COLUMNS),
    re.compile(_RMM_ROW): ("time", *_RMM_COLUMNS),
}
# An action or a pointer, as a whole cell
_RMM_EVENT = re.compile(
    r"""(^|[,;\t|])[\s"]*(allocate(\s+failure)?|free|0x[0-9a-f]+)[\s"]*[,;\t|]""", re.IGNORECASE
)

_CUDA_STREAM_LEGACY = 1
_CUDA_STREAM_PER_THREAD = 2


def add_rows(table: Table, devices: Devices) -> None:
    """Add the events of a table in either format."""
    layout = table.find_header([_TRACE_COLUMNS, _RMM_COLUMNS], _RMM_WITHOUT_HEADER)
    try:
        if layout == _TRACE_COLUMNS:
            _add_trace_rows(table, devices)
        else:
            _add_rmm_rows(table, devices.current)
    except (ValueError, TruncatedError) as error:
        # A process may die with its log piped to gzip. Our own traces are written whole.
        is_cut = table.row_may_be_cut if isinstance(error, ValueError) else layout == _RMM_COLUMNS
        if not is_cut:
            raise
        devices.notes.append(
            "the file is cut short, as when its process dies; only its whole rows are used"
        )
    if table.lines_skipped:
        devices.notes.append(f"lines that are not events are skipped: {table.lines_skipped:,}")


def _add_trace_rows(table: Table, devices: Devices) -> None:
    number = NumberReader(table.separator).read
    for row in table.rows((*_TRACE_COLUMNS, "pool", "options")):
        op, key, size, stream, pool, options = row
        pool, builder = pool.strip() or DEFAULT_POOL, devices.current
        match op.strip().lower():
            case "a":
                builder.allocate(
                    number(key, "id"), number(size, "size"), number(stream, "stream"), pool
                )
            case "f":
                allocated = builder.free(number(key, "id"))
                if size.strip() and (freed := number(size, "size")) != allocated:
                    raise ValueError(
                        f"block {key.strip()} was allocated with size {allocated}, "
                        f"but is freed with size {freed}"
                    )
            case "fail":
                builder.fail(number(size, "size"), number(stream, "stream"), pool)
            case "pool":
                builder.set_options(pool, parse_conf(options))
            case "trim":
                builder.trim(pool)
            case "close":
                builder.close(pool)
            case "pause":
                builder.pause(pool)
            case "resume":
                builder.resume(pool)
            case "device":
                devices.switch_to(number(key, "id"))
            case "gap":
                builder.mark_gap(options.strip())
            case "attach":
                builder.notes.append(
                    f"{quote(options.strip())} was attached, and its arrays are not recorded"
                )
            case "capture":
                if (sharing := options.strip().lower()) not in ("", "shared"):
                    raise ValueError(
                        f"a capture's options are 'shared' or empty, not {quote(options)}"
                    )
                builder.capture(number(key, "id"), number(stream, "stream"), pool, bool(sharing))
            case "end":
                builder.end_capture(number(key, "id"))
            case "destroy":
                builder.destroy(number(key, "id"))
            case _ if not is_filler(row, _TRACE_COLUMNS):
                raise ValueError(
                    f"op must be 'a' or 'f', not {quote(op)} (or one of fail, pool, trim, close, "
                    "pause, resume, capture, end, destroy, device, gap and attach)"
                )


def _add_rmm_rows(table: Table, builder: TraceBuilder) -> None:
    number = NumberReader(table.separator).read

    def read_pointer(cell: str, column: str) -> int:
        return 0 if cell.strip().lower() == "(nil)" else number(cell, column)

    def read_stream(cell: str, thread: str) -> Hashable:
        handle = read_pointer(cell, "stream")
        if handle == _CUDA_STREAM_PER_THREAD:
            return handle, *thread.split()[-1:]
        return DEFAULT_STREAM if handle == _CUDA_STREAM_LEGACY else handle

    def is_foreign(line: str) -> bool:
        """Whether a line is no event, such as the program's own output or a repeated header."""
        return not _RMM_EVENT.search(line)

    # A launcher may put a rank or a time in front of every line, the header's too.
    table.header = ["thread" if name.endswith("thread") else name for name in table.header]
    for row in table.rows((*_RMM_COLUMNS, "thread"), is_foreign):
        action, pointer, size, stream, thread = row
        match " ".join(action.lower().split()):
            case "allocate":
                address, requested = read_pointer(pointer, "pointer"), number(size, "size")
                if address:
                    builder.allocate(hex(address), requested, read_stream(stream, thread))
                elif requested:
                    raise ValueError(f"{requested} bytes are allocated at a null pointer")
            case "free":
                address = read_pointer(pointer, "pointer")
                if builder.is_live(hex(address)):
                    builder.free(hex(address))
                elif address:
                    builder.free_older(number(size, "size"), read_stream(stream, thread))
            case "allocate failure":
                builder.fail(number(size, "size"), read_stream(stream, thread))
            case _ if not is_filler(row, _RMM_COLUMNS):
                raise ValueError(
                    f"action must be 'allocate', 'free' or 'allocate failure', not {quote(action)}"
                )
