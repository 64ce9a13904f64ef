"""The C heap against the brute-force model. Its addresses are made up, and never touched."""

import random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.internals import ALL_CACHED, NOTHING, binding, core, driver, extents
from tests.support import GiB, KiB, MiB

from .model import SMALL_MAX, Model, rounded

SEGMENT_SLOTS = 64
NULL_STREAM = 0, 0, 0
sizes = st.one_of(
    st.integers(1, 4 * KiB),
    st.sampled_from(
        [512, 513, 64 * KiB, MiB - 512, MiB - 1, MiB, MiB + 1, 2 * MiB, 4 * GiB, 2**44]
    ),
    st.integers(1, 6 * MiB),
    st.integers(1, 2**45),
)
arena_numbers = st.integers(0, 2)
choice = st.integers(0, 1000)


@pytest.fixture(autouse=True)
def bound():
    binding.bind()
    driver.start()


class Placement(RuleBasedStateMachine):
    @initialize(slots=st.permutations(range(SEGMENT_SLOTS)))
    def begin(self, slots):
        self.bases = [(slot + 1) * 2**50 + 256 for slot in slots]
        self.account = core.PoolCore(0, 0)
        self.arenas = [self.new_arena() for _ in range(3)]
        self.current = [0, 1, 2]
        self.segments, self.live, self.model = [], [], Model()

    def new_arena(self):
        return core.Arena(self.account, core.ARENA_STREAM, NULL_STREAM)

    @precondition(lambda self: len(self.segments) < SEGMENT_SLOTS)
    @rule(size=sizes, times=st.integers(1, 4), arena=arena_numbers)
    def add_segment(self, size, times, arena):
        large, arena = rounded(size) > SMALL_MAX, self.current[arena]
        size = rounded(size) * times if large else 2 * MiB
        segment = core.Segment(self.bases[len(self.segments)], size, large, None)
        assert segment.add_to(self.arenas[arena])
        self.segments.append(segment)
        self.model.add_segment(size, large, arena)

    @rule(size=sizes, count=st.integers(1, 8), arena=arena_numbers)
    def take(self, size, count, arena):
        arena = self.current[arena]
        for _ in range(count):
            pointer = take(self.arenas[arena], size, rounded(size) > SMALL_MAX)
            piece = self.model.take(size, arena)
            assert (pointer is None) == (piece is None)
            if piece:
                assert pointer.ptr == self.bases[piece.segment] + piece.offset
                assert pointer.mem.size == piece.size
                self.live.append((pointer, piece))

    @precondition(lambda self: self.live)
    @rule(which=st.lists(choice, min_size=1, max_size=5))
    def free(self, which):
        for index in which[: len(self.live)]:
            self.model.free(self.live.pop(index % len(self.live))[1])

    @rule(size=sizes, arena=arena_numbers)
    def borrow(self, size, arena):
        size, arena = rounded(size), self.current[arena]
        admitted = ALL_CACHED._replace(own=self.arenas[arena])
        large = size > SMALL_MAX
        fit = extents.find_fit(self.account, size, large, admitted, effort=extents.EVERYTHING)
        found = fit and (self.segments.index(fit.segment), fit.offset)
        run = self.model.best_run(size, large)
        assert found == (run and run[1:])
        if fit:
            assert fit.segment.assign(fit.offset, size, self.arenas[arena], admitted)
            self.model.assign(*found, size, arena)

    @rule(arena=arena_numbers)
    def retire(self, arena):
        old, heir = self.current[arena], self.current[arena - 1]
        self.arenas[old].retire_into(self.arenas[heir])
        self.model.retire(old, heir)
        self.current[arena] = len(self.arenas)
        self.arenas.append(self.new_arena())

    @precondition(lambda self: self.segments)
    @rule(which=choice)
    def remove(self, which):
        which %= len(self.segments)
        removed = self.segments[which].remove(ALL_CACHED)
        assert removed == (which in self.model.idle_segments())
        if removed:
            self.model.remove(which)

    @invariant()
    def agrees(self):
        self.account.check()
        numbers = {segment.serial: number for number, segment in enumerate(self.segments)}
        blocks = sorted(
            (numbers[serial], offset, size, state == core.BLOCK_FREE)
            for serial, offset, size, state, *_ in core.dump((self.account,), False)[1]
        )
        assert blocks == [(p.segment, p.offset, p.size, p.free) for p in self.model.pieces]
        idle = [extent.handle for extent in extents.extents_in(self.account, ALL_CACHED)]
        assert set(map(self.segments.index, idle)) == self.model.idle_segments()

    def teardown(self):
        if hasattr(self, "live"):
            self.live.clear()
            for segment in self.segments:
                segment.remove(ALL_CACHED)
            assert self.account.reserved == 0


