"""Errors that options ask for. No retry loop for OutOfMemoryError catches them."""


class CacheLimitError(MemoryError):
    """With `fail_on_cache_limit_hit`: the request fits only if cached memory is released."""

    __module__ = "allocator"

    requested_bytes: int
    cached_bytes: int
    limit: int
    pool: str
    device: int


class FragmentationError(MemoryError):
    """With `max_fragments`: a pool must grow although its free memory is in too many pieces."""

    __module__ = "allocator"

    requested_bytes: int
    fragments: int
    max_fragments: int
    fragmented_bytes: int
    largest_free_bytes: int
    pool: str
    device: int


class CorruptionError(RuntimeError):
    """With `debug`: something wrote outside an array, or to one that had been freed."""

    __module__ = "allocator"

    address: int
    size: int
    offset: int  # of the first byte that changed, from the start of the array
    written: bytes  # at most the first 16
    allocated_at: str
    freed_at: str | None
    pool: str
    device: int
