"""Time a hit and its free in PyTorch, attached and on its own allocator.

A process cannot change its allocator, so two processes take turns. PyTorch must be a CUDA build.
"""

import argparse
import ctypes
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import allocator
from allocator._cli import devices
from benchmarks import harness, torch_peer

OPERATIONS = 20_000
LIVE_BLOCKS = 1000
ROWS = {
    "one size": "PyTorch: one size",
    "random sizes": f"PyTorch: random sizes, {LIVE_BLOCKS:,} live",
    "stream": "PyTorch: on a stream",
    "pool": "PyTorch: inside a named pool",
    "cupy": "CuPy on this allocator: one size",
}


def timed(sizes: list[int], slots: int, take: Callable[[int], int], free: Callable) -> float:
    live = [take(size) for size in sizes[:slots]]
    steps = [(i * 7 % slots, size) for i, size in enumerate(sizes)]
    started = time.perf_counter()
    for slot, size in steps:
        free(live[slot])
        live[slot] = take(size)
    seconds = time.perf_counter() - started
    for address in live:
        free(address)
    return seconds / len(sizes)


def serve(attached: bool) -> None:
    """Run the trial that each line names, and answer with its time."""
    if devices.gpu_or_simulator("1TiB"):
        with tempfile.TemporaryDirectory() as folder:
            ctypes.CDLL(torch_peer.build_simulated_runtime(Path(folder)), ctypes.RTLD_GLOBAL)
    import torch

    pool = allocator.install()
    if attached:
        allocator.attach("torch")
    torch.cuda.init()
    rng, side = random.Random(0), torch.cuda.Stream().cuda_stream
    same, varied = [4096] * OPERATIONS, [int(2 ** rng.uniform(9, 21)) for _ in range(OPERATIONS)]
    # What `caching_allocator_alloc` calls, without the microseconds that it spends in Python
    take = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete

    def in_pool() -> float:
        with allocator.mempool("named"):
            return trials["one size"]()

    def in_cupy() -> float:
        malloc, started = pool.malloc, time.perf_counter()
        for size in same:
            malloc(size)
        return (time.perf_counter() - started) / len(same)

    trials = {
        "one size": partial(timed, same, 1, lambda size: take(size, 0), free),
        "random sizes": partial(timed, varied, LIVE_BLOCKS, lambda size: take(size, 0), free),
        "stream": partial(timed, same, 1, lambda size: take(size, side), free),
        "pool": in_pool,
        "cupy": in_cupy,
    }
    for line in sys.stdin:
        print(trials[line.strip()](), flush=True)


def ask(worker: subprocess.Popen[str], trial: str) -> float:
    print(trial, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve == "attached")
    if not torch_peer.available(sys.executable):
        parser.error("this interpreter has no CUDA build of PyTorch")
    harness.choose_device()
    print(f"{'':40}{'Attached':>10}{'Not':>10}{'Ratio':>7}")
    with ExitStack() as stack:
        start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        command = [sys.executable, "-m", __spec__.name, "--serve"]
        workers = {
            name: stack.enter_context(start([*command, name])) for name in ("attached", "not")
        }
        for trial, title in ROWS.items():
            trials = {name: partial(ask, worker, trial) for name, worker in workers.items()}
            ours, theirs = harness.interleave(trials, 3 if arguments.quick else 40).values()
            times = "".join(f"{harness.nanoseconds(each):>10}" for each in (ours, theirs))
            print(f"{title:40}{times}{ours / theirs:7.2f}")
    return None


if __name__ == "__main__":
    main()
