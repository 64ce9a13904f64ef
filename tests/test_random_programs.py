"""Random programs that are correct on CuPy's rules, with every block stamped and checked.

The simulator runs the newest work first, so memory that is reused too early gives wrong bytes.
"""

import gc
import itertools
import os

import cupy
import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import allocator
import allocator.sim
from tests.internals import captures, core, device_pools, has_moved_pages, pages
from tests.support import (
    MiB,
    copy,
    empty,
    in_thread,
    new_stream,
    run_on_device,
    stalled,
    stamp,
    stamp_of,
    stats,
    synchronize,
)

pytestmark = pytest.mark.sim

# Results must not be at stake themselves.
RESULTS_POOL = cupy.cuda.MemoryPool()
POOLS = ["default", "a", "b"]
sizes = st.sampled_from([512, 3000, MiB, 3 * MiB, 16 * MiB, 16 * MiB, 40 * MiB])
pick = st.integers(0, 99)
pool_names = st.sampled_from(POOLS)
has_arrays = precondition(lambda self: self.arrays)
has_graphs = precondition(lambda self: self.graphs)


class Program(RuleBasedStateMachine):
    times_at_two_addresses = 0

    @initialize(
        expandable=st.booleans(),
        max_cache=st.sampled_from([None, None, 24 * MiB]),
        reserve=st.sampled_from([0, 36 * MiB]),
    )
    def begin(self, expandable, max_cache, reserve):
        self.simulator = allocator.sim.current()
        self.simulator.late_destructors = None  # restarts its pattern, so that an example replays
        self.values = itertools.cycle(range(1, 256))
        self.spare_results = [self.result_block() for _ in range(120)]
        self.others_hold = self.simulator.used_bytes
        self.installed = allocator.install(expandable=expandable, max_cache=max_cache)
        self.expandable, self.reserve = expandable, reserve
        allocator.mempool("a", reserve=reserve)
        allocator.mempool("b", max_wait=0)  # so that it can serve a stalled stream
        self.streams = [cupy.cuda.Stream.null, cupy.cuda.Stream(), new_stream(), new_stream()]
        self.arrays = []  # each with its value, and an event after its stamp
        self.results = []  # each with the value that it must end up with
        self.graphs, self.unused_streams = [], []
        self.served = self.peak = 0

    def result_block(self):
        with cupy.cuda.using_allocator(RESULTS_POOL.malloc):
            return empty(512)

    def new_array(self, size):
        array = empty(size)
        self.served += 1
        self.peak = max(self.peak, stats().allocated_bytes)
        value = next(self.values)
        return stamp(array, value), value

    def harm(self, what):
        raise AssertionError(what)

    def expect_stamp(self, array, value):
        if stamp_of(array) != value:
            self.harm("wrong bytes")

    def expect_no_violation(self):
        if self.simulator.violations:
            self.harm(f"a violation: {self.simulator.violations}")

    def stream(self, number):
        return self.streams[number % len(self.streams)]

    @rule(size=sizes, stream=pick, pool=pool_names)
    def allocate(self, size, stream, pool):
        with self.stream(stream) as current, allocator.mempool(pool):
            self.arrays.append((*self.new_array(size), current.record()))

    @has_arrays
    @rule(which=pick)
    def free(self, which):
        del self.arrays[which % len(self.arrays)]

    @has_arrays
    @rule(which=pick, stream=pick, keep=st.booleans())
    def read_on_another_stream(self, which, stream, keep):
        which, reader = which % len(self.arrays), self.stream(stream)
        array, value, written = self.arrays[which]
        reader.wait_event(written)
        self.results.append((copy(array, self.spare_results.pop(), reader), value))
        allocator.record_stream(array, reader)
        if not keep:
            del self.arrays[which]

    @rule(size=sizes, reader=pick, then=st.integers(2, 3), pool=pool_names)
    def read_unrecorded_and_never_use_its_stream_again(self, size, reader, then, pool):
        with allocator.mempool(pool):
            with new_stream() as owner:
                array, value = self.new_array(size)
            owner.synchronize()
            self.results.append((copy(array, self.spare_results.pop(), self.stream(reader)), value))
            self.unused_streams.append(owner)  # Its heir may reuse the block, as on CuPy's pool.
            del array
            with self.streams[then]:
                array, value = self.new_array(size)
                self.expect_stamp(array, value)

    @rule(
        size=st.sampled_from([4 * MiB, 6 * MiB, 16 * MiB]),
        stream=pick,
        read_elsewhere=st.booleans(),
        then_capture=st.booleans(),
    )
    def outgrow_holes_on_a_stalled_stream(self, size, stream, read_elsewhere, then_capture):
        """Expandable memory moves the holes' pages, unless another stream is reading them."""
        if len(self.spare_results) < 65:
            return
        owner = self.stream(stream)
        reader = new_stream() if read_elsewhere else owner
        with owner, allocator.mempool("b"):
            arrays = [self.new_array(size) for _ in range(5)]
        synchronize()
        with stalled(reader):
            for array, value in arrays[1::2]:
                self.results.append((copy(array, self.spare_results.pop(), reader), value))
            del array, arrays[1::2]
            with owner, allocator.mempool("b"):
                # Larger than any cache, since a hit may overwrite what another stream reads.
                least = stats("b").largest_free_bytes if read_elsewhere else 0
                arrays += [self.new_array(max(least, size) + size)]
                if not read_elsewhere:
                    arrays += [self.new_array(size)]
                self.arrays += [(*each, owner.record()) for each in arrays[::2]]
                self.results += arrays[1::2]
            Program.times_at_two_addresses += any(map(has_moved_pages, device_pools()))
            self.the_figures_agree_with_a_recount()
            if then_capture:
                self.capture([size], "ours", "b", "nothing")
                self.the_figures_agree_with_a_recount()
        if read_elsewhere:
            synchronize()  # A later rule's hit may take the holes.

    @rule(which=st.integers(1, 3))
    def replace_a_stream(self, which):
        self.streams[which] = new_stream()

    @rule(stream=pick)
    def wait_for(self, stream):
        self.stream(stream).synchronize()

    @rule(
        temporaries=st.lists(sizes, min_size=1, max_size=3),
        how=st.sampled_from(["cupy", "ours", "shared"]),
        pool=pool_names,
        drops=st.sampled_from(["nothing", "inside", "on another thread", "later"]),
    )
    def capture(self, temporaries, how, pool, drops):
        """An input that is dropped later stays among the arrays, for any rule to free."""
        inputs = self.arrays[-1:] if drops != "nothing" else []
        if drops in ("inside", "on another thread"):
            del self.arrays[-1:]
        for written in [each[2] for each in inputs]:
            written.synchronize()
        outputs = []

        def step():
            outputs.extend((copy(each[0], self.spare_results.pop()), each[1]) for each in inputs)
            in_thread(inputs.clear) if drops == "on another thread" else inputs.clear()
            for size in temporaries:
                array, value = self.new_array(size)
                outputs.append((copy(array, self.spare_results.pop()), value))
                del array
                allocator.empty_cache()

        if len(self.spare_results) < 65:
            return
        with allocator.mempool(pool):
            if how == "cupy":
                with self.streams[2] as stream:
                    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
                    step()
                    graph = stream.end_capture()
            else:
                with allocator.capture(pool="b" if how == "shared" else None) as graph:
                    step()
        self.graphs.append((graph, outputs))

    @rule(size=sizes, stream=pick, pool=pool_names, how=st.sampled_from(["cupy", "ours"]))
    def launch_after_asking_for_a_dropped_inputs_size(self, size, stream, pool, how):
        if len(self.spare_results) < 65:
            return
        self.allocate(size, stream, pool)
        self.capture([size], how, pool, "inside")
        self.allocate(size, stream, pool)
        self.stream(stream).synchronize()
        self.launch(-1, stream, wait=True)

    @has_graphs
    @rule(which=pick, stream=pick, wait=st.booleans())
    def launch(self, which, stream, wait):
        graph, outputs = self.graphs[which % len(self.graphs)]
        graph.launch(self.stream(stream))
        self.results += outputs
        if wait:
            self.stream(stream).synchronize()

    @has_graphs
    @rule(which=pick)
    def drop_a_graph(self, which):
        del self.graphs[which % len(self.graphs)]

    @rule(pool=st.sampled_from([None, *POOLS]), trim=st.booleans())
    def empty_cache(self, pool, trim):
        if pool is None:
            allocator.empty_cache()
            return
        with allocator.mempool(pool) as named:
            before = stats().device_frees
            allocator.empty_cache()
            assert stats().device_frees == before
            if trim:
                named.trim()

    @precondition(lambda self: self.expandable)
    @rule(pool=pool_names, which=pick, frees=st.booleans(), drops_a_graph=st.booleans())
    def pause_and_resume(self, pool, which, frees, drops_a_graph):
        paused = allocator.mempool(pool)
        if paused.used_bytes() > 48 * MiB:  # Copying more would only be slow.
            return
        paused.pause()
        assert paused.stats().reserved_bytes == 0
        if frees and self.arrays:
            in_thread(self.free, which)
        if drops_a_graph and self.graphs:
            self.drop_a_graph(which)
            allocator.empty_cache()
        paused.resume()

    @rule()
    def check_every_stamp(self):
        synchronize()
        for array, value, *_ in self.arrays + self.results:
            self.expect_stamp(array, value)
        self.results.clear()
        self.unused_streams.clear()

    @invariant()
    def the_figures_agree_with_a_recount(self):
        self.expect_no_violation()
        for pool in device_pools():
            pool.core.check()
        earlier, total = None, stats()
        while total != earlier:  # CUDA may report at any moment that a graph is gone.
            segments = allocator.memory_snapshot()["segments"]
            by_pool = {name: stats(name) for name in (None, *allocator.pools())}
            cupys_total = self.installed.used_bytes() + self.installed.free_bytes()
            earlier, total = total, stats()
        for name, figures in by_pool.items():
            expected = recount([s for s in segments if name in (None, s["pool_name"])])
            if any(segment["is_expandable"] for segment in segments):
                # A snapshot does not show pages, and a wholly free one is not a fragment.
                assert figures.fragmented_bytes <= expected.pop("fragmented_bytes")
            assert expected.items() <= figures.as_dict().items()
        assert total.reserved_bytes == self.simulator.used_bytes - self.others_hold
        assert total.reserved_bytes == cupys_total
        assert (total.hits + total.misses, total.peak_allocated_bytes) == (self.served, self.peak)
        assert total.peak_reserved_bytes >= total.reserved_bytes
        assert (total.ooms, total.retries) == (0, 0)
        assert by_pool["a"].reserved_bytes >= self.reserve
        assert self.expandable or total.device_allocs - total.device_frees == total.segments

    def teardown(self):
        try:
            if hasattr(self, "peak"):
                self.expect_no_violation()
                self.check_every_stamp()
        finally:
            for name in "arrays", "graphs", "results", "spare_results", "streams", "unused_streams":
                vars(self).pop(name, None)
            allocator.sim.current().drain()
            allocator.uninstall()


