"""Memory held against driver time, as the one setting of each mode that trades them is varied."""

import gc
from unittest import mock

from allocator._cli import console
from allocator._policy import release
from allocator._replay import engine
from allocator._stores import page_sizes

from . import harness, memory
from .programs import SEEDS, generated
from .workloads import MIB

# By `expandable`: a module, its constant, what that means, its unit, and the values to try
SETTINGS = {
    False: (
        release,
        "_WASTE_RATIO",
        "declines segments this many times a request",
        1,
        (4, 16, 32, 64, 4096),
    ),
    True: (
        page_sizes,
        "_USUAL_PAGE",
        "the usual page, in MiB",
        MIB,
        (4, 16, 32, 64, 256),
    ),
}


def main() -> None:
    parser = harness.parser(__doc__)

    parser.add_argument("--seeds", choices=SEEDS, default="checking")
    options = parser.parse_args()
    programs = generated(SEEDS[options.seeds][: 4 if options.quick else None])
    traces = [each.trace for each in programs if each.sizes_vary and not each.captures]

    engine.simulator()
    gc.freeze()
    print("On the simulated device, from cold. Driver time is priced at an H200's latencies.\n")
    for expandable, (module, name, meaning, unit, values) in SETTINGS.items():
        make_pool, rows = engine.our_pool({"expandable": expandable}), []
        for value in values:
            results = []
            with mock.patch.object(module, name, value * unit):
                for trace in traces:
                    results.append(memory.from_cold(trace, make_pool, False, 1))
                    gc.collect()
            rows.append(
                [
                    f"{value}{' (chosen)' * (value * unit == getattr(module, name))}",
                    memory.mean_ratio(traces, [result.reserved for result in results]),
                    memory.total_milliseconds([result.driver_seconds for result in results]),
                ]
            )
        title = f"{'Expandable' if expandable else 'Default'}: {meaning}"
        console.print_table(title, ["", "peak reserved over live", "driver ms"], rows)
        print()


if __name__ == "__main__":
    main()
