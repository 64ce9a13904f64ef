"""Keep long-lived weights apart from scratch memory, and give each a budget."""

import cupy

import allocator

allocator.install()

with allocator.mempool("weights", limit="256MiB"):
    weights = [cupy.ones((2048, 2048), "float32") for _ in range(4)]


@allocator.mempool("scratch", limit="128MiB")
def forward(x):
    for layer in weights:
        x = cupy.tanh(x * layer)
    return x.sum(axis=0)


with allocator.track() as usage:
    result = forward(cupy.ones((2048, 2048), "float32"))

print(f"One step peaks at {usage.peak_bytes >> 20} MiB")
allocator.pools()["scratch"].trim()
print(allocator.memory_summary())
