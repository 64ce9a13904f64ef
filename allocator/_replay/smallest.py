"""The device sizes to try in the search for the smallest that completes a trace."""

import itertools
from collections.abc import Iterator


def device_sizes(peak_live_bytes: int) -> Iterator[int]:
    """Sizes from the live peak upward, without end: steps of 1% of it, then 3% past 1.2 times.

    Past ten times, a step is 3% of the last size.

    The search is a scan because bisection would mislead: a larger device changes when an
    allocator first runs out and releases its cache, so it can fail where a smaller one did not.
    """
    for percent in itertools.chain(range(100, 120), range(120, 1000, 3)):
        yield (size := peak_live_bytes * percent // 100)
    while True:
        yield (size := size + 1 + size * 3 // 100)
