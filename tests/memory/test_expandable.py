import cupy
import pytest

import allocator
from tests.support import (
    MiB,
    copy,
    empty,
    needs_two_devices,
    new_stream,
    stalled,
    stalled_for,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

SIZE = 32 * MiB


@pytest.fixture
def every_other():
    """Four live arrays, with a free stretch of the same size before each."""
    allocator.install(expandable=True)
    arrays = [stamped(SIZE, value) for value in range(8)][1::2]
    yield arrays
    assert list(map(stamp_of, arrays)) == [1, 3, 5, 7]
    arrays.clear()


def test_free_pages_between_live_arrays_go_back(every_other):
    allocator.empty_cache()
    assert (stats().reserved_bytes, stats().segments) == (4 * SIZE, 4)


def test_or_go_to_where_they_are_needed(every_other):
    array = cupy.zeros(4 * SIZE, "uint8")
    assert not array.get().any()
    assert stats().peak_reserved_bytes <= 8 * SIZE * 1.05


def test_a_request_that_failed_does_not_stop_that(every_other):
    with pytest.raises(MemoryError):
        empty(2**50)
    empty(4 * SIZE)
    assert stats().peak_reserved_bytes <= 8 * SIZE * 1.05


def test_a_hole_can_be_mapped_again(every_other):
    allocator.empty_cache()
    array = stamped(SIZE, 9)
    assert array.data.ptr + SIZE == every_other[0].data.ptr
    assert (stamp_of(array), stats().segments) == (9, 4)


def test_a_graphs_pages_never_move(every_other):
    with allocator.capture() as graph:
        result = copy(stamped(SIZE, 2), empty(100))
    stamped(8 * SIZE, 0)
    allocator.empty_cache()
    graph.launch()
    assert stamp_of(result) == 2


def test_one_pool_can_be_expandable_by_itself(pool):
    with allocator.mempool("a", expandable=True):
        arrays = [empty(SIZE)]
    arrays.append(empty(SIZE))
    kinds = {s["pool_name"]: s["is_expandable"] for s in allocator.memory_snapshot()["segments"]}
    assert kinds == {"a": True, "default": False}


@needs_two_devices
def test_a_peer_can_read_it():
    if not cupy.cuda.runtime.deviceCanAccessPeer(1, 0):
        pytest.skip("the devices are not peers")
    allocator.install(expandable=True)
    source = stamped(SIZE, 6)
    synchronize()
    with cupy.cuda.Device(1):
        assert stamp_of(copy(source, empty(SIZE))) == 6
        with pytest.warns(cupy._util.PerformanceWarning, match="Peer access"):
            source + 1
        synchronize()


@pytest.mark.sim
def test_emptying_the_cache_gives_back_the_addresses_too(sim):
    allocator.install(expandable=True)
    before = sim.calls.copy()
    empty(SIZE), empty(1)
    allocator.empty_cache()
    calls = sim.calls - before
    assert calls["cuMemAddressReserve"] == calls["cuMemAddressFree"] > 0
    assert calls["cuMemCreate"] == calls["cuMemRelease"] == stats().device_allocs


@pytest.mark.sim
def test_a_device_without_support_says_so(sim, monkeypatch):
    monkeypatch.setattr(sim.devices[0], "supports_vmm", False)
    allocator.install(expandable=True)
    with pytest.raises(RuntimeError, match="virtual memory, which device 0 does not support"):
        empty(1)


@pytest.mark.parametrize("size", [MiB // 2, 6 * MiB])
def test_a_capture_grows_once_beside_cache_that_no_fence_has_cleared(size):
    allocator.install(expandable=True, limit=256 * MiB)
    with new_stream() as owner:
        arrays = [empty(size) for _ in range(4)]
    with stalled(busy := new_stream()):
        stamp(arrays[0], 1, busy)
        del owner, arrays[1:]
        with allocator.capture():
            empty(2 * size)
        assert stats().reserved_bytes <= max(6 * size, 4 * MiB)


def test_a_request_that_fits_only_by_extending_a_busy_streams_cache_waits_for_it(install_on):
    install_on(100 * MiB, expandable=True)
    with new_stream() as owner:
        array = empty(64 * MiB)
    with stalled_for(owner, 0.05):
        stamp(array, 1, owner)
        del array
        assert stamp_of(stamped(70 * MiB, 2)) == 2
