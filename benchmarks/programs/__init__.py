"""A seeded generator of array programs, which run on any pool on the simulated device.

Fit a policy to the `TUNING` seeds, and keep the `CHECKING` seeds to see whether it generalises.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random

from allocator._replay import engine
from allocator._replay.trace import Trace, TraceBuilder

from ..workloads import MIB
from . import graphs, kinds

# Equal blocks come twice, since they have the widest range of sizes to cover.
_CYCLE: tuple[Callable[[graphs.CapturingProgram, Random, float], bool], ...] = (
    kinds.equal_blocks,
    kinds.filtered_list,
    kinds.growing_arrays,
    kinds.staged_pipeline,
    kinds.result_cache,
    kinds.several_streams,
    kinds.recaptured_graphs,
    kinds.equal_blocks,
    kinds.multigrid_loop,
    kinds.training,
    kinds.image_tiles,
    kinds.sparse_products,
    kinds.table_queries,
)
_SEEDS = 20 * len(_CYCLE)

KINDS = tuple(dict.fromkeys(write.__name__.replace("_", "-") for write in _CYCLE))
TUNING = range(_SEEDS)
CHECKING = range(_SEEDS, 2 * _SEEDS)
SEEDS = {"tuning": TUNING, "checking": CHECKING}


@dataclass(frozen=True)
class Generated:
    seed: int
    kind: str
    sizes_vary: bool
    trace: Trace
    # The runs of events that are captured as graphs. With none, the trace is the whole program.
    captures: tuple[range, ...]

    @property
    def name(self) -> str:
        return self.trace.name

    @property
    def peak_live_bytes(self) -> int:
        return self.trace.peak_live_bytes

    def run(self, make_pool: engine.PoolFactory, memory: int | None = None) -> engine.Outcome:
        """Run from cold on a device of `memory` bytes, or by default one too large to fill."""
        if self.captures:
            return graphs.replay(self.trace, self.captures, make_pool, memory)
        return engine.replay(self.trace, make_pool, memory)


def generated(seeds: Iterable[int]) -> list[Generated]:
    return [_generate(seed) for seed in seeds]


def _generate(seed: int) -> Generated:
    write = _CYCLE[seed % len(_CYCLE)]
    kind = write.__name__.replace("_", "-")
    builder, random = TraceBuilder(f"{kind}-{seed}"), Random(seed)
    program = graphs.CapturingProgram(builder)
    sizes_vary = write(program, random, kinds.log_uniform(random, 128 * MIB, 6144 * MIB))
    return Generated(seed, kind, sizes_vary, builder.build(), tuple(program.captures))
