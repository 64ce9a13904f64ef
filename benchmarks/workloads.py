"""Synthetic traces, each the allocations that one kind of array program would make.

They are seeded, so every run sees the same events. They were written apart from the recorded
traces and from the allocator's rules, to show whether those rules carry over to other programs.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from allocator._replay.trace import Trace, TraceBuilder

KIB = 2**10
MIB = 2**20


class Array(NamedTuple):
    serial: int
    size: int


class Program:
    """What a workload is written in: arrays that are made, combined and dropped."""

    def __init__(self, builder: TraceBuilder) -> None:
        self.stream = 0
        self._builder = builder
        self._serials = itertools.count()
        self.events = 0

    def new(self, size: float) -> Array:
        array = Array(next(self._serials), max(1, round(size)))
        self._builder.allocate(array.serial, array.size, self.stream)
        self.events += 1
        return array

    def drop(self, *arrays: Array) -> None:
        for array in arrays:
            self._builder.free(array.serial)
            self.events += 1

    def replace(self, array: Array, size: float | None = None) -> Array:
        """`x = f(x)`: the result exists before the operand goes."""
        result = self.new(array.size if size is None else size)
        self.drop(array)
        return result

    def expression(self, size: float, operations: int) -> Array:
        """A chain of elementwise operations, each of which leaves a temporary."""
        result = self.new(size)
        for _ in range(operations - 1):
            result = self.replace(result)
        return result

    def reduce(self, array: Array, size: float = 8) -> Array:
        """A sum or a norm of an array. The array is not dropped."""
        result = self.new(size)
        self.drop(self.new(256 + array.size // 8192))
        return result

    def sort(self, size: float) -> Array:
        """A radix sort, which needs a second buffer and some counters."""
        result = self.new(size)
        self.drop(self.new(size), self.new(4 * KIB + size // 64))
        return result


def growing_buffer(program: Program, random: Random) -> None:
    """A particle store that grows by half when full, while work on it scales with its length."""
    count = capacity = 200_000
    widths = (12, 12, 8, 4)
    columns = [program.new(capacity * width) for width in widths]
    for step in range(300):
        arrivals = random.randint(20_000, 140_000)
        batch = program.expression(arrivals * sum(widths), 2)
        count += arrivals
        if count > capacity:
            capacity = count * 3 // 2
            columns = [
                program.replace(column, capacity * width)
                for column, width in zip(columns, widths, strict=True)
            ]
        program.drop(batch)
        speeds = program.expression(count * 4, 3)
        escaped = program.new(count)
        program.drop(program.reduce(escaped), escaped, speeds)
        if step % 25 == 24:
            program.drop(program.sort(count * 8))


def variable_batches(
    program: Program,
    random: Random,
    *,
    batch: int = 16,
    width: int = 768,
    layers: int = 8,
    steps: int = 60,
) -> None:
    """Training a layered model on sequences whose length changes with every batch."""
    heads, vocabulary = width // 64, 16_000
    weights = [program.new(4 * width * width * n) for _ in range(layers) for n in (4, 8)]
    moments: list[Array] = []
    for _ in range(steps):
        length = min(512, max(16, round(random.lognormvariate(5.2, 0.55))))
        hidden, scores = 4 * batch * length * width, 4 * batch * heads * length**2
        saved = []
        for _ in range(layers):
            attention = [
                program.new(3 * hidden),
                program.expression(scores, 2),
                program.new(hidden),
            ]
            saved.append([*attention, program.new(8 * batch * length)])
            saved.append([program.expression(4 * hidden, 2), program.expression(hidden, 2)])
        logits = program.expression(4 * batch * length * vocabulary, 2)
        loss = program.reduce(logits, 4)
        upstream = program.replace(program.replace(logits), hidden)
        gradients = []
        for weight, activations in zip(reversed(weights), reversed(saved), strict=True):
            gradients.append(program.new(weight.size))
            upstream = program.replace(program.replace(upstream, activations[0].size), hidden)
            program.drop(*activations)
        # An optimiser makes its state on first use, among the first batch's leftovers.
        moments = moments or [program.new(2 * weight.size) for weight in weights]
        for gradient in gradients:
            program.drop(program.expression(gradient.size, 2), gradient)
        program.drop(upstream, loss)


def solve_by_multigrid(program: Program, shape: list[int], cycles: int) -> None:
    """V-cycles on one box."""

    def grid_bytes(shape: list[int]) -> int:
        return 8 * math.prod(side + 2 for side in shape)

    def smooth(solution: Array) -> Array:
        update = program.expression(solution.size, 2)
        solution = program.replace(solution)
        program.drop(update)
        return solution

    def cycle(solution: Array, shape: list[int]) -> Array:
        solution = smooth(solution)
        if min(shape) > 4:
            coarse = [side // 2 for side in shape]
            residual = program.replace(program.expression(solution.size, 2), grid_bytes(coarse))
            correction = cycle(program.new(grid_bytes(coarse)), coarse)
            program.drop(residual, program.replace(correction, solution.size))
        return smooth(solution)

    source, solution = program.new(grid_bytes(shape)), program.new(grid_bytes(shape))
    for _ in range(cycles):
        solution = cycle(solution, shape)
        program.reduce(solution)  # Kept, as the history of convergence.
    program.drop(source, solution)


def multigrid(program: Program, random: Random) -> None:
    """A 3-D solver, on a series of boxes of different shapes."""
    for _ in range(8):
        shape = [32 * random.randint(5, 13) for _ in range(3)]
        solve_by_multigrid(program, shape, random.randint(6, 10))


def mixed_tiles(
    program: Program, random: Random, *, tiles: int = 400, log2_side: float = 12.5
) -> None:
    """Finding sources in tiles of many sizes, and keeping a small catalogue from each."""
    for _ in range(tiles):
        pixels = math.prod(round(2 ** random.uniform(log2_side - 4, log2_side)) for _ in range(2))
        image = program.replace(program.new(2 * pixels), 4 * pixels)
        spectrum = program.new(8 * pixels)
        program.drop(program.new(8 * pixels))  # The transform's work area.
        filtered = program.replace(program.replace(spectrum), 4 * pixels)
        threshold = program.reduce(filtered)
        labels = program.replace(program.new(pixels), 4 * pixels)
        program.reduce(labels, 48 * pixels * random.uniform(0.0002, 0.006))  # The catalogue.
        program.drop(image, filtered, threshold, labels)


def stream_pipeline(program: Program, random: Random) -> None:
    """Chunks uploaded on one stream, processed on three in turn, and packed on a fifth."""
    upload, workers, download = 1, (2, 3, 4), 5
    program.new(96 * MIB)  # Lookup tables, on the default stream.
    in_flight: deque[list[Array]] = deque()
    for worker in itertools.islice(itertools.cycle(workers), 600):
        program.stream = upload
        chunk = program.new(random.triangular(2 * MIB, 48 * MIB, 12 * MIB))
        program.stream = worker
        decoded = program.expression(chunk.size * random.uniform(2, 5), 3)
        selected = program.replace(decoded, decoded.size * random.uniform(0.2, 0.9))
        summary = program.reduce(selected, 16 * KIB)
        program.stream = download
        in_flight.append([chunk, selected, summary, program.new(selected.size / 4)])
        if len(in_flight) > 6:
            program.drop(*in_flight.popleft())


def sparse_iterations(
    program: Program, random: Random, *, graphs: int = 10, most_rows: int = 1_500_000
) -> None:
    """Clustering graphs by squaring and pruning a sparse matrix, which fills in, then thins."""

    def matrix(rows: int, entries: float) -> list[Array]:
        return [program.new(4 * rows + 4), program.new(4 * entries), program.new(8 * entries)]

    for _ in range(graphs):
        rows = random.randint(most_rows // 5, most_rows)
        entries = rows * random.uniform(5, 12)
        current = matrix(rows, entries)
        for iteration in range(18):
            products = entries * (1 + 3 * 0.8**iteration) * random.uniform(0.9, 1.1)
            workspace = program.new(6 * products)
            squared = matrix(rows, products)
            program.drop(workspace, *current)
            keep = program.new(products)
            offsets = program.new(4 * products)
            entries = max(rows, entries * 1.6 * 0.87**iteration)
            current = matrix(rows, entries)
            program.drop(keep, offsets, *squared)
            sums = program.reduce(current[2], 8 * rows)
            current[2] = program.replace(current[2])
            program.drop(sums)
        program.new(4 * rows)  # The clusters, which are kept.
        program.drop(*current)


def table_queries(
    program: Program, random: Random, *, rows: int = 30_000_000, queries: int = 250
) -> None:
    """Filters, sorts and groupings of a resident table, with a cache of recent answers."""
    widths = (8, 8, 8, 4, 4, 2, 1)
    for width in widths:
        program.new(rows * width)
    answers: list[list[Array]] = []
    for _ in range(queries):
        mask = program.expression(rows, random.randint(1, 3))
        matches = round(rows * 10 ** random.uniform(-4, -0.1))
        indices = program.replace(mask, 8 * matches)
        columns = [program.new(matches * width) for width in random.sample(widths, 3)]
        program.drop(indices)
        if random.random() < 0.7:
            order = program.sort(8 * matches)
            groups = matches ** random.uniform(0.3, 0.9)
            columns = [program.replace(column, 8 * groups) for column in columns]
            program.drop(order)
        answers.append(columns)
        if len(answers) > 12:
            program.drop(*answers.pop(random.randrange(len(answers))))


def steady_loop(program: Program, random: Random) -> None:
    """A shallow-water model on a fixed grid: the same few sizes, step after step."""
    side = 3000
    fields = [program.new(8 * (side + 2) ** 2) for _ in range(3)]
    for step in range(150):
        speeds = program.expression(8 * side**2, 3)
        time_step = program.reduce(speeds)
        program.drop(speeds)
        fluxes = [program.expression(8 * side * (side + 1), 2) for _ in range(2 * len(fields))]
        fields = [program.replace(field) for field in fields]
        program.drop(*fluxes, time_step, *[program.new(8 * side) for _ in range(4)])
        if step % 10 == 0:
            program.drop(program.new(4 * (side // 4) ** 2))  # A frame to plot.


def fixed_multigrid() -> Trace:
    builder = TraceBuilder("fixed-multigrid")
    solve_by_multigrid(Program(builder), [256] * 3, 20)
    return builder.build()


def workloads() -> list[Trace]:
    return [
        _record(workload)
        for workload in (
            growing_buffer,
            variable_batches,
            multigrid,
            mixed_tiles,
            stream_pipeline,
            sparse_iterations,
            table_queries,
            steady_loop,
        )
    ]


def _record(workload: Callable[[Program, Random], None]) -> Trace:
    name = workload.__name__.replace("_", "-")
    builder = TraceBuilder(name)
    workload(Program(builder), Random(name))
    return builder.build()
