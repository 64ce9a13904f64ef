"""The kinds of generated program.

Each draws its parameters from `random`, aims at a live peak of roughly `scale` bytes, and returns
whether its sizes keep changing as it runs.
"""

import math
from collections import deque
from random import Random

from .. import workloads
from ..workloads import KIB, MIB, Array, Program
from .graphs import CapturingProgram

_MOST_BLOCKS = 800


def log_uniform(random: Random, low: float, high: float) -> float:
    return low * (high / low) ** random.random()


def _block_size(random: Random, low: float, high: float) -> int:
    """Draw a size. Half are round, like 3 MiB or 640 KiB, and half are any multiple of 8 bytes."""
    size = log_uniform(random, low, high)
    unit = 2 ** (int(math.log2(size)) - random.randint(0, 2)) if random.random() < 0.5 else 8
    return int(size // unit * unit)


def equal_blocks(program: Program, random: Random, scale: float) -> bool:
    """A data set held as equal chunks, some of which are then updated out of place."""
    size = _block_size(random, 256 * KIB, 100 * MIB)
    count = min(_MOST_BLOCKS, max(4, round(scale / size)))
    chunks = [program.new(size) for _ in range(count)]
    for index in random.sample(range(count), random.choice((0, count // 2))):
        chunks[index] = program.replace(chunks[index])
    return False


def filtered_list(program: Program, random: Random, scale: float) -> bool:
    """Many tiles are loaded and a random share kept. Larger arrays then take the room."""
    size = _block_size(random, max(512 * KIB, scale / _MOST_BLOCKS), min(96 * MIB, scale / 24))
    ragged = random.random() < 0.4
    tiles = [
        program.new(size * random.uniform(0.5, 1.5) if ragged else size)
        for _ in range(min(_MOST_BLOCKS, round(scale / size)))
    ]
    share = random.uniform(0.05, 0.6)
    rejected = [tile for tile in tiles if random.random() > share]
    program.drop(*rejected)
    room = sum(tile.size for tile in rejected) * random.uniform(0.6, 1.3)
    count = random.randint(1, 6)
    results = [program.new(room / count) for _ in range(count)]
    program.drop(*[program.reduce(result) for result in results])
    return ragged


def growing_arrays(program: Program, random: Random, scale: float) -> bool:
    """Columns that are concatenated with each batch, or regrown by a factor when full."""
    widths = [random.choice((1, 4, 4, 8, 8, 12, 24)) for _ in range(random.randint(1, 5))]
    steps, headroom = random.randint(30, 120), random.choice((1, 1, 1.25, 1.5, 2))
    rows_per_step = scale / (sum(widths) + max(widths) + 4) / steps / math.sqrt(headroom)
    rows = capacity = round(rows_per_step)
    columns = [program.new(capacity * width) for width in widths]
    analyse_every = random.randint(1, 10)
    for step in range(steps):
        arrivals = round(rows_per_step * random.uniform(0.3, 1.7))
        batch = program.expression(arrivals * sum(widths), 2)
        rows += arrivals
        if rows > capacity:
            capacity = round(rows * headroom)
            for index, width in enumerate(widths):
                columns[index] = program.replace(columns[index], capacity * width)
        program.drop(batch)
        if step % analyse_every == 0:
            values = program.expression(4 * rows, 2)
            program.drop(program.reduce(values), values)
    return True


def staged_pipeline(program: Program, random: Random, scale: float) -> bool:
    """Chunks pass through stages, each with its own output size, and some with a work area."""
    stages = [
        (log_uniform(random, 0.15, 1), random.choice((0, 0, 0.1, 0.5, 1)))
        for _ in range(random.randint(3, 7))
    ]
    spread = random.choice((1, 1, 1.3, 2, 4))
    unit = scale / 2 / max(output for output, _ in stages)
    for _ in range(random.randint(0, 3)):
        program.new(unit * log_uniform(random, 0.002, 0.2))  # Calibration tables.
    finished: deque[Array] = deque()
    depth, kept_share = random.randint(1, 6), log_uniform(random, 0.002, 0.05)
    for _ in range(random.randint(10, 50)):
        length = unit * log_uniform(random, 1 / spread, 1)
        data = program.new(length * stages[0][0])
        for output, work_area in stages[1:]:
            result = program.new(length * output)
            if work_area:
                program.drop(program.new(result.size * work_area))
            program.drop(data)
            data = result
        finished.append(program.replace(data, length * kept_share))
        if len(finished) > depth:
            program.drop(finished.popleft())
    return spread > 1


def result_cache(program: Program, random: Random, scale: float) -> bool:
    """A few dozen results of varying sizes are kept, each made from much larger temporaries."""
    entries, oldest_first = random.randint(16, 60), random.random() < 0.5
    largest, spread = scale / 3, log_uniform(random, 2, 16)
    result_share = log_uniform(random, 0.01, 0.15)
    cache: list[Array] = []
    for _ in range(random.randint(120, 220)):
        size = largest * log_uniform(random, 1 / spread, 1)
        operand = program.new(size * random.choice((0.5, 1)))
        temporary = program.expression(size, random.randint(1, 3))
        cache.append(program.new(size * result_share * log_uniform(random, 0.2, 2)))
        program.drop(operand, temporary)
        if len(cache) > entries:
            program.drop(cache.pop(0 if oldest_first else random.randrange(entries)))
    return True


def several_streams(program: Program, random: Random, scale: float) -> bool:
    """Requests go to worker streams, and each holds its arrays until it is answered."""
    workers, spread = random.randint(2, 8), random.choice((1, 2, 8, 32))
    upload_stream, in_turn = random.random() < 0.5, random.random() < 0.5
    depth, expansion = random.randint(1, 2 * workers), random.uniform(1, 4)
    program.new(scale * random.uniform(0.05, 0.3))  # The model, on the default stream.
    largest = 0.8 * scale / (2 * expansion + 1 + 1.5 * depth / spread**0.4)
    in_flight: deque[list[Array]] = deque()
    for number in range(random.randint(60, 200)):
        worker = 1 + (number % workers if in_turn else random.randrange(workers))
        program.stream = workers + 1 if upload_stream else worker
        request = program.new(largest * log_uniform(random, 1 / spread, 1))
        program.stream = worker
        features = program.expression(request.size * expansion, 2)
        in_flight.append([request, program.replace(features, request.size / 2)])
        if len(in_flight) > depth:
            program.drop(*in_flight.popleft())
    return spread > 1


def recaptured_graphs(program: CapturingProgram, random: Random, scale: float) -> bool:
    """A step is captured again whenever the problem changes size, with one graph alive at once."""
    rounds, growing, warm_up = random.randint(6, 16), random.random() < 0.5, random.random() < 0.5
    shares = [random.choice((0.25, 0.5, 1, 1, 2)) for _ in range(random.randint(1, 4))]
    largest = scale / (2 + 1.5 * max(shares))
    program.new(scale * random.uniform(0.02, 0.2))  # Parameters.

    def step(state: Array) -> Array:
        value = program.new(state.size * shares[0])
        for share in shares[1:]:
            value = program.replace(value, state.size * share)
        return program.replace(value, state.size)

    for number in range(1, rounds + 1):
        fraction = 0.3 + 0.7 * (number / rounds if growing else random.random())
        state = program.new(largest * fraction)
        if warm_up:
            program.drop(step(state))
        with program.graph():
            output = step(state)
        program.drop(output, state)
    return True


def multigrid_loop(program: Program, random: Random, scale: float) -> bool:
    dimensions = random.choice((2, 3, 3))
    side = (scale / 8 / 4) ** (1 / dimensions)
    shape = [32 * round(side * random.uniform(0.85, 1.15) / 32) for _ in range(dimensions)]
    workloads.solve_by_multigrid(program, shape, random.randint(5, 10))
    return False


def training(program: Program, random: Random, scale: float) -> bool:
    width = 64 * max(2, round(math.sqrt(scale / MIB) / 6 * random.uniform(0.7, 1.3)))
    layers = random.randint(2, 5)
    batch = max(1, round(scale / (400 * (128_000 + 55 * layers * width))))
    workloads.variable_batches(program, random, batch=batch, width=width, layers=layers, steps=16)
    return True


def image_tiles(program: Program, random: Random, scale: float) -> bool:
    log2_side = math.log2(scale / 14) / 2
    workloads.mixed_tiles(program, random, tiles=random.randint(50, 120), log2_side=log2_side)
    return True


def sparse_products(program: Program, random: Random, scale: float) -> bool:
    most_rows = round(scale / 900)
    workloads.sparse_iterations(program, random, graphs=random.randint(2, 5), most_rows=most_rows)
    return True


def table_queries(program: Program, random: Random, scale: float) -> bool:
    workloads.table_queries(
        program, random, rows=round(scale / 75), queries=random.randint(50, 120)
    )
    return True
