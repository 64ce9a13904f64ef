"""Time and peak memory of whole programs, against CuPy's pool, CUDA's and PyTorch's.

A round runs a program three times on a pool that starts empty, with new sizes each time. The
first pass is cold and the third is warm. Kernels are compiled and loaded beforehand.
"""

import gc
import math
import multiprocessing
import random
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from allocator import sim
from allocator._cli import console
from allocator._cuda.cupy import cupy
from allocator._sizes import format_bytes

from . import harness
from .applications import APPLICATIONS
from .contenders import CONTENDERS, CONTROL, CUPY, GPU_ONLY, OURS, PYTORCH

_PASSES = 3
_SHOWN = {"cold": 0, "warm": _PASSES - 1}
_GOAL = 1.03


class Pass(NamedTuple):
    seconds: float
    peak_bytes: int  # since the pool was empty
    answer: float


# By contender, then by round
Passes = dict[str, list[Pass]]


def run_round(contender: str, program: str, steps: int) -> list[Pass]:
    passes = []
    with CONTENDERS[contender]() as peak_bytes:
        for seed in range(_PASSES):
            rng, started = random.Random(seed), time.perf_counter()
            answer = APPLICATIONS[program].run(rng, steps)
            cupy.cuda.runtime.deviceSynchronize()
            passes.append(Pass(time.perf_counter() - started, peak_bytes(), answer))
            gc.collect()
    return passes


def prepare(contender: str, simulated: bool) -> None:
    if simulated:
        sim.install("1TiB")
    run_round(contender, next(iter(APPLICATIONS)), 1)
    gc.freeze()  # so that a large import does not slow one contender's collections


def start_processes(stack: ExitStack, simulated: bool) -> dict[str, Executor]:
    """One for each contender, so that none pays for another's hooks, threads or imports."""
    spawn = multiprocessing.get_context("spawn")
    names = [name for name in CONTENDERS if not (simulated and name in GPU_ONLY)]
    if simulated:
        print(f"{' and '.join(GPU_ONLY)} are left out: they need a GPU.")
    processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
    starts = {name: each.submit(prepare, name, simulated) for name, each in processes.items()}
    for name, start in starts.items():
        if name in GPU_ONLY and (error := start.exception()):
            print(f"{name} is left out: {error!r}")
            del processes[name]
        else:
            start.result()
    return processes


def measure(
    processes: dict[str, Executor], program: str, steps: int, rounds: int
) -> dict[str, Passes]:
    """One process runs at a time, and a different one goes first in each round."""
    names = list(processes)
    for loading in [processes[name].submit(run_round, name, program, 2) for name in names]:
        loading.result()
    results: dict[str, Passes] = {state: {name: [] for name in names} for state in _SHOWN}
    for first in range(rounds):
        for name in names[first % len(names) :] + names[: first % len(names)]:
            passes = processes[name].submit(run_round, name, program, steps).result()
            for state, index in _SHOWN.items():
                results[state][name].append(passes[index])
    return results


def medians(passes: Passes, figure: str) -> dict[str, float]:
    return {name: median(getattr(one, figure) for one in each) for name, each in passes.items()}


def print_program(program: str, results: dict[str, Passes]) -> None:
    rows = []
    for title, figure, text in (
        ("time", "seconds", lambda seconds: f"{seconds * 1e3:,.1f} ms"),
        ("peak memory", "peak_bytes", lambda size: format_bytes(int(size))),
    ):
        for state, passes in results.items():
            others = medians(passes, figure)
            base = others.pop(CUPY)
            ratios = (f"{value / base:.3f}x" for value in others.values())
            rows.append([f"{title}, {state}", text(base), *ratios])
    print()
    console.print_table(program, ["", CUPY, *others], rows)


def slower(cases: dict[str, Passes], name: str) -> str:
    times = {case: medians(passes, "seconds") for case, passes in cases.items()}
    ratios = {case: each[name] / each[CUPY] for case, each in times.items()}
    return "; ".join(f"{c} {ratio:.3f}x" for c, ratio in ratios.items() if ratio > _GOAL) or "none"


def wrong_answers(cases: dict[str, Passes]) -> list[str]:
    return [
        f"{case} on {name}"
        for case, passes in cases.items()
        for name, each in passes.items()
        if not all(math.isclose(one.answer, passes[CUPY][0].answer, rel_tol=1e-6) for one in each)
    ]


def main() -> None:
    quick = harness.parser(__doc__).parse_args().quick
    simulated = harness.choose_device()
    rounds, shrink = (1, 100) if quick else (5, 10 if simulated else 1)

    cases: dict[str, Passes] = {}
    with ExitStack() as stack:
        processes = start_processes(stack, simulated)
        print(
            f"Medians of {rounds}, over CuPy's pool: less is better. '{CONTROL}' shows the noise."
        )
        if PYTORCH in processes:
            print(f"{PYTORCH}'s times include a call into Python for each allocation and free.")
        for program, application in APPLICATIONS.items():
            results = measure(processes, program, max(application.steps // shrink, 2), rounds)
            print_program(program, results)
            new = {f"{program} ({state})": passes for state, passes in results.items()}
            if not simulated and (wrong := wrong_answers(new)):  # now, since a run may be cut off
                sys.exit(f"The answer differs from the first on CuPy's pool: {'; '.join(wrong)}")
            cases |= new

    print()
    where = " (simulated, not a GPU's)" * simulated
    for name in *OURS, CONTROL:
        print(
            f"More than {_GOAL - 1:.0%} slower than CuPy's pool{where}, {name}:",
            slower(cases, name),
        )


if __name__ == "__main__":
    main()
