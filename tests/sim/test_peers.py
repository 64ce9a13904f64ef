"""Copies between devices, and the limits on peers."""

import cupy
import pytest
from cuda.bindings import driver
from cupy.cuda import runtime

from tests.sim.helpers import PAGE, back, copy, fails_with, ok, read, set_access

INVALID_VALUE, INVALID_DEVICE, UNSUPPORTED, TOO_MANY_PEERS = 1, 101, 217, 711


@pytest.fixture
def page(sim, base):
    back(base)
    yield base
    sim.drain()
    ok(driver.cuMemUnmap(base, PAGE))


@pytest.mark.parametrize("current", [0, 1])
def test_a_peer_copy_is_ordered_with_every_stream_of_both_devices(new, current):
    source, writer = new.memory(filled_with=1), new.stream()
    runtime.memsetAsync(source, 2, 16, writer)
    with cupy.cuda.Device(1):
        target, earlier, reader = new.memory(), new.stream(), new.stream()
        runtime.memsetAsync(target, 3, 16, earlier)
    with cupy.cuda.Device(current):
        runtime.memcpyPeer(target, 1, source, 0, 16)
    runtime.memsetAsync(source, 4, 16, writer)
    assert read(source, stream=writer) == {4}
    with cupy.cuda.Device(1):
        assert read(target, stream=reader) == read(target, stream=earlier) == {2}


def test_an_asynchronous_one_follows_only_its_stream(new):
    source, stream = new.memory(filled_with=1), new.stream()
    runtime.memsetAsync(source, 2, 16, new.stream())
    with cupy.cuda.Device(1):
        target = new.memory()
    runtime.memcpyPeerAsync(target, 1, source, 0, 16, stream)
    assert read(target, stream=stream) == {1}


def test_without_peer_access_mapped_memory_needs_a_peer_copy(sim, page, new, monkeypatch):
    monkeypatch.setattr(sim.devices[1], "supports_peer_access", False)
    monkeypatch.setattr(sim.devices[1], "peers", set())
    plain = new.memory(filled_with=1)
    runtime.memset(page, 2, 16)
    runtime.deviceSynchronize()
    assert (runtime.deviceCanAccessPeer(0, 1), runtime.deviceCanAccessPeer(1, 0)) == (0, 0)
    assert set_access(page, PAGE, device=1)[0] == INVALID_DEVICE
    with cupy.cuda.Device(1):
        with fails_with(UNSUPPORTED):
            runtime.deviceEnablePeerAccess(0)
        copy(there := new.memory(), plain, 0)
        assert read(there) == {1}
        for ends in (there, page), (page, there):
            with fails_with(INVALID_VALUE):
                copy(*ends, 0)
        runtime.memcpyPeerAsync(there, 1, page, 0, 16, 0)
        assert read(there) == {2}


def test_a_grant_counts_against_the_limit_on_peers(sim, page, monkeypatch):
    monkeypatch.setattr(sim.devices[1], "max_peers", 0)
    assert set_access(page, PAGE, device=1)[0] == TOO_MANY_PEERS
    sim.devices[1].max_peers = 1
    ok(set_access(page, PAGE, device=1))
