"""Virtual memory management."""

import cupy
import pytest
from cuda.bindings import driver
from cupy.cuda import runtime

from tests.sim.helpers import GiB, MiB, faults, ok, peek, read, violates

pytestmark = pytest.mark.sim

PAGE = 2 * MiB
RESERVED = 32 * GiB
INVALID = 1


def properties(device=0):
    result = driver.CUmemAllocationProp()
    result.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    result.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    result.location.id = device
    return result


def set_access(address, size, device=0, flags=3):
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = device
    access.flags = driver.CUmemAccess_flags(flags)
    return driver.cuMemSetAccess(address, size, [access], 1)


def back(address, size=PAGE, accessible=True):
    """Map new memory, which goes back when it is unmapped."""
    handle = ok(driver.cuMemCreate(size, properties(), 0))
    ok(driver.cuMemMap(address, size, 0, handle, 0))
    ok(driver.cuMemRelease(handle))
    if accessible:
        ok(set_access(address, size))


@pytest.fixture
def base(sim):
    """A reservation four times the size of the device, which the test must leave unmapped."""
    runtime.setDevice(0)
    before = sim.used_bytes
    address = int(ok(driver.cuMemAddressReserve(RESERVED, 0, 0, 0)))
    yield address
    ok(driver.cuMemAddressFree(address, RESERVED))
    assert sim.used_bytes == before


def test_support_can_be_switched_off(sim, monkeypatch):
    attribute = driver.CUdevice_attribute(102)
    minimum = driver.CUmemAllocationGranularity_flags(0)
    monkeypatch.setattr(sim.devices[1], "supports_vmm", False)
    assert [driver.cuDeviceGetAttribute(attribute, i)[1] for i in (0, 1)] == [1, 0]
    assert ok(driver.cuMemGetAllocationGranularity(properties(0), minimum)) == PAGE
    assert driver.cuMemCreate(PAGE, properties(1), 0)[0] == 801


def test_memory_goes_back_once_unmapped_and_released(sim, base):
    before = sim.used_bytes
    back(base, 3 * PAGE)
    assert sim.used_bytes == before + 3 * PAGE
    assert driver.cuMemCreate(8 * GiB, properties(), 0)[0] == 2
    ok(driver.cuMemUnmap(base, 3 * PAGE))
    assert sim.used_bytes == before


def test_contents_follow_a_handle_but_access_does_not(sim, base):
    handle, far = ok(driver.cuMemCreate(PAGE, properties(), 0)), base + RESERVED - PAGE
    ok(driver.cuMemMap(base, PAGE, 0, handle, 0))
    ok(set_access(base, PAGE))
    assert read(base) != {0}
    runtime.memset(base, 7, PAGE)
    runtime.deviceSynchronize()
    ok(driver.cuMemUnmap(base, PAGE))
    ok(driver.cuMemMap(far, PAGE, 0, handle, 0))
    with faults(sim, "cuMemSetAccess"):
        read(far)
    ok(set_access(far, PAGE))
    assert read(far) == peek(far) == {7}
    with faults(sim, "unmapped"):
        read(base)
    ok(driver.cuMemUnmap(far, PAGE))
    ok(driver.cuMemRelease(handle))


def test_work_spans_adjacent_mappings_but_not_a_gap(sim, base):
    for page in (0, 1, 3):
        back(base + page * PAGE)
    runtime.memset(base + PAGE - 16, 5, 32)
    runtime.memset(base + PAGE - 8, 0, 16)
    assert read(base + PAGE - 8) == {0}
    assert read(base + PAGE - 16, 8) == read(base + PAGE + 8, 8) == {5}
    assert set_access(base, 4 * PAGE)[0] == INVALID
    memory = cupy.cuda.UnownedMemory(base, 4 * PAGE, None, 0)
    cupy.ndarray(4 * PAGE, "u1", cupy.cuda.MemoryPointer(memory, 0)).fill(1)
    with faults(sim, f"{base + 2 * PAGE:#x} is freed, unmapped"):
        runtime.deviceSynchronize()
    for page in (0, 1, 3):
        ok(driver.cuMemUnmap(base + page * PAGE, PAGE))


def test_a_peer_needs_access_of_its_own(sim, base):
    back(base)
    with cupy.cuda.Device(1):
        runtime._deviceEnsurePeerAccess(0)
        with faults(sim, "device 1"):
            read(base)
        ok(set_access(base, PAGE, device=1, flags=1))
        assert read(base) == peek(base)
        runtime.memset(base, 1, 16)
        with faults(sim, "device 1"):
            runtime.deviceSynchronize()
    ok(driver.cuMemUnmap(base, PAGE))


def test_bad_ranges_are_refused(base):
    handle = ok(driver.cuMemCreate(2 * PAGE, properties(), 0))
    ok(driver.cuMemMap(base + PAGE, 2 * PAGE, 0, handle, 0))
    results = {
        "odd size": driver.cuMemCreate(MiB, properties(), 0),
        "odd reservation": driver.cuMemAddressReserve(100, 0, 0, 0),
        "odd address": driver.cuMemMap(base + 9 * MiB, PAGE, 0, handle, 0),
        "offset": driver.cuMemMap(base + 4 * PAGE, PAGE, PAGE, handle, 0),
        "overlap": driver.cuMemMap(base, 2 * PAGE, 0, handle, 0),
        "past the end": driver.cuMemMap(base + RESERVED - PAGE, 2 * PAGE, 0, handle, 0),
        "partial unmap": driver.cuMemUnmap(base + PAGE, PAGE),
        "nothing mapped": driver.cuMemUnmap(base, PAGE),
        "still mapped": driver.cuMemAddressFree(base, RESERVED),
        "cudaFree": driver.cuMemFree(base + PAGE),
    }
    assert {name: result[0] for name, result in results.items()} == dict.fromkeys(results, INVALID)
    ok(driver.cuMemUnmap(base + PAGE, 2 * PAGE))
    ok(driver.cuMemRelease(handle))
    assert driver.cuMemAddressFree(base, RESERVED - PAGE)[0] == INVALID


def test_a_strict_unmap_does_not_wait(sim, base):
    back(base)
    runtime.memset(base, 1, 16)
    with violates(sim, "still queued"):
        driver.cuMemUnmap(base, PAGE)
    with faults(sim, "unmapped"):
        runtime.deviceSynchronize()


def test_a_strict_unmap_takes_one_mapping_and_no_capture(sim, base, new):
    for page in range(3):
        back(base + page * PAGE)
    with violates(sim, "2 mappings"):
        driver.cuMemUnmap(base, 2 * PAGE)
    runtime.streamBeginCapture(stream := new.stream())
    with violates(sim, "during a capture"):
        driver.cuMemUnmap(base + 2 * PAGE, PAGE)
    new.end_capture(stream)
