"""Arrays that the program has dropped while a graph uses them.

A replay's graphs have no nodes, so a trace keeps each such block live until it is really free.
"""

from .. import _core
from .._history import recording


def graph_bytes(core: _core.PoolCore) -> int:
    return _core.measure(core, ())["graph_bytes"]


class HeldBlocks:
    def __init__(self) -> None:
        self._rows: dict[str, tuple[_core.PoolCore, int]] = {}
        self._graph_bytes: dict[_core.PoolCore, int] = {}  # as last seen

    def add(self, row: str, core: _core.PoolCore, address: int) -> None:
        self._rows[row] = core, address
        self._graph_bytes[core] = graph_bytes(core)

    def may_be_released(self) -> bool:
        """Whether graph bytes changed, the only sign that a graph with no requests is gone."""
        return any(graph_bytes(core) != seen for core, seen in list(self._graph_bytes.items()))

    def take_released(self) -> list[str]:
        """Take the free rows of blocks that no graph holds now. Paused pools' rows must wait."""
        self._graph_bytes = {core: graph_bytes(core) for core, _ in list(self._rows.values())}
        if not (rows := {row: at for row, at in self._rows.copy().items() if not at[0].paused}):
            return []
        dump = recording.dump({core for core, _ in rows.values()})
        starts = {serial: address for _, serial, address, *_ in dump.segments}
        held = {starts[b.segment] + b.offset for b in dump.blocks if b.state == _core.BLOCK_HELD}
        released = [row for row, (_, address) in rows.items() if address not in held]
        for row in released:
            del self._rows[row]
        return released
