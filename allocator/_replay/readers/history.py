"""The allocation history inside a memory snapshot, ours or PyTorch's."""

from collections.abc import Iterator
from typing import Any

from allocator._replay.trace import TraceBuilder

Record = dict[str, Any]


def add_history(snapshot: Record, device: int | None, builder: TraceBuilder) -> None:
    """Add one device's history, after the blocks that were live before it began."""
    histories: list[list[Record]] = snapshot["device_traces"]
    device = _choose_device(histories, device)
    history = histories[device]
    free = _free_action(history)
    events = [
        (index, entry) for index, entry in enumerate(history) if entry["action"] in ("alloc", free)
    ]

    # The history is a ring. A block older than its first entry shows either as a free with no
    # allocation, or as a live block that no entry mentions.
    first_mention = {entry["addr"]: entry for _, entry in reversed(events)}
    older = {
        address: (entry["size"], entry["stream"])
        for address, entry in first_mention.items()
        if entry["action"] == free
    }
    for segment, block in _live_blocks(snapshot, device):
        if block["address"] not in first_mention:
            older[block["address"]] = block["requested_size"], segment["stream"]
    for address in sorted(older):
        builder.allocate(hex(address), *older[address])

    for index, entry in events:
        try:
            if entry["action"] == free:
                builder.free(hex(entry["addr"]))
            else:
                builder.allocate(hex(entry["addr"]), entry["size"], entry["stream"])
        except ValueError as error:
            raise ValueError(f"device_traces[{device}][{index}]: {error}") from None


def _choose_device(histories: list[list[Record]], wanted: int | None) -> int:
    allocations = {
        device: count
        for device, history in enumerate(histories)
        if (count := sum(entry["action"] == "alloc" for entry in history))
    }
    if not allocations:
        raise ValueError(
            "the snapshot has no history of allocations; call allocator.record_history() or "
            "torch.cuda.memory._record_memory_history() before the work to be replayed"
        )
    if wanted is None:
        return max(allocations, key=allocations.__getitem__)
    if wanted not in allocations:
        others = ", ".join(map(str, allocations))
        raise ValueError(f"the snapshot has no history for device {wanted}, only for {others}")
    return wanted


def _free_action(history: list[Record]) -> str:
    """Of the two entries that a free leaves, the one to replay.

    The request is what the program did. The completion is when the recorded allocator noticed
    that other streams were done, and a replay takes all device work as finished. Completions
    serve only where the recording left the requests out.
    """
    requested = any(entry["action"] == "free_requested" for entry in history)
    return "free_requested" if requested else "free_completed"


def _live_blocks(snapshot: Record, device: int) -> Iterator[tuple[Record, Record]]:
    for segment in snapshot["segments"]:
        if segment["device"] == device:
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    yield segment, block
