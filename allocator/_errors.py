"""The guards' errors. They are MemoryErrors that no retry loop for OutOfMemoryError catches."""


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
