"""Adopt the allocator with one line, and see what a growing array costs."""

import cupy

import allocator

allocator.install()

table = cupy.empty((0, 256), "float32")
for batch in range(50):
    table = cupy.concatenate([table, cupy.full((4096, 256), batch, "float32")])

if allocator.is_installed():  # `compare` also runs this on CuPy's own pool.
    print(allocator.memory_summary())
