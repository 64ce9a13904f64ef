"""Run the generated services and graph programs in debug mode, on a busy simulated device.

A program that is right on CuPy's pool must raise no alarm, read no wrong byte, and still fit.
"""

import dataclasses
import gc
import sys
from collections.abc import Callable
from functools import partial

import allocator
import allocator.sim
from allocator._sizes import MiB

from . import harness
from .services import graphs, running
from .services.habits import service

# The simulator has to fill and read every byte.
_LARGEST = 6 * MiB


def _service_complaints(
    program: running.Service, cupys: running.Outcome, options: dict
) -> list[str]:
    wrong = running.run(program, options).wrong_bytes
    return [f"{wrong} wrong bytes"] * bool(wrong and not cupys.wrong_bytes)


def _graph_complaints(
    program: graphs.GraphProgram, cupys: running.Outcome, options: dict
) -> list[str]:
    """The quarantine can leave a full device with segments to give back, and that waits for all
    work. So a program with an endless job is tried on a small device only without the job."""
    if not program.job:
        return graphs.complaints(program, options, cupys)
    roomy = graphs.run(program, options)
    found = ["wrong bytes"] * bool(roomy.wrong_bytes) + ["a stall"] * bool(roomy.stalls)
    return found + graphs.complaints(dataclasses.replace(program, job=False), options, cupys)


def _complaints(run: Callable[[], list[str]]) -> list[str]:
    try:
        found = run()
        allocator.verify()
    except allocator.CorruptionError as error:
        return [str(error)]
    return found


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="how many of each kind")
    options = parser.parse_args()
    allocator.sim.install("1TiB", devices=2)
    gc.freeze()
    failures = runs = 0
    for seed in range(options.first, options.first + (3 if options.quick else options.count)):
        served = service(seed, requests=20)
        served = dataclasses.replace(served, largest=min(served.largest, _LARGEST))
        captured = graphs.graph_program(seed)
        if options.quick:
            sizes = tuple(min(size, _LARGEST) for size in captured.temporaries)
            captured = dataclasses.replace(
                captured, temporaries=sizes, graphs=min(captured.graphs, 2)
            )
        checks = {
            served: partial(_service_complaints, served, running.run(served, None)),
            captured: partial(_graph_complaints, captured, graphs.run(captured, None)),
        }
        for program, check in checks.items():
            for expandable in False, True:
                runs += 1
                given = {"debug": True, "expandable": expandable}
                if found := _complaints(partial(check, options=given)):
                    failures += 1
                    print(f"expandable={expandable}: {'; '.join(found)}\n  {program}", flush=True)
    print(f"{failures} of {runs} runs on the simulated device went wrong")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
