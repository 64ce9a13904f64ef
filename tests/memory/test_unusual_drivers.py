"""Expandable memory where addresses are few, pages are large, or the driver is not ready."""

import pytest

import allocator
from tests.support import GiB, MiB, empty, new_stream, stalled, stamp_of, stamped, stats

pytestmark = pytest.mark.sim
NOT_READY = 600


@pytest.mark.parametrize("addresses", [GiB, 8 * GiB, 32 * GiB, 36 * GiB])
def test_pools_share_a_small_address_space(sim, monkeypatch, addresses):
    monkeypatch.setattr(sim, "address_limit", sim.reserved_addresses + addresses)
    allocator.install(expandable=True)
    arrays = []
    for name in "default", "a", "b":
        with allocator.mempool(name):
            arrays += [stamped(size, len(arrays) + i) for i, size in enumerate((20 * MiB, 512))]
    assert (list(map(stamp_of, arrays)), stats().retries) == (list(range(6)), 0)


def test_a_request_may_take_every_address_but_no_more(sim, monkeypatch):
    monkeypatch.setattr(sim, "address_limit", sim.reserved_addresses + GiB)
    allocator.install(expandable=True)
    empty(100 * MiB)
    assert stamp_of(stamped(GiB, 1)) == 1
    with pytest.raises(allocator.OutOfMemoryError):
        empty(GiB + 1)


def test_pages_come_in_the_recommended_granularity(sim, monkeypatch):
    monkeypatch.setattr(sim.devices[0], "recommended_granularity", 8 * MiB)
    allocator.install(expandable=True)
    arrays = []
    for size in 512, 3 * MiB, 9 * MiB, 70 * MiB:
        arrays.append(empty(size))
        segments = allocator.memory_snapshot()["segments"]
        assert {
            each[key] % (8 * MiB) for each in segments for key in ("address", "total_size")
        } == {0}


@pytest.mark.parametrize("times", [1, 3])
def test_a_driver_that_is_not_ready_is_asked_again(sim, times):
    allocator.install(expandable=True)
    with new_stream() as stream:
        with stalled(stream):
            arrays = []
            for value in range(2):
                with sim.fail("cuMemSetAccess", NOT_READY, times=times) as failure:
                    arrays.append(stamped(40 * MiB, value))
                assert failure.fired == times
        assert (list(map(stamp_of, arrays)), stats().retries) == ([0, 1], 0)


def test_one_that_stays_so_is_out_of_memory(sim):
    allocator.install(expandable=True)
    kept, used = stamped(4 * MiB, 1), sim.used_bytes
    with sim.fail("cuMemSetAccess", NOT_READY, times=10_000) as failure:
        with pytest.raises(allocator.OutOfMemoryError):
            empty(40 * MiB)
        assert (stamp_of(kept), sim.used_bytes) == (1, used)
        allocator.on_oom(failure.cancel)
        assert stamp_of(stamped(40 * MiB, 2)) == 2
