"""Generated programs that capture graphs, launch them on a busy device, and pause their pools.

Each runs first on CuPy's pool, which shows how large a device it needs there. On ours it must read
no wrong byte, whatever CuPy's pool does, and fit that device wherever CuPy's pool gets it right.
"""

import math
import random
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import allocator
import allocator.sim
from allocator._cuda.cupy import cupy
from allocator._sizes import MiB

from .. import harness
from .running import Outcome
from .stamps import Stamps
from .verdict import MOST_EXTRA, MOST_RATIO

_ROOMY = "1TiB"


@dataclass(frozen=True)
class GraphProgram:
    seed: int
    graphs: int
    temporaries: tuple[int, ...]  # the sizes that each graph works through
    shrinking: bool  # Each graph is smaller than the one before, as in a server's batches.
    output: int
    output_made: str
    input_dropped: str
    warm_up: str
    launch_streams: int
    launch_order: str
    job: bool
    bystander: bool  # Another thread allocates during each capture.
    paused: bool


def graph_program(seed: int) -> GraphProgram:
    rng = random.Random(seed)
    choose, largest = rng.choice, rng.choice([3, 24, 128]) * MiB + rng.randrange(MiB)
    return GraphProgram(
        seed=seed,
        graphs=choose([1, 2, 5, 12]),
        temporaries=tuple(
            int(largest * choose([1, 1, 0.5, 0.1])) for _ in range(rng.randint(1, 4))
        ),
        shrinking=rng.random() < 0.3,
        output=choose([4096, MiB // 2, 5 * MiB]),
        output_made=choose(["before", "first", "last"]),
        input_dropped=choose(["never", "never", "never", "inside", "afterwards"]),
        warm_up=choose(["none", "finished", "running"]),
        launch_streams=choose([1, 1, 3]),
        launch_order=choose(["as captured", "as captured", "shuffled"]),
        job=rng.random() < 0.3,
        bystander=rng.random() < 0.2,
        paused=largest < 8 * MiB and rng.random() < 0.7,
    )


def _empty(size: float) -> Any:
    return cupy.empty(int(size), "uint8")


class _Run:
    def __init__(self, program: GraphProgram) -> None:
        self.program, self.stamps = program, Stamps()
        self.streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(5)]
        self.origin, self.inputs = self.streams[0], []

    def written(self, size: float, stream: Any) -> tuple[Any, int]:
        array = _empty(size)
        return array, self.stamps.write(array.data.ptr, array.nbytes, stream.ptr)

    def check(self, array: Any, value: int, stream: Any) -> None:
        self.stamps.check(array.data.ptr, array.nbytes, value, stream.ptr)

    def step(self, scale: float, output: Any) -> tuple[Any, int]:
        program, stream, last = self.program, self.origin, None
        if output is None and program.output_made == "first":
            output = _empty(program.output)
        for size in program.temporaries:
            made = self.written(size * scale, stream)
            if last:
                self.check(*last, stream)
            last = made
        output = _empty(program.output) if output is None else output
        value = self.stamps.write(output.data.ptr, output.nbytes, stream.ptr)
        self.check(*last, stream)
        return output, value

    def capture(self, number: int, source: list[Any], output: Any) -> tuple[Any, Any, int]:
        program, stream = self.program, self.origin
        scale = 1 - program.shrinking * number / (program.graphs + 1)
        if program.warm_up != "none":
            self.step(scale, output)
        if program.warm_up != "running":
            stream.synchronize()
        stream.begin_capture()
        try:
            self.check(*source[0], stream)
            if program.input_dropped == "inside":
                source.clear()
            if program.bystander:
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(self.work_beside).result()
            output, value = self.step(scale, output)
        finally:
            graph = stream.end_capture()
        self.inputs += source * (program.input_dropped == "never")
        return graph, output, value

    def work_beside(self) -> None:
        with self.streams[3] as stream:
            for _ in range(3):
                self.check(*self.written(8 * MiB, stream), stream)
            stream.synchronize()

    def launch_all(self, captured: list[tuple[Any, Any, int]], rng: random.Random) -> None:
        program, streams = self.program, self.streams[: self.program.launch_streams]
        is_shuffled = program.launch_order == "shuffled"
        self.origin.synchronize()
        for graph, _, _ in rng.sample(captured, len(captured)) if is_shuffled else captured:
            graph.launch(rng.choice(streams))
        for stream in streams:
            stream.synchronize()
        for _, output, value in captured:
            self.check(output, value, self.origin)

    def run(self, is_ours: bool) -> None:
        program, sim, rng = self.program, allocator.sim.current(), random.Random(self.program.seed)
        pool = allocator.mempool("model", expandable=True) if is_ours and program.paused else None
        if program.job and not program.paused:  # A pause waits for the device.
            target = cupy.cuda.MemoryPointer(cupy.cuda.Memory(1), 0)
            sim.duration = math.inf
            target.memset_async(0, 1, self.streams[4])
            self.inputs.append(target)
        sim.duration = 1e-3
        with pool or nullcontext(), self.origin:
            sources = [[self.written(2 * MiB, self.origin)] for _ in range(program.graphs)]
            is_early = program.output_made == "before"
            outputs = [_empty(program.output) if is_early else None for _ in sources]
            self.captured = list(map(self.capture, range(program.graphs), sources, outputs))
            sources.clear()
        for _ in range(2):
            self.launch_all(self.captured, rng)
            if pool:
                pool.pause()
                pool.resume()
        self.origin.synchronize()


def run(program: GraphProgram, options: Mapping[str, Any] | None, room: int = 0) -> Outcome:
    """Run on our pools with `options`, or on CuPy's if they are None. `room` bounds the device."""
    sim, outcome = allocator.sim.current(), Outcome()
    with ExitStack() as cleanup:
        cleanup.enter_context(harness.installed(options))
        running, held_before = _Run(program), sim.used_bytes
        cleanup.callback(sim.resize, _ROOMY)
        sim.resize(held_before + room if room else _ROOMY)
        sim.reset_peak()
        try:
            running.run(options is not None)
        except MemoryError:
            outcome.failed = True
        except allocator.sim.SimulatorError:  # It has waited for a job that never ends.
            outcome.stalls += 1
        outcome.peak_bytes, sim.duration = sim.peak_bytes - held_before, None
        sim.drain()
        if not (outcome.failed or outcome.stalls):
            outcome.wrong_bytes = running.stamps.wrong_bytes()
        vars(running).clear()
    return outcome


def complaints(program: GraphProgram, options: Mapping[str, Any], cupys: Outcome) -> list[str]:
    room = int(cupys.peak_bytes * MOST_RATIO) + MOST_EXTRA
    roomy, tight = run(program, options), run(program, options, room)
    found = [f"{each.wrong_bytes} wrong bytes" for each in (roomy, tight) if each.wrong_bytes]
    found += ["a stall"] * bool(roomy.stalls or (tight.stalls and not cupys.wrong_bytes))
    return found + [f"out of {room // MiB} MiB"] * (tight.failed and not cupys.wrong_bytes)
