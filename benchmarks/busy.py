"""Run generated services on a busy simulated device, on CuPy's pool and on ours."""

import gc
from statistics import geometric_mean

import allocator.sim
from allocator._cli import console

from . import harness
from .services import graphs
from .services.habits import SEEDS, service
from .services.running import run
from .services.verdict import complaints

MODES = {"default": {}, "expandable": {"expandable": True}}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seeds", choices=SEEDS, default="checking")
    parser.add_argument("--count", type=int, default=300, help="how many services")
    options = parser.parse_args()
    allocator.sim.install("1TiB", devices=2)
    gc.freeze()  # Each run ends with a collection, which need not walk CuPy's modules.
    print(f"On the {console.SIMULATED}\n")

    first = SEEDS[options.seeds]
    results = {mode: [] for mode in MODES}
    for seed in range(first, first + (5 if options.quick else options.count)):
        cupys = run(program := service(seed), None)
        for mode, given in MODES.items():
            ours = run(program, given)
            results[mode].append((ours, cupys))
            if found := complaints(ours, cupys):
                print(f"{mode}: {'; '.join(found)}\n  {program}")

    rows = []
    for mode, pairs in results.items():
        sound = [(ours, cupys) for ours, cupys in pairs if not cupys.wrong_bytes]
        ratios = [ours.peak_bytes / cupys.peak_bytes for ours, cupys in sound]
        total = sum(ours.peak_bytes for ours, _ in sound) / sum(c.peak_bytes for _, c in sound)
        worse = sum(bool(complaints(*pair)) for pair in pairs)
        figures = total, geometric_mean(ratios), max(ratios)
        rows.append([mode, *map(str, (len(sound), worse)), *(f"{each:.2f}" for each in figures)])
    header = ["", "right on CuPy's", "worse on ours", "in all", "geometric mean", "worst"]
    console.print_table("Services, and peak memory over CuPy's", header, rows)
    _compare_graphs(range(first, first + (3 if options.quick else options.count // 3)))


def _compare_graphs(seeds: range) -> None:
    sound, worse = 0, dict.fromkeys(MODES, 0)
    for program in map(graphs.graph_program, seeds):
        cupys = graphs.run(program, None)
        sound += not cupys.wrong_bytes
        for mode, given in MODES.items():
            if found := graphs.complaints(program, given, cupys):
                worse[mode] += 1
                print(f"{mode}: {'; '.join(found)}\n  {program}")
    rows = [[mode, str(len(seeds)), str(sound), str(count)] for mode, count in worse.items()]
    header = ["", "programs", "right on CuPy's", "wrong, stalled or too large on ours"]
    console.print_table("Programs with captures and pauses", header, rows)


if __name__ == "__main__":
    main()
