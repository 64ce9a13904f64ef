"""How much idle memory a pool should give back or move before it grows, and when."""

from .._sizes import GiB, MiB

# Idle memory up to this share of the peak is not worth moving or giving back.
_TOLERATED_IDLE = 0.01
# A program that repeats itself may hold the larger of this share and these bytes beyond its peak.
_TOLERATED_IN_REPEATS, _LEAST_TOLERATED_IN_REPEATS = 0.2, 160 * MiB
# Misses are rare while they are at most this share of the requests.
_RARE = 0.1
# Less memory than the larger of these is not worth a wait, or a later attempt to release it.
_NEGLIGIBLE_SHARE = 1 / 32
_NEGLIGIBLE_BYTES = 16 * MiB
# A capture may need this many times the idle cache.
_CAPTURE_GROWTH = 4
# The shares of the capacity that graphs should leave free, and may take, before they share.
_LEFT_BY_GRAPHS, _TAKEN_BY_GRAPHS = 1 / 8, 1 / 4
_MOST_FREES_SKIPPED = 256
_TOLERATED_WASTE = 8 * MiB
# A lower ratio holds less memory for more driver time; see docs/contributing/benchmarks.md.
_WASTE_RATIO = 32
_WASTE_SHARE = 0.1
# These times are in seconds. An idle H200 frees a GiB in a millisecond, and unpins one in 0.15 s.
_STALL, _FREEING, _UNPINNING = 0.03, 0.003, 0.45
_PAUSE_PER_STALL, _LONGEST_PAUSE = 1000, 3600
PAUSE_AFTER_EXPORT = 10


def allowance(reserved: int, watermark: int, peak: int) -> int:
    """How far a pool may grow before it gives back idle memory."""
    return max(watermark, int(peak * (1 + _TOLERATED_IDLE))) - reserved


def moves_pages_in_a_repeat(reserved: int, peak: int, misses: int, served: int) -> bool:
    """Whether a program that repeats itself should still move pages rather than grow.

    It should stop calling the driver, unless that costs much memory and its misses are rare.
    """
    tolerated = max(peak * _TOLERATED_IN_REPEATS, _LEAST_TOLERATED_IN_REPEATS)
    return reserved > peak + tolerated and misses <= served * _RARE


def waste_limits(headroom: int) -> tuple[int, int, int, int]:
    """Return the fields of `Waste` in csrc/heap/heap.h."""
    room = max(0, headroom)
    return _TOLERATED_WASTE, _WASTE_RATIO, int(room * _WASTE_SHARE), room


def pause_after(seconds: float, size: int, is_pinned: bool) -> float:
    """How long to release nothing unasked, after a release of that size has taken so long."""
    stalled = seconds > _STALL + size / GiB * (_UNPINNING if is_pinned else _FREEING)
    return min(seconds * _PAUSE_PER_STALL, _LONGEST_PAUSE) if stalled else 0


def is_negligible(size: int, reserved: int) -> bool:
    return size < max(_NEGLIGIBLE_BYTES, reserved * _NEGLIGIBLE_SHARE)


def crowds_out_a_capture(idle: int, room: int) -> bool:
    """Whether the cache leaves a capture too little room. Releasing during a capture is a last
    resort, and the capture may need several times what came before."""
    return idle * _CAPTURE_GROWTH > room


def suits_a_capture(idle: int, reserved: int, floor: int, room: int) -> bool:
    """Whether the cache looks like a warm-up's, which the capture will reuse.

    `floor` is what CuPy's pool would hold, not counting graphs. The cache must not be much larger,
    and the pool must still hold about that much or have room for it.
    """
    slack = max(_NEGLIGIBLE_BYTES, floor * _NEGLIGIBLE_SHARE)
    return idle <= floor + 2 * slack and floor <= max(reserved + slack, room)


def leaves_too_little(request: int, room: int, in_graphs: int, capacity: int) -> bool:
    """Whether a capture should share other graphs' temporaries rather than grow. What graphs take
    never comes back, and the program's arrays and the driver need room too. A small request may
    well be an output, which is better off apart."""
    is_small = request <= room * _LEFT_BY_GRAPHS / 4 and room >= capacity * _LEFT_BY_GRAPHS / 4
    takes_too_much = in_graphs + request > capacity * _TAKEN_BY_GRAPHS
    return (takes_too_much or room - request < capacity * _LEFT_BY_GRAPHS) and not is_small


def frees_until_next_look(failed_looks: int) -> int:
    """How many frees to let pass before `trim` tries again. It backs off, so that a device that is
    always busy does not make every free slow."""
    return min(1 << min(max(failed_looks - 4, 0), 16), _MOST_FREES_SKIPPED)
