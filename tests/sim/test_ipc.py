"""Memory and events between two real processes."""

import os
from ctypes import string_at

import pytest
from cupy.cuda import runtime

import allocator
from allocator.sim import SimulatorError
from tests.internals import driver, libraries, virtual
from tests.peers import Peer, PeerError
from tests.support import MiB, new_stream, stamped

pytestmark = pytest.mark.sim
INTERPROCESS = runtime.eventInterprocess | runtime.eventDisableTiming
PRELUDE = "from ctypes import string_at; from tests.support import *"


@pytest.fixture(scope="module")
def peer():
    with Peer(PRELUDE) as peer:
        yield peer


@pytest.mark.parametrize("size", [300, 5000, 3 * MiB])
def test_an_allocation_is_opened_counted_and_goes_stale(peer, size):
    address, neighbour = runtime.malloc(size), runtime.malloc(size)
    for each, value in (address, 1), (neighbour, 2):
        runtime.memset(each, value, size)
    runtime.deviceSynchronize()
    handle, other = runtime.ipcGetMemHandle(address), runtime.ipcGetMemHandle(neighbour)
    assert len(handle) == 64
    assert handle == runtime.ipcGetMemHandle(address)
    for refused in (
        lambda: runtime.ipcGetMemHandle(address + 256),
        lambda: runtime.ipcOpenMemHandle(handle),
        lambda: runtime.ipcOpenMemHandle(bytes(64)),
    ):
        with pytest.raises(runtime.CUDARuntimeError):
            refused()
    peer("p, q, r = map(runtime.ipcOpenMemHandle, (h, h, o))", h=handle, o=other)
    assert peer("p == q, {*string_at(p, n)}, {*string_at(r, n)}", n=size) == (True, {1}, {2})
    with pytest.raises(PeerError, match="InvalidValue"):
        peer("runtime.free(p)")
    peer("for each in p, q, r: runtime.ipcCloseMemHandle(each)")
    runtime.free(address)
    assert runtime.malloc(size) == address
    assert runtime.ipcGetMemHandle(address) != handle
    with pytest.raises(PeerError, match="InvalidResourceHandle"):
        peer("runtime.ipcOpenMemHandle(h)")
    runtime.free(address)
    runtime.free(neighbour)


def test_freeing_what_another_process_has_open_is_a_violation(peer, sim):
    address = runtime.malloc(MiB)
    peer("p = runtime.ipcOpenMemHandle(h)", h=runtime.ipcGetMemHandle(address))
    with pytest.raises(SimulatorError, match="another process has open"):
        runtime.free(address)
    sim.violations.clear()
    peer("runtime.ipcCloseMemHandle(p)")


def test_an_event_is_recorded_and_awaited_on_either_side(peer, sim):
    with pytest.raises(runtime.CUDARuntimeError):
        runtime.eventCreateWithFlags(runtime.eventInterprocess)
    event, stream = runtime.eventCreateWithFlags(INTERPROCESS), new_stream()
    peer("e = runtime.ipcOpenEventHandle(h)", h=runtime.ipcGetEventHandle(event))
    with sim.hold(stream):
        runtime.eventRecord(event, stream.ptr)
        assert peer("{runtime.eventQuery(e) for _ in range(5)}") == {600}
    peer("runtime.eventSynchronize(e)")
    assert stream.done
    peer("hold = sim.hold(s := new_stream()); runtime.eventRecord(e, s.ptr)")
    assert {runtime.eventQuery(event) for _ in range(5)} == {600}
    peer("hold.release()")
    runtime.eventSynchronize(event)
    runtime.eventDestroy(event)
    with pytest.raises(PeerError, match="its exporter has destroyed"):
        peer("runtime.eventQuery(e)")


def test_waiting_for_a_process_that_died_faults(peer):
    with Peer(PRELUDE) as owner:
        owner("e = runtime.eventCreateWithFlags(6); sim.hold(0); runtime.eventRecord(e, 0)")
        handle = owner("runtime.ipcGetEventHandle(e)")
        peer("runtime.streamWaitEvent(0, runtime.ipcOpenEventHandle(h))", h=handle)
    with pytest.raises(PeerError, match="IllegalAddress"):
        peer("synchronize()")
    peer("sim.clear_errors()")


def test_an_exported_page_lives_while_its_descriptor_does(sim):
    allocator.install(expandable=True)
    array = stamped(2 * MiB, 7)
    with pytest.raises(runtime.CUDARuntimeError):
        runtime.ipcGetMemHandle(array.data.ptr)
    file = virtual.export_page(array.data.ptr)
    del array
    allocator.empty_cache()
    virtual.import_page(file, address := virtual.reserve_addresses(2 * MiB, 0), 2 * MiB)
    os.close(file)
    assert string_at(address, 4) == b"\7" * 4
    driver.call(libraries.bindings.cuMemUnmap, address, 2 * MiB)
    virtual.free_addresses(address, 2 * MiB)
