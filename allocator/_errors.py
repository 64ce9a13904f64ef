"""Errors that options turn on. They are not OutOfMemoryErrors, so retry loops miss them."""


class CacheLimitError(MemoryError):
    """Raised with `fail_on_cache_limit_hit` when a request fits only if cache is released."""

    __module__ = "allocator"

    requested_bytes: int
    cached_bytes: int
    limit: int
    pool: str
    device: int


class FragmentationError(MemoryError):
    """Raised when a pool must grow although it has more than `max_fragments` free pieces."""

    __module__ = "allocator"

    requested_bytes: int
    fragments: int
    max_fragments: int
    fragmented_bytes: int
    largest_free_bytes: int
    pool: str
    device: int


class CorruptionError(RuntimeError):
    """Raised in debug mode when something has written outside an array, or to a freed one.

    `address`, `size`, `pool` and `device` describe the array, and `allocated_at` and `freed_at`
    name the source lines. `offset` is the position of the first changed byte, counted from the
    start of the array, and `written` holds up to 16 bytes from there on.
    """

    __module__ = "allocator"

    address: int
    size: int
    offset: int
    written: bytes
    allocated_at: str
    freed_at: str | None
    pool: str
    device: int
