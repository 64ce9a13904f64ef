"""The public functions and classes. Only `caching_pool` imports CuPy when it is imported."""
