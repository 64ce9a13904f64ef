def empty_cache():
    """It goes to the allocator from before the pluggable one, which has nothing."""
