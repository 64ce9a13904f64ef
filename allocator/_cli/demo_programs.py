"""The demo's programs: plain CuPy, which knows nothing of the allocator."""

import random

from .._cuda.cupy import cupy
from .._sizes import MiB


def heat_diffusion() -> None:
    grid = cupy.zeros((1024, 1024), "float32")
    grid[0] = 100
    for _ in range(100):
        around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
        grid[1:-1, 1:-1] = 0.25 * around


def growing_table() -> None:
    table = cupy.empty((0, 64), "float32")
    for batch in range(40):
        rows = cupy.full((8192, 64), batch, "float32")
        table = cupy.concatenate([table, rows])


def image_pyramids() -> None:
    sizes = random.Random(0)
    for _ in range(40):
        image = cupy.ones((sizes.randrange(64, 400) * 8, sizes.randrange(64, 400) * 8), "float32")
        for _ in range(3):
            image = (image[::2, ::2] + image[1::2, ::2] + image[::2, 1::2] + image[1::2, 1::2]) / 4


def batches_on_four_streams() -> None:
    sizes = random.Random(0)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]
    for batch in range(24):
        with streams[batch % 4]:
            paths = cupy.ones(sizes.randrange(2_000_000, 10_000_000), "float32")
            cupy.maximum(cupy.exp(paths * 0.01) - 1, 0)


def server() -> None:
    sizes = random.Random(0)
    for _ in range(40):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            signal = cupy.ones(sizes.randrange(2_000_000, 12_000_000), "float32")
            cupy.sqrt(signal * signal + 1)
            stream.synchronize()


PROGRAMS = {
    "heat diffusion": heat_diffusion,
    "growing table": growing_table,
    "image pyramids": image_pyramids,
    "four streams": batches_on_four_streams,
    "short streams": server,
}


def bystander_after_replay() -> int:
    """How many bytes of an unrelated array a graph's launch overwrites."""
    size = 4 * MiB
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        temporary = cupy.empty(size, "uint8")
        temporary.data.memset_async(1, size)
        del temporary
        graph = stream.end_capture()

        bystander = cupy.empty(size, "uint8")
        bystander.data.memset_async(7, size)
        graph.launch()
        return int((bystander.get() != 7).sum())
