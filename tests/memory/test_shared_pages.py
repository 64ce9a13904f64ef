"""Expandable pages, as NCCL, UCX and their registration caches see them."""

import os

import pytest

import allocator
from tests.internals import Skipped, driver, libraries, memory_checks, virtual
from tests.support import MiB, empty, new_stream, stalled, stamp_of, stamped, stats

cuda = libraries.bindings
FD, FABRIC = 1, 8


@pytest.fixture
def switch(sim, monkeypatch):
    """Sets the switches of a device that has made no page yet."""

    def set_switches(**switches):
        for name, value in switches.items():
            monkeypatch.setattr(sim.devices[0], name, value)

    virtual.page_kinds.cache_clear()
    yield set_switches
    virtual.page_kinds.cache_clear()


def handle_at(address):
    """None if nothing is mapped there."""
    status, handle = cuda.cuMemRetainAllocationHandle(address)
    if status:
        return None
    driver.call(cuda.cuMemRelease, handle)
    return int(handle)


def features_of(array):
    found = driver.call(cuda.cuMemGetAllocationPropertiesFromHandle, handle_at(array.data.ptr))
    return virtual.handle_types_of(found).value, found.allocFlags.gpuDirectRDMACapable


def test_an_arrays_page_can_be_exported():
    allocator.install(expandable=True)
    array = empty(4 * MiB)
    if not allocator.sim.current() and not features_of(array)[0] & FD:
        pytest.skip("the device exports no file descriptors")
    as_file = cuda.CUmemAllocationHandleType(FD)
    os.close(driver.call(cuda.cuMemExportToShareableHandle, handle_at(array.data.ptr), as_file, 0))


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ({}, (FD, True)),
        ({"supports_fabric": True}, (FD | FABRIC, True)),
        ({"supports_fabric": True, "permits_fabric": False}, (FD, True)),
        ({"supports_fabric": True, "permits_posix_fd": False}, (FABRIC, True)),
        ({"supports_posix_fd": False}, (0, True)),
        ({"permits_posix_fd": False}, (0, True)),
        ({"supports_rdma": False}, (FD, False)),
        ({"permits_rdma": False}, (FD, False)),
        ({"permits_rdma_access": False}, (FD, False)),
        ({"permits_posix_fd": False, "permits_rdma_access": False}, (0, False)),
    ],
)
def test_pages_get_all_that_the_device_allows(sim, switch, install_on, switches, expected):
    switch(**switches)
    used = sim.used_bytes
    install_on(64 * MiB, expandable=True)
    first = stamped(48 * MiB, 1)
    assert sim.used_bytes - used == stats().reserved_bytes
    creates = sim.calls["cuMemCreate"]
    second = stamped(2 * MiB, 2)
    assert sim.calls["cuMemCreate"] == creates + 1
    assert (features_of(first), features_of(second)) == (expected, expected)
    assert (stamp_of(first), stamp_of(second), stats().retries) == (1, 2, 0)


def test_a_refusal_during_a_capture_spares_it(switch):
    switch(permits_rdma_access=False)
    allocator.install(expandable=True)
    with allocator.capture() as graph:
        array = stamped(4 * MiB, 3)
    graph.launch()
    assert stamp_of(array) == 3


def test_neither_running_out_nor_a_later_error_costs_a_feature(sim, switch):
    allocator.install(expandable=True)
    with sim.fail("cuMemCreate", 2), sim.fail("cuMemSetAccess", 600, times=6):
        first = empty(4 * MiB)
    with sim.fail("cuMemCreate", 800), pytest.raises(RuntimeError, match="NotPermitted"):
        empty(4 * MiB)
    assert features_of(first) == features_of(empty(4 * MiB)) == (FD, True)


def test_a_driver_that_knows_no_fabric_attribute_gives_the_rest(sim, switch):
    switch(supports_fabric=True)
    driver.start()
    with sim.fail("cuDeviceGetAttribute", 1, after=1):
        virtual.page_kinds(0)
    allocator.install(expandable=True)
    assert features_of(empty(1)) == (FD, True)


def test_an_old_address_names_the_same_memory_until_it_is_unmapped():
    allocator.install(expandable=True)
    with new_stream() as stream:
        arrays = [empty(16 * MiB) for _ in range(4)]
        registered = {array.data.ptr: handle_at(array.data.ptr) for array in arrays[::2]}
        with stalled(stream):
            stamped(1, 0)
            del arrays[::2]
            moved = empty(32 * MiB)
            assert handle_at(moved.data.ptr) in registered.values()
            assert empty(16 * MiB).data.ptr not in registered
            assert {address: handle_at(address) for address in registered} == registered
    allocator.empty_cache()
    assert list(map(handle_at, registered)) == [None, None]


@pytest.mark.parametrize(
    ("refused", "check"),
    [
        ("permits_posix_fd", memory_checks.pages_can_be_exported),
        ("permits_rdma_access", memory_checks.pages_are_capable_of_RDMA),
    ],
)
def test_the_doctor_names_what_was_refused(switch, refused, check):
    switch(**{refused: False})
    driver.start()
    with pytest.raises(Skipped, match="the device"):
        check()
