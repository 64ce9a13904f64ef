"""A quick run of the generated services. `python -m benchmarks.busy` makes the long one.

They run in processes of their own, since a service may race, which the strict device forbids.
"""

import dataclasses
import textwrap

import pytest

from benchmarks.services.running import Outcome
from benchmarks.services.verdict import complaints
from tests.support import GiB, run_python

# These hold a little too much: 27 of device memory when expandable, and 35 of pinned memory.
KNOWN_LOSERS = {(27, True), (35, False), (35, True)}
_PRELUDE = """
import dataclasses, gc, allocator.sim
allocator.sim.install("1TiB", devices=2)
from benchmarks.services.habits import service
from benchmarks.services.running import run
from benchmarks.services.verdict import complaints
gc.freeze()
"""


def printed_by(code):
    result = run_python(_PRELUDE + textwrap.dedent(code))
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("first", [0, 20])
def test_no_service_runs_worse_than_on_cupys_pool(first):
    complained = printed_by(f"""
        for seed in range({first}, {first} + 20):
            cupys = run(program := service(seed, requests=40), None)
            for expandable in False, True:
                for complaint in complaints(run(program, dict(expandable=expandable)), cupys):
                    if (seed, expandable) not in {KNOWN_LOSERS} or "against" not in complaint:
                        print(complaint, expandable, program)
    """)
    assert complained == ""


def test_a_new_thread_inherits_from_one_whose_arrays_are_gone():
    assert not printed_by("""
        habits = dict(streams="per-thread", blocking=True, threads=-1, in_flight=4, sizes="fixed")
        habits |= dict(reader="library", dropped="when done", steps=(1,), largest=120 << 20)
        program = dataclasses.replace(service(0, 20), job="endless", devices=1, **habits)
        program = dataclasses.replace(program, pinned=False)
        print(*complaints(run(program, {}), run(program, None)), end="")
    """)


def test_pinned_buffers_of_many_sizes_beside_a_job_on_the_null_stream():
    assert not printed_by("""
        habits = dict(streams="new", blocking=False, job="on null", steps=(0.05,), pinned=True)
        habits |= dict(transfer_sizes="random", buffer_dropped="when done", reader="nobody")
        for seed, transfer in enumerate(["raw pointer", "set", "get"]):
            program = dataclasses.replace(service(seed, 40), transfer=transfer, **habits)
            print(*complaints(run(program, {}), run(program, None)), end="")
    """)


@pytest.mark.slow
def test_no_program_with_graphs_is_wrong_or_fails_to_fit():
    assert not printed_by("""
        from benchmarks.services import graphs
        for program in map(graphs.graph_program, [*range(10), 300034]):
            cupys = graphs.run(program, None)
            for expandable in False, True:
                for complaint in graphs.complaints(program, dict(expandable=expandable), cupys):
                    print(complaint, expandable, program)
    """)


def test_a_race_shows_as_wrong_bytes_unless_it_is_guarded():
    assert (
        printed_by("""
        habits = dict(streams="kept", sizes="fixed", reader="side stream", dropped="at once")
        for guard in "luck", "event":
            program = dataclasses.replace(service(0, 10), guard=guard, steps=(1,), **habits)
            print(run(program, None).wrong_bytes > 0)
    """)
        == "True\nFalse\n"
    )


@pytest.mark.parametrize(
    "worse", [{"peak_bytes": 2 * GiB}, {"wrong_bytes": 1}, {"stalls": 1}, {"pinned_bytes": GiB}]
)
def test_each_way_of_being_worse_is_a_complaint(worse):
    cupys = Outcome(peak_bytes=GiB)
    assert not complaints(cupys, cupys)
    assert len(complaints(dataclasses.replace(cupys, **worse), cupys)) == 1
