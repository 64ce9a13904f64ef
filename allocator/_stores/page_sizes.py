"""How large new pages should be, and which idle pages should be moved instead."""

from collections.abc import Iterator, Sequence

from .._sizes import MiB

# The driver charges by the handle, but only a whole handle can be moved or given back.
_PAGES_PER_REQUEST = 8
_USUAL_PAGE = 32 * MiB
_MAX_PAGE = 256 * MiB
# Moving many small pages again and again costs more than replacing them once.
_SMALLEST_MOVED = 1 / 4
# Arrays that share a page pin each other's memory. A pool that holds less than this share of its
# capacity can afford that.
_ROOMY = 1 / 32
# To avoid sharing a page, a request may leave this share of its own size unused.
_SKIPPED = 1 / 6
_SKIPPED_UNDER_LIMIT = 1 / 64


def page_size(request: int, granule: int) -> int:
    """Return the largest page for the request. `lay_out` cuts the last page short to fit."""
    least = _USUAL_PAGE if request >= 2 * _USUAL_PAGE else _USUAL_PAGE // 2
    if 0 < request < least:  # Its page is the whole array, which a neighbour would pin.
        least //= 2
    size = min(max(request // _PAGES_PER_REQUEST, least), _MAX_PAGE)
    return 1 << max(size, granule).bit_length() - 1


def is_roomy(reserved: int, capacity: int) -> bool:
    return reserved < capacity * _ROOMY


def is_worth_skipping(skipped: int, request: int, has_limit: bool, roomy: bool) -> bool:
    """Whether to leave the end of a page unused, so that a request starts on pages of its own.

    CuPy's pool wastes such ends too, but its limit does not count them.
    """
    if has_limit:
        return skipped <= request * _SKIPPED_UNDER_LIMIT
    return skipped <= request * _SKIPPED or not roomy


def is_worth_moving(size: int, missing: int, page_size: int) -> bool:
    return size >= min(missing, page_size) * _SMALLEST_MOVED


def lay_out(
    gaps: Sequence[tuple[int, int]], overhang: int, idle: Sequence[int], wanted: int, page_size: int
) -> Iterator[tuple[int, int, int | None]]:
    """Yield the offset and size of each page that fills the gaps, and its index in `idle` or None.

    It moves `wanted` bytes if it can, trying the `idle` sizes in order. A moved page may reach
    `overhang` past the last gap.
    """
    unused = dict(enumerate(idle))
    for number, (offset, length) in enumerate(gaps, 1):
        end = offset + length
        for limit in (end, end + overhang) if number == len(gaps) else (end,):
            for index, size in list(unused.items()):
                if wanted > 0 and offset < end and offset + size <= limit:
                    yield offset, unused.pop(index), index
                    offset, wanted = offset + size, wanted - size
        for start in range(offset, end, page_size):
            yield start, min(page_size, end - start), None
