"""A caching GPU memory allocator for CuPy."""
