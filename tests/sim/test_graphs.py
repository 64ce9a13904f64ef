"""Launching graphs, and the life of their user objects."""

import contextlib
import ctypes

import cupy
import pytest
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.sim import SimulatorError
from tests.sim.helpers import fails_with, faults, ok, peek, read, violates

pytestmark = pytest.mark.sim

NO_DESTRUCTOR_SYNC = MOVE = 1


class UserObject:
    def __init__(self, also=lambda: None):
        self.destroyed = []

        def destroy(pointer):
            self.destroyed.append(pointer)
            also()

        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy)
        destructor = driver.CUhostFn(ctypes.cast(self._callback, ctypes.c_void_p).value)
        self.handle = ok(driver.cuUserObjectCreate(42, destructor, 1, NO_DESTRUCTOR_SYNC))

    def give_to_capture(self, stream):
        graph = ok(driver.cuStreamGetCaptureInfo(stream))[2]
        ok(driver.cuGraphRetainUserObject(graph, self.handle, 1, MOVE))


def fill_graph(new, pointer, value):
    stream = new.stream()
    runtime.streamBeginCapture(stream)
    runtime.memsetAsync(pointer, value, 16, stream)
    return new.end_capture(stream)


def test_launches_of_one_graph_are_ordered_but_not_those_of_two(new):
    pointer = new.memory()
    ones, twos = fill_graph(new, pointer, 1), fill_graph(new, pointer, 2)
    first, second = new.stream(), new.stream()
    runtime.graphLaunch(ones, first)
    runtime.graphLaunch(twos, second)
    runtime.streamSynchronize(second)
    assert runtime.streamQuery(first) != 0
    runtime.graphLaunch(ones, second)
    runtime.streamSynchronize(second)
    assert runtime.streamQuery(first) == 0


def test_a_replay_after_a_free_faults_even_if_the_address_is_back(sim, new):
    pointer = runtime.malloc(16)
    graph = fill_graph(new, pointer, 1)
    runtime.free(pointer)
    assert new.memory() == pointer
    runtime.graphLaunch(graph, 0)
    with faults(sim, "freed since"):
        runtime.streamSynchronize(0)


def test_a_user_object_lives_through_the_graph_its_copies_and_their_launches(new):
    pointer, stream, watched = new.memory(), ok(driver.cuStreamCreate(1)), UserObject()
    ok(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode(0)))
    watched.give_to_capture(stream)
    runtime.memsetAsync(pointer, 1, 16, int(stream))
    graph = ok(driver.cuStreamEndCapture(stream))
    executable = ok(driver.cuGraphInstantiate(graph, 0))
    ok(driver.cuGraphDestroy(graph))
    ok(driver.cuGraphLaunch(executable, stream))
    ok(driver.cuGraphExecDestroy(executable))
    assert watched.destroyed == []
    ok(driver.cuStreamSynchronize(stream))
    assert (watched.destroyed, peek(pointer)) == ([42], {1})
    ok(driver.cuStreamDestroy(stream))


def test_a_failed_capture_releases_its_user_objects(new):
    stream, watched = new.stream(), UserObject()
    runtime.streamBeginCapture(stream)
    watched.give_to_capture(stream)
    runtime.streamQuery(stream)
    assert watched.destroyed == []
    with fails_with(901):
        runtime.streamEndCapture(stream)
    assert watched.destroyed == [42]


def test_user_objects_count_references(sim):
    watched = UserObject()
    ok(driver.cuUserObjectRetain(watched.handle, 2))
    ok(driver.cuUserObjectRelease(watched.handle, 2))
    with violates(sim, "twice"):
        driver.cuUserObjectRelease(watched.handle, 2)
    assert watched.destroyed == []
    ok(driver.cuUserObjectRelease(watched.handle, 1))
    assert watched.destroyed == [42]
    assert driver.cuUserObjectCreate(42, driver.CUhostFn(1), 1, 0)[0] == 1


def test_late_destructors_wait_for_a_drain(sim, monkeypatch):
    monkeypatch.setattr(sim, "late_destructors", True)
    watched = UserObject()
    ok(driver.cuUserObjectRelease(watched.handle, 1))
    runtime.deviceSynchronize()
    assert watched.destroyed == []
    sim.drain()
    assert watched.destroyed == [42]


def test_a_destructor_may_not_call_cuda(sim):
    def call_cuda():
        with contextlib.suppress(SimulatorError):
            runtime.streamIsCapturing(0)

    watched = UserObject(also=call_cuda)
    ok(driver.cuUserObjectRelease(watched.handle, 1))
    assert sim.violations.pop() == "cudaStreamIsCapturing called from a user object's destructor"


def test_cupys_graph_uploads_launches_and_prints(pool, tmp_path):
    with cupy.cuda.Stream() as stream:
        x = cupy.zeros(16, "u1")
        stream.begin_capture()
        x += 1
        x.data.memset_async(9, 16)
        graph = stream.end_capture()
        graph.upload()
        graph.launch()
        assert read(x.data.ptr, stream=stream.ptr) == {9}
    if not hasattr(runtime, "graphDebugDotPrint"):
        return  # CuPy 13 cannot print graphs
    runtime.graphDebugDotPrint(graph.graph, str(tmp_path / "graph.dot"), 0)
    dot = (tmp_path / "graph.dot").read_text()
    assert "kernel cupy_add" in dot
    assert "node0 -> node1" in dot
