"""The blocks that are held for other processes."""

from collections.abc import Collection

from .. import _core

# Each entry's pool, address and size. Destructors remove them, so there is no lock.
_blocks: dict[int, tuple[_core.PoolCore, int, int]] = {}


class Entry:
    """Marks a block as shared while it lives. A block with several entries counts once."""

    def __init__(self, core: _core.PoolCore, address: int, size: int) -> None:
        self._blocks = _blocks
        _blocks[id(self)] = core, address, size

    def __del__(self) -> None:
        vars(self).get("_blocks", {}).pop(id(self), None)


def bytes_in(cores: Collection[_core.PoolCore]) -> int:
    return sum(size for core, _, size in set(_blocks.copy().values()) if core in cores)
