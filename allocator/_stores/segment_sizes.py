"""How large a segment should be."""

import sys
from functools import lru_cache

from .._sizes import MiB, round_up

SMALL_REQUEST = MiB
DEVICE_PAGE = 2 * MiB

# Requests up to this size always share a segment, since a driver call for each costs too much.
_TINY_REQUEST = MiB // 32
_MAX_SHARED_SEGMENT = 20 * MiB
# Padding buys reuse with room, so all of it together may take only this share of the room.
_PADDING_SHARE = 0.01
# A size that has outgrown its segment is rounded up to one of this many for each doubling. Where
# the outgrown segment cannot go back, it gets a share of itself on top instead.
_SIZES_PER_DOUBLING = 16
_GROWTH = 1 / 4
# A cache this many times the peak shows that sizes keep growing. Fixed sizes stay well below it.
_WASTEFUL = 2
_POORLY_FILLED, _WASTE_STAKED = 2 / 3, 1 / 4
_PINNED_HEADROOM = 1.04


def unpadded_size(request: int, has_limit: bool) -> int:
    """Return the segment size without padding. A large request is rounded up to pages, as the
    device would round it anyway, except under a limit, which counts exact bytes."""
    if request <= _TINY_REQUEST:
        return DEVICE_PAGE
    return request if has_limit or request <= SMALL_REQUEST else round_up(request, DEVICE_PAGE)


def padding_budget(capacity: int) -> int:
    return int(capacity * _PADDING_SHARE)


def padding_stake(request: int, has_outgrown: bool, floor: int, reserved: int, demand: int) -> int:
    """Return the most that may go into padding, which is lost if no later request uses it.

    Until CuPy's pool proves wasteful for the program, such a loss would make ours the larger. So
    until then an outgrown size gets no padding, and a shared segment may use only what the pool
    saves against the floor. A size that fills its own pages poorly may also use a share of what the
    pool wastes already.
    """
    if floor > demand * _WASTEFUL:
        return sys.maxsize
    if request < round_up(request, DEVICE_PAGE) * _POORLY_FILLED:
        return max(0, floor - reserved, int((reserved - demand) * _WASTE_STAKED))
    return 0 if has_outgrown else max(0, floor - reserved)


def has_outgrown(request: int, segment: int) -> bool:
    """Whether the request is so little larger that padding would have served it."""
    return segment < request <= segment * (1 + 2 * _GROWTH)


def segment_size(request: int, has_outgrown: bool, unpadded: int, spare: int) -> int:
    """Return the size of a new segment for the request, with at most `spare` bytes of padding."""
    in_pages = round_up(request, DEVICE_PAGE)
    if request <= SMALL_REQUEST:
        wish = DEVICE_PAGE
    elif 2 * request <= _MAX_SHARED_SEGMENT:
        wish = _shared_size(request, min(max(unpadded + spare, in_pages), _MAX_SHARED_SEGMENT))
    else:
        step = (1 << request.bit_length() - 1) // _SIZES_PER_DOUBLING
        wish = round_up(request, max(step, DEVICE_PAGE)) if has_outgrown else in_pages
    for size in wish, in_pages:
        if size - unpadded <= spare:
            return size
    return unpadded


@lru_cache(maxsize=256)
def _shared_size(request: int, most: int) -> int:
    """Return the smallest segment that such arrays fill well, or else the one they fill best."""
    sizes = range(round_up(request, DEVICE_PAGE), most + 1, DEVICE_PAGE)
    return min(sizes, key=lambda size: max(size % request / size, 1 / 32))


def room_to_grow(request: int, credit: int) -> int:
    """The size of a segment for a growing array, on a device that is too busy for a release."""
    return round_up(request + min(int(request * _GROWTH), credit), DEVICE_PAGE)


def pinned_size(request: int, in_powers_of_two: bool, has_outgrown: bool) -> int:
    """Return the size of a pinned segment. Pinning is slow and no page size rounds it up, so a size
    that has outgrown its segment gets headroom."""
    if request <= SMALL_REQUEST:
        return DEVICE_PAGE
    if in_powers_of_two:
        return 1 << (request - 1).bit_length()
    return round_up(int(request * _PINNED_HEADROOM), 512) if has_outgrown else request
