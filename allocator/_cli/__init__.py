"""The command line: `python -m allocator`."""