TestPlacement = Placement.TestCase
TestPlacement.settings = settings(max_examples=120, stateful_step_count=60)


@pytest.fixture
def two_arenas():
    """The first has a 2 MiB segment at address 4096."""
    account = core.PoolCore(0, 0)
    first, second = (core.Arena(account, core.ARENA_STREAM, NULL_STREAM) for _ in range(2))
    segment = core.Segment(4096, 2 * MiB, False, None)
    segment.add_to(first)
    yield account, segment, first, second
    assert segment.remove(ALL_CACHED)


def take(arena, size, large=False):
    block = arena.take(size, large, False, 0, NOTHING, False)
    return block and core.cupy_wrap(block, NULL_STREAM)


def test_the_best_fit_is_the_smallest_hole_and_then_the_first(two_arenas):
    _, _, arena, _ = two_arenas
    blocks = [take(arena, size) for size in (2048, 1, 1024, 1, 1024, 1)]
    assert [block.ptr - 4096 for block in blocks] == [0, 2048, 2560, 3584, 4096, 5120]
    del blocks[::2]
    again = [take(arena, size) for size in (1000, 1000, 1000, 1000, 1000)]
    assert [block.ptr - 4096 for block in again] == [2560, 4096, 0, 1024, 5632]


@pytest.mark.parametrize("least", [512, MiB - 1024, MiB + 512, 2**40 - 1024])
def test_placement_stays_exact_when_many_holes_are_of_nearly_one_size(least):
    machine, rng = Placement(), random.Random(least)
    machine.begin(rng.sample(range(SEGMENT_SLOTS), SEGMENT_SLOTS))
    for _ in range(SEGMENT_SLOTS):
        machine.add_segment(least, 4, 0)
    for _ in range(12):
        for _ in range(200):
            machine.take(least + 512 * rng.randrange(3), 1, 0)
        machine.agrees()
        machine.free([rng.randrange(1000) for _ in range(len(machine.live) // 2)])
        machine.borrow(least, 0)
        machine.agrees()
    machine.teardown()


def test_a_walk_over_the_deepest_bin_needs_no_stack():
    holes = 300_000
    account = core.PoolCore(0, 0)
    arena = core.Arena(account, core.ARENA_STREAM, NULL_STREAM)
    segment = core.Segment(4096, 2 * holes * 512, False, None)
    segment.add_to(arena)
    blocks = [take(arena, 512) for _ in range(2 * holes)]
    # Freed from last to first, the holes become a chain at the next request.
    for index in reversed(range(0, len(blocks), 2)):
        blocks[index] = None
    assert take(arena, 512).ptr == 4096
    assert core.bytes_within(account, ALL_CACHED) == holes * 512
    account.check()
    blocks.clear()
    assert segment.remove(ALL_CACHED)


def test_a_block_leaves_its_arena_only_if_it_was_freed_before_the_filters_epoch(two_arenas):
    account, segment, first, second = two_arenas
    early, wall, late, rest = (take(first, size) for size in (MiB // 2, 512, MiB // 2, MiB - 512))
    del early
    admitted = ALL_CACHED._replace(freed_by=core.tick(), own=second)
    del late
    assert core.bytes_within(account, admitted) == MiB // 2
    assert not segment.assign(MiB // 2 + 512, 512, second, admitted)
    del wall  # Merged with later frees, the early block is out of reach too.
    assert core.bytes_within(account, admitted) == 0
    assert rest.ptr == 4096 + MiB + 512
