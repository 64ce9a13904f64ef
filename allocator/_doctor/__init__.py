"""The checks behind `python -m allocator doctor`. They run in a process of their own."""
