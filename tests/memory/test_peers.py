"""Expandable memory on devices that lack peer access, or can have only so many peers.

Peers are found once in a process, so each test has its own.
"""

import textwrap

import pytest

from tests.support import run_python

pytestmark = pytest.mark.sim

PRELUDE = """
import allocator, allocator.sim, warnings
sim = allocator.sim.install(devices={devices}, strict=True)
import cupy, pytest
from cupy.cuda import Device
from tests.support import MiB, empty, new_stream, stalled, stamp, stamp_of, stamped, synchronize
warnings.simplefilter("ignore", cupy._util.PerformanceWarning)
for device in sim.devices:
    device.{switch}
allocator.install(expandable=True)
"""


def run(devices, switch, code):
    prelude = PRELUDE.format(devices=devices, switch=switch)
    result = run_python(f"{prelude}{textwrap.dedent(code)}\nsim.drain()\nprint(sim.violations)")
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_every_way_of_copying_works_without_peer_access():
    code = """
        import itertools
        ways = [
            lambda to, source: source.copy(),
            lambda to, source: cupy.asarray(source),
            lambda to, source: cupy.copyto(to, source),
            lambda to, source: to.__setitem__(slice(None), source),
            lambda to, source: to.data.copy_from_device(source.data, to.size),
            lambda to, source: to.data.copy_from(source.data, to.size),
            lambda to, source: (to.data + 0).copy_from_device_async(source.data, to.size),
        ]
        pools = allocator.mempool("pages"), allocator.mempool("segments", expandable=False)
        for value, (way, here, there) in enumerate(itertools.product(ways, pools, pools)):
            with here:
                source = stamped(18 * MiB if way is ways[0] else 1000, value)
                synchronize()
            with Device(1), there:
                copied = way(to := empty(source.size), source)
                assert stamp_of(to if copied is None else copied) == value

        with Device(1), new_stream() as stream:  # It keeps its place on a busy stream.
            first, second = stamped(MiB, 1), empty(MiB)
            with Device(0):
                between = empty(MiB)
            with stalled(stream):
                cupy.copyto(between, first), stamp(first, 2), cupy.copyto(second, between)
            assert stamp_of(second) == 1
            with pytest.raises(ValueError, match="Peer access is unavailable"):
                between + 1
            with sim.fail("cudaMemcpyPeerAsync", 1), pytest.raises(RuntimeError, match="Invalid"):
                between.copy()
    """
    run(2, "supports_peer_access = False", code)


def test_a_program_on_one_of_those_devices_leaves_the_other_alone():
    code = """
        with allocator.mempool("model") as pool:
            source, target = stamped(4 * MiB, 3), empty(4 * MiB)
        with allocator.capture() as graph:
            cupy.copyto(target, source)
        pool.pause(), pool.resume(), graph.launch()
        assert stamp_of(target) == 3
        assert not (sim.devices[1].has_context or sim.calls["cudaMemcpyPeerAsync"])
    """
    run(2, "supports_peer_access = False", code)


def test_with_a_cupy_whose_copies_cannot_be_reached_only_a_second_device_is_refused():
    code = """
        cupy.cuda.memory.__file__ = "elsewhere"
        kept = stamped(4 * MiB, 1)
        with Device(1), pytest.raises(RuntimeError, match="use expandable=False"):
            empty(1)
        assert stamp_of(kept) == 1
    """
    run(2, "supports_peer_access = False", code)


def test_of_too_many_peers_those_in_use_get_access_also_later():
    code = """
        Device(9).use(), Device(0).use()
        source = stamped(40 * MiB, 1)
        synchronize()
        assert set(+sim.devices[0].connections) == {0, 9}
        for index in range(9, 1, -1):
            with Device(index):
                source + 1
                synchronize()
        with Device(1):
            with pytest.raises(RuntimeError, match="TooManyPeers"):
                source + 1
        later = stamped(40 * MiB, 2)
        synchronize()
        with Device(2):
            later + 1
            assert stamp_of(later.copy()) == 2
    """
    run(10, "max_peers = 8", code)
