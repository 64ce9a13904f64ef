"""Every allocation as a few numbers, from which the page adds up the holders of any moment."""

from collections import Counter
from itertools import pairwise

from allocator._history.holders import Held, holder_key
from allocator._inspect.history import Allocation, PoolId, Record
from allocator._inspect.report.stacks import StackTable, label


class Sources:
    """Numbers each combination of stack, pool and label, and says which holder it is part of."""

    def __init__(self, pools: dict[PoolId, int], stacks: StackTable) -> None:
        self.rows: list[Record] = []
        self._pools = pools
        self._stacks = stacks
        self._numbers: dict[tuple[int, int, str | None], int] = {}
        self._holders: dict[object, int] = {}

    def _number(self, block: Allocation) -> int:
        key = stack, pool, name = (
            self._stacks.number(block.frames),
            self._pools[block.pool],
            block.label,
        )
        if key not in self._numbers:
            self._numbers[key] = len(self.rows)
            line = holder_key(Held(0, block.frames, str(pool), name), self._stacks.attribution)
            holder = self._holders.setdefault(line, len(self._holders))
            self.rows.append(
                {"stack": stack, "pool": pool, "label": name and label(name), "holder": holder}
            )
        return self._numbers[key]

    def columns(self, allocations: list[Allocation], homes: dict[int, int]) -> Record:
        """Allocations by start, in columns. Those alike in source, segment and life share a row."""
        sizes: Counter[tuple[int, ...]] = Counter()
        blocks: Counter[tuple[int, ...]] = Counter()
        for each in allocations:
            row = each.start, each.end, self._number(each), homes.get(id(each), -1)
            sizes[row] += each.size
            blocks[row] += 1
        rows = sorted(sizes)
        return {
            "startGaps": [b - a for a, b in pairwise([0, *(start for start, *_ in rows)])],
            "lengths": [end - start for start, end, *_ in rows],
            "sources": [row[2] for row in rows],
            "segments": [row[3] for row in rows],
            "sizes": [sizes[row] for row in rows],
            "blocks": [blocks[row] for row in rows],
        }

    def totals(self, allocations: list[Allocation]) -> list[Record]:
        found: dict[int, Record] = {}
        for each in allocations:
            source = self._number(each)
            total = found.setdefault(source, {"source": source, "size": 0, "blocks": 0})
            total["size"] += each.size
            total["blocks"] += 1
        return list(found.values())
