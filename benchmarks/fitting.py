"""Find the smallest device and limit that complete generated programs, on CuPy's pool and ours."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from allocator._cli import console
from allocator._replay import engine

from . import harness
from .programs import KINDS, SEEDS, Generated, generated
from .workloads import MIB

MODES = {"default": {}, "expandable": {"expandable": True}}
CONSTRAINTS = ("device", "limit")
MARGIN, ALLOWANCE = 1.02, 16 * MIB

_PROBES = 4
_MOST_TIMES_LIVE = 16


@dataclass(frozen=True)
class Fit:
    program: Generated
    mode: str
    constraint: str
    cupy_need: float
    need: float  # infinite if it completed at no size
    completes_at_bound: bool

    @property
    def within_bound(self) -> bool:
        return self.need <= bound(self.cupy_need)

    @property
    def ratio(self) -> float:
        return self.need / self.cupy_need

    @property
    def ratio_beyond_allowance(self) -> float:
        return (self.need - ALLOWANCE) / self.cupy_need


def bound(cupy_need: float) -> int:
    return int(MARGIN * cupy_need) + ALLOWANCE


def pool_factory(mode: str) -> engine.PoolFactory:
    engine.simulator()
    return engine.cupy_pool if mode == "cupy" else engine.our_pool(MODES[mode])


def completes(program: Generated, mode: str, constraint: str, size: int) -> bool:
    """Whether the program completes within `size`. `mode` is one of `MODES`, or "cupy"."""

    make_pool = pool_factory(mode)

    def limited_pool() -> Any:
        pool = make_pool()
        pool.set_limit(size)
        return pool

    gc.freeze()  # Both pools run the collector when short of room, which would take most of a run.
    try:
        outcome = (
            program.run(limited_pool) if constraint == "limit" else program.run(make_pool, size)
        )
    finally:
        gc.collect()  # The pool is in a reference cycle, and would slow later pools.
        gc.unfreeze()
    return outcome.failed_at_event is None


def smallest(succeeds: Callable[[int], bool], floor: int) -> float:
    """The least size from `floor` up that was seen to succeed, to 0.5% or 2 MiB; else infinity.

    Success is not monotonic: more room changes when a pool first releases its cache. So a few sizes
    below the answer are tried too, and the search goes on from any that succeeds.
    """
    tolerance = max(2 * MIB, floor // 200)
    low, step = floor, tolerance
    while not succeeds(high := floor + step):
        if high > _MOST_TIMES_LIVE * floor:
            return float("inf")
        low, step = high, 2 * step
    while True:
        while high - low > tolerance:
            middle = (low + high) // 2
            low, high = (low, middle) if succeeds(middle) else (middle, high)
        spacing = max(tolerance, (low - floor) // _PROBES)
        lower = next(filter(succeeds, range(floor + spacing // 2, low - tolerance, spacing)), None)
        if lower is None:
            return high
        low, high = max(floor, lower - spacing), lower


def need(program: Generated, mode: str, constraint: str = "device") -> float:
    return smallest(
        lambda size: completes(program, mode, constraint, size), program.peak_live_bytes
    )


def fits(program: Generated, mode: str = "default", constraint: str = "device") -> bool:
    """Whether the program completes at the bound. This is quick, as it runs our pool only once."""
    return completes(program, mode, constraint, bound(need(program, "cupy", constraint)))


def compare(
    programs: Iterable[Generated],
    modes: Iterable[str] = MODES,
    constraints: Iterable[str] = CONSTRAINTS,
    losers_only: bool = False,
) -> list[Fit]:
    """Find each program's need. With `losers_only`, skip the search where the bound is enough."""
    results = []
    for program in programs:
        for constraint in constraints:
            cupy_need = need(program, "cupy", constraint)
            for mode in modes:
                at_bound = completes(program, mode, constraint, bound(cupy_need))
                ours = bound(cupy_need) if at_bound else float("inf")
                if not (at_bound and losers_only):
                    ours = min(ours, need(program, mode, constraint))
                results.append(Fit(program, mode, constraint, cupy_need, ours, at_bound))
    return results


def print_fits(title: str, results: Sequence[Fit], losers_only: bool) -> None:
    def row(name: str, group: Sequence[Fit]) -> list[str]:
        searched = [fit for fit in group if not (losers_only and fit.completes_at_bound)]
        return [
            name,
            str(len(group)),
            f"{sum(fit.within_bound for fit in group) / len(group):.1%}",
            f"{sum(fit.completes_at_bound for fit in group) / len(group):.1%}",
            f"{max(fit.ratio for fit in searched):.3f}" if searched else "-",
            f"{max(fit.ratio_beyond_allowance for fit in searched):.3f}" if searched else "-",
        ]

    groups = {kind: [fit for fit in results if fit.program.kind == kind] for kind in KINDS}
    rows = [row(name, group) for name, group in (groups | {"all": results}).items() if group]
    header = ["", "programs", "need is within the bound", "completes at the bound", "worst ratio"]
    console.print_table(title, [*header, f"worst less {ALLOWANCE // MIB} MiB"], rows)
    for fit in sorted(results, key=lambda fit: -fit.ratio):
        if not fit.completes_at_bound:
            verdict = "fails at the bound, though less will do" if fit.within_bound else "loses"
            print(
                f"  {fit.program.name} {verdict}: {fit.need / MIB:,.0f} MiB against "
                f"{fit.cupy_need / MIB:,.0f} ({fit.ratio:.3f}), "
                f"with {fit.program.peak_live_bytes / MIB:,.0f} live"
            )
    print()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seeds", choices=SEEDS, default="checking")
    parser.add_argument("--kind", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--count", type=int, help="only the first so many programs")
    parser.add_argument("--mode", choices=MODES, nargs="+", default=list(MODES))
    parser.add_argument("--constraint", choices=CONSTRAINTS, nargs="+", default=CONSTRAINTS)
    parser.add_argument(
        "--losers-only", action="store_true", help="search only where we fail at the bound"
    )
    arguments = parser.parse_args()
    programs = [each for each in generated(SEEDS[arguments.seeds]) if each.kind in arguments.kind]
    programs = programs[: arguments.count or (3 if arguments.quick else None)]

    print(f"On the simulated device. The bound is {MARGIN} x CuPy's need + {ALLOWANCE // MIB} MiB.")
    print("Success is not monotonic in size, so a need is the least size that was seen to do.\n")
    results = compare(programs, arguments.mode, arguments.constraint, arguments.losers_only)
    for mode in arguments.mode:
        for constraint in arguments.constraint:
            chosen = [fit for fit in results if (fit.mode, fit.constraint) == (mode, constraint)]
            print_fits(f"{mode}, smallest {constraint}", chosen, arguments.losers_only)


if __name__ == "__main__":
    main()