def recount(segments):
    def kind(block):
        if block.get("held_for_graph"):
            return "graph"
        return {"active_allocated": "allocated", "inactive": "cached"}.get(
            block["state"], "pending"
        )

    def of_kind(wanted, among=segments):
        return [block for segment in among for block in segment["blocks"] if kind(block) == wanted]

    def total(blocks):
        return sum(block["size"] for block in blocks)

    for segment in segments:
        ends = itertools.accumulate(
            (b["size"] for b in segment["blocks"]), initial=segment["address"]
        )
        assert [block["address"] for block in segment["blocks"]] == list(ends)[:-1]
    partly_used = [s for s in segments if any(kind(block) != "cached" for block in s["blocks"])]
    return {
        **{f"{k}_bytes": total(of_kind(k)) for k in ("allocated", "cached", "pending", "graph")},
        "reserved_bytes": sum(segment["total_size"] for segment in segments),
        "requested_bytes": sum(block["requested_size"] for block in of_kind("allocated")),
        "fragmented_bytes": total(of_kind("cached", partly_used)),
        "largest_free_bytes": max((block["size"] for block in of_kind("cached")), default=0),
        "allocations": len(of_kind("allocated")),
        "segments": len(segments),
    }


def run(program, examples):
    phases = [hypothesis.Phase.generate]
    settings = hypothesis.settings(
        max_examples=examples, stateful_step_count=50, phases=phases, report_multiple_bugs=False
    )
    gc.collect()  # An earlier test's pool of CuPy's would otherwise free its cache at any moment.
    run_state_machine_as_test(program, settings=settings)
    RESULTS_POOL.free_all_blocks()


