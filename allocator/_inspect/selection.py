"""The holders of this process's memory."""

from typing import NamedTuple

from .. import _core
from .._history import recording
from .._history.frames import Ignore
from .._history.holders import Holders
from .._history.recording import Selection
from .._pools.pool import Allocator, PoolState
from .._sizes import format_bytes
from .history import History, held, histories, pool_names
from .snapshot import pool_id, take_snapshot
from .stats import stats_of


class Scope(NamedTuple):
    """One pool on one device, or all of that device's pools if `pool` is None."""

    allocator: Allocator
    device: int
    pool: PoolState | None

    @property
    def core(self) -> _core.PoolCore:
        return self.allocator.budget(self.device, self.pool).core

    def holders(
        self, at: str, top: int | None, ignore: Ignore, only: Selection | None = None, peak: int = 0
    ) -> Holders:
        """The holders now or at the peak. With `only`, `peak` is the peak of that selection."""
        if at not in ("now", "peak"):
            raise ValueError(f"at must be 'now' or 'peak', not {at!r}")
        if top is not None and (isinstance(top, bool) or not isinstance(top, int) or top < 0):
            raise ValueError(f"top must be a whole number, 0 or more, or None, not {top!r}")
        # Blocks keep their stacks when history is switched off.
        if not recording.is_on() and not (only and at == "now"):
            raise RuntimeError(
                "holders() needs history: call allocator.record_history() before the work"
            )
        attribution = recording.attribution(ignore)
        if at == "now":
            pools = {
                pool.core: pool.name
                for state, pool in self.allocator.device_pools.get(self.device, {}).copy().items()
                if not self.pool or state in (self.pool, self.pool.overflow)
            }
            live = recording.live_blocks(pools, only)
            return Holders.of(live, "Held now", attribution, top, by_label=True)

        peak = peak if only else stats_of(*self).peak_allocated_bytes
        snapshot = take_snapshot(self.allocator, only)
        history = histories(snapshot).get(self.device) or History([], [])
        pool = pool_id(self.allocator, self.pool.id) if self.pool else None
        step = (history.pools[pool] if pool else history.total).peak_step(None if only else peak)
        blocks = held(history.live_at(step, pool), pool_names(snapshot))
        holders = Holders.of(blocks, "Held at the peak", attribution, top, by_label=True)
        if holders.total_bytes < peak:
            holders.note = f"A higher peak, of {format_bytes(peak)}, is older than the history."
        return holders
