"""The allocation history inside a memory snapshot, ours or PyTorch's."""

from collections.abc import Iterator

from allocator._inspect.history import SEGMENT_SIGNS, Record, free_action
from allocator._replay.readers.cells import quote
from allocator._replay.readers.devices import left_out_note
from allocator._replay.trace import DEFAULT_POOL, TraceBuilder

_ACTIONS = {
    *SEGMENT_SIGNS,
    *("alloc", "free_requested", "free_completed", "oom", "annotate", "snapshot"),
}


def add_history(snapshot: Record, device: int | None, builder: TraceBuilder) -> None:
    """Add one device's history, after the blocks that were live before it began."""
    histories: list[list[Record]] = snapshot["device_traces"]
    device = _choose_device(snapshot, device, builder)
    history = histories[device]
    free = free_action(history)
    events = [entry for entry in history if entry["action"] in ("alloc", free)]
    pools = _Pools(snapshot, device, builder)

    # The history is a ring. A block older than its first entry shows either as a free with no
    # allocation, or as a live block that no entry mentions.
    first_mention = {entry["addr"]: entry for entry in reversed(events)}
    older = {
        address: (entry["size"], entry["stream"], entry.get("pool_id"))
        for address, entry in first_mention.items()
        if entry["action"] == free
    }
    for segment, block in _live_blocks(snapshot, device):
        if block["address"] not in first_mention:
            pool_id = segment["segment_pool_id"]
            older[block["address"]] = block["requested_size"], segment["stream"], pool_id
    for address, (size, stream, pool_id) in sorted(older.items()):
        builder.allocate(hex(address), size, stream, pools.meet(pool_id))

    capturing: dict[int, int] = {}  # by stream
    # A pause shows as the free of every block, and a resume as the allocation of those left.
    paused: dict[object, dict[str, Record]] = {}  # by pool, each block's last entry while paused
    for index, entry in enumerate(history):
        stream, pool = entry["stream"], pools.meet(pool_id := entry.get("pool_id"))
        try:
            match entry["action"], entry.get("name"):
                case "annotate", "pause" if not capturing:
                    builder.pause(pool)
                    paused[pool_id] = {}
                case "annotate", "resume":
                    _resume(builder, pool, paused.pop(pool_id, {}))
                case action, _ if action in ("alloc", free) and pool_id in paused:
                    paused[pool_id][hex(entry["addr"])] = entry
                case "alloc", _:
                    builder.allocate(hex(entry["addr"]), entry["size"], stream, pool)
                case "oom", _:
                    builder.fail(entry["size"], stream, pool)
                case "annotate", "capture_begin" if stream and stream not in capturing:
                    builder.capture(capturing.setdefault(stream, index), stream)
                case "annotate", "capture_end" if stream in capturing:
                    builder.end_capture(capturing.pop(stream))
                case action, _ if action == free:
                    builder.free(hex(entry["addr"]))
        except ValueError as error:
            raise ValueError(f"device_traces[{device}][{index}]: {error}") from None

    builder.notes += [f"it is not complete: {gap}" for gap in snapshot.get("gaps", ())]
    if unknown := [entry["action"] for entry in history if entry["action"] not in _ACTIONS]:
        builder.notes.append(
            f"entries with an unknown action, such as {quote(unknown[0])}, are skipped: "
            f"{len(unknown):,}"
        )
    if snapshot.get("dropped_events") or older or _reserved_before(snapshot, device):
        builder.notes.append(
            "the history starts after the program did, or its ring has wrapped, so an earlier and "
            "higher peak may be missing; record from the start, with more max_entries"
        )
    if any(entry.get("name") == "capture_begin" for entry in history):
        builder.notes.append(
            "a snapshot does not say when graphs go or which share memory, so each keeps its own "
            "to the end; `run --trace` records both"
        )


class _Pools:
    """Opens each pool at its first entry, since history does not say when pools open or close."""

    def __init__(self, snapshot: Record, device: int, builder: TraceBuilder) -> None:
        self._unmet = {pool["id"]: pool for pool in snapshot.get("pools", ())}
        self._names: dict[object, str] = {}
        self._open: set[str] = set()
        self._device, self._builder = device, builder
        mentioned = {entry.get("pool_id") for entry in snapshot["device_traces"][device]}
        for pool_id, pool in list(self._unmet.items()):
            if pool_id not in mentioned and self._reserve(pool):
                self.meet(pool_id)

    def meet(self, pool_id: object) -> str:
        if pool := self._unmet.pop(pool_id, None):
            name = self._names[pool_id] = pool["name"] or DEFAULT_POOL
            if name in self._open and name != DEFAULT_POOL:
                self._builder.close(name)
            self._open.add(name)
            if size := self._reserve(pool):
                self._builder.set_options(name, {"reserve": size})
        return self._names.get(pool_id, DEFAULT_POOL)

    def _reserve(self, pool: Record) -> int:
        return int(sum(pool.get("reserve_bytes", ())[self._device : self._device + 1]))


def _resume(builder: TraceBuilder, pool: str, last_entries: dict[str, Record]) -> None:
    for block, entry in last_entries.items():
        if entry["action"] != "alloc" and builder.is_live(block):
            builder.free(block)
    builder.resume(pool)
    for block, entry in last_entries.items():
        if entry["action"] == "alloc" and not builder.is_live(block):
            builder.allocate(block, entry["size"], entry["stream"], pool)


def _reserved_before(snapshot: Record, device: int) -> bool:
    """Whether the history fails to explain all the memory that is reserved at its end."""
    history = snapshot["device_traces"][device]
    explained = sum(SEGMENT_SIGNS.get(entry["action"], 0) * entry["size"] for entry in history)
    segments = (segment for segment in snapshot["segments"] if segment["device"] == device)
    return bool(sum(segment["total_size"] for segment in segments) > explained)


def _choose_device(snapshot: Record, wanted: int | None, builder: TraceBuilder) -> int:
    allocations = {
        device: count
        for device, history in enumerate(snapshot["device_traces"])
        if (count := sum(entry["action"] in ("alloc", "oom") for entry in history))
    }
    if not allocations and snapshot.get("history_is_on"):
        raise ValueError("the snapshot's history was on, but has no allocations")
    if not allocations:
        raise ValueError(
            "the snapshot has no history of allocations; call allocator.record_history() or "
            "torch.cuda.memory._record_memory_history() before the work to be replayed"
        )
    if wanted is None:
        wanted = max(allocations, key=allocations.__getitem__)
    if wanted not in allocations:
        others = ", ".join(map(str, allocations))
        raise ValueError(f"the snapshot has no history for device {wanted}, only for {others}")
    if left_out := [f"device {device}" for device in allocations if device != wanted]:
        builder.notes.append(left_out_note(wanted, left_out))
    return wanted


def _live_blocks(snapshot: Record, device: int) -> Iterator[tuple[Record, Record]]:
    for segment in snapshot["segments"]:
        if segment["device"] == device:
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    yield segment, block