def test_no_program_sees_wrong_bytes_or_wrong_figures():
    run(Program, int(os.environ.get("FUZZ_ROUNDS", "60")))
    assert Program.times_at_two_addresses


class StopsAtHarm(Program):
    def harm(self, what):
        print(what, flush=True)
        os._exit(0)


def without_graph_protection():
    close = captures.Capture.close
    captures.Capture.close = lambda capture, **_: close(capture, failed=True)


def without_stream_ordering():
    fence = core.fence

    def finds_all_finished(*arguments):
        core.note_sync(0, core.tick())
        return fence(*arguments)

    core.fence = finds_all_finished


def without_scanning():
    captures.Capture.scan = lambda *_, **__: True


def with_early_unmapping():
    changing = pages._Changing
    pages._Changing = lambda page, *_: changing(page)


@pytest.mark.parametrize(
    "switch_off",
    [without_graph_protection, without_scanning, without_stream_ordering, with_early_unmapping],
)
@pytest.mark.slow
def test_it_has_teeth(switch_off):
    harm = run_on_device(f"""
        import sys, tests.conftest, {__name__} as programs
        sys.unraisablehook = lambda _: None  # Violations are on record either way.
        programs.{switch_off.__name__}()
        programs.run(programs.StopsAtHarm, 500)
    """)
    assert harm.startswith(("wrong bytes", "a violation"))
