"""A job that needs half as much again as the device has finishes, with the rest on the host."""

import warnings

import cupy
import numpy

import allocator

MiB = 1 << 20
allocator.install(limit=64 * MiB, overflow="1GiB")  # The limit stands in for a small GPU.
warnings.filterwarnings("ignore", ".* is in host memory")

print(f"{allocator.available_bytes() // MiB} MiB is available on the device.")
chunks = [cupy.asarray(numpy.full(16 * MiB, value, "uint8")) for value in range(6)]
is_right = all((chunk.get() == value).all() for value, chunk in enumerate(chunks))
print(f"{allocator.memory_stats().overflow_bytes // MiB} MiB is on the host. Right: {is_right}")
