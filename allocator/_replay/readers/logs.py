"""The two CSV formats: this project's traces and RMM's allocation logs."""

from collections.abc import Hashable

from allocator._replay.readers.cells import NumberReader, quote
from allocator._replay.readers.table import Table, is_filler
from allocator._replay.trace import DEFAULT_STREAM, TraceBuilder

_TRACE_COLUMNS = ("op", "id", "size", "stream")
_RMM_COLUMNS = ("thread", "action", "pointer", "size", "stream")

_CUDA_STREAM_LEGACY = 1
_CUDA_STREAM_PER_THREAD = 2


def add_rows(table: Table, builder: TraceBuilder) -> None:
    """Add the events of a table in either format."""
    if table.find_header([_TRACE_COLUMNS, _RMM_COLUMNS]) == _TRACE_COLUMNS:
        _add_trace_rows(table, builder)
    else:
        _add_rmm_rows(table, builder)


def _add_trace_rows(table: Table, builder: TraceBuilder) -> None:
    number = NumberReader(table.separator).read
    for row in table.rows(_TRACE_COLUMNS):
        op, block, size, stream = row
        match op.strip().lower():
            case "a":
                builder.allocate(
                    number(block, "id"), number(size, "size"), number(stream, "stream")
                )
            case "f":
                allocated = builder.free(number(block, "id"))
                if size.strip() and (freed := number(size, "size")) != allocated:
                    raise ValueError(
                        f"block {block.strip()} was allocated with size {allocated}, "
                        f"but is freed with size {freed}"
                    )
            case _ if not is_filler(row, _TRACE_COLUMNS):
                raise ValueError(f"op must be 'a' or 'f', not {quote(op)}")


def _add_rmm_rows(table: Table, builder: TraceBuilder) -> None:
    number = NumberReader(table.separator).read

    def read_pointer(cell: str, column: str) -> int:
        return 0 if cell.strip().lower() == "(nil)" else number(cell, column)

    def read_stream(cell: str, thread: str) -> Hashable:
        handle = read_pointer(cell, "stream")
        if handle == _CUDA_STREAM_PER_THREAD:
            return handle, number(thread, "thread")
        return DEFAULT_STREAM if handle == _CUDA_STREAM_LEGACY else handle

    for row in table.rows(_RMM_COLUMNS):
        thread, action, pointer, size, stream = row
        match " ".join(action.lower().split()):
            case "allocate":
                address, requested = read_pointer(pointer, "pointer"), number(size, "size")
                if address:
                    builder.allocate(hex(address), requested, read_stream(stream, thread))
                elif requested:
                    raise ValueError(f"{requested} bytes are allocated at a null pointer")
            case "free":
                if address := read_pointer(pointer, "pointer"):
                    builder.free(hex(address))
            case "allocate failure":
                pass
            case _ if not is_filler(row, _RMM_COLUMNS):
                raise ValueError(
                    f"action must be 'allocate', 'free' or 'allocate failure', not {quote(action)}"
                )
