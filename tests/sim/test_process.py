"""What needs a process of its own: installing, starting, forking, exiting, the default mode."""

import textwrap

import pytest

import allocator.sim
from tests.sim.helpers import run_fresh
from tests.support import run_python

pytestmark = pytest.mark.sim


def test_importing_changes_nothing_and_installing_late_is_refused():
    code = """
        import sys
        before = set(sys.modules)
        import allocator.sim
        loaded = sys.modules.keys() - before
        print(allocator.sim.current(), [m for m in loaded if "cuda" in m or "cupy" in m])
        import cupy
        allocator.sim.install()
    """
    result = run_python(textwrap.dedent(code))
    assert result.stdout == "None []\n"
    assert "SimulatorError: call allocator.sim.install() before `import cupy`" in result.stderr


def test_a_second_install_is_refused(sim):
    with pytest.raises(allocator.sim.SimulatorError, match="already installed"):
        allocator.sim.install()
    assert allocator.sim.current() is sim


@pytest.mark.parametrize("options", [{"memory": "80%"}, {"devices": 0}, {"devices": 1.5}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        allocator.sim.install(**options)


def test_cuda_starts_lazily_and_contexts_appear_only_where_they_are_used():
    code = """
        from cuda.bindings import driver

        def contexts():
            return [device.has_context for device in sim.devices]

        assert driver.cuDriverGetVersion()[1] >= 13000
        assert driver.cuDeviceGetCount()[0] == 3
        assert not sim.started
        assert runtime.getDevice() == 0
        assert sim.started and contexts() == [False, False]
        assert driver.cuMemGetInfo()[0] == driver.cuCtxGetDevice()[0] == 201

        context = driver.cuDevicePrimaryCtxRetain(1)[1]
        driver.cuCtxPushCurrent(context)
        assert runtime.getDevice() == int(driver.cuCtxGetDevice()[1]) == 1
        assert int(driver.cuStreamGetCtx(0)[1]) == int(driver.cuCtxGetCurrent()[1]) == int(context)
        pointer = runtime.malloc(16)
        assert int(driver.cuCtxPopCurrent()[1]) == int(context)
        driver.cuDevicePrimaryCtxRelease(1)
        assert runtime.getDevice() == int(driver.cuCtxGetCurrent()[1]) == 0
        assert [driver.cuDevicePrimaryCtxGetState(i)[2] for i in (0, 1)] == [0, 1]

        runtime.free(pointer)  # on a thread that has chosen no device
        print(contexts())
    """
    assert run_fresh(code, devices=2) == ["[True,", "True]"]


def test_a_child_works_only_if_forked_before_the_start():
    code = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def in_child():
            if os.fork() == 0:
                sim.calls.clear()
                try:
                    print(cupy.zeros(1, int).get()[0], flush=True)
                except runtime.CUDARuntimeError as error:
                    print(error.status, sim.calls.total(), flush=True)
                os._exit(0)
            os.wait()

        in_child()
        runtime.getDevice()
        in_child()
    """
    assert run_fresh(code) == ["0", "3", "1"]


@pytest.mark.parametrize("strict", [True, False])
def test_exit_is_quiet_with_work_queued_and_daemons_running(strict):
    code = """
        import builtins, threading, time

        def churn():
            while True:
                cupy.cuda.Stream().record().synchronize()

        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = cupy.ones(10)
            stream.begin_capture()
            y = x + 1
            graph = stream.end_capture()
            graph.launch()
            raw = cupy.cuda.alloc(16)
            unpooled = cupy.cuda.Memory(16)
            runtime.memsetAsync(unpooled.ptr, 0, 16, stream.ptr)
        sim.hold(stream)
        builtins.survivors = [x, graph, cupy.cuda.Memory(16), cupy.cuda.Event()]
        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        time.sleep(0.05)
        print(sim.violations)
    """
    assert run_fresh(code, strict=strict) == ["[]"]


def test_by_default_the_device_is_as_lenient_as_hardware():
    code = """
        import ctypes

        doomed, other = runtime.malloc(4 << 20), runtime.malloc(16)
        assert doomed % 512 == 0
        stream = runtime.streamCreateWithFlags(1)
        runtime.memsetAsync(doomed, 1, 16, stream)
        runtime.memsetAsync(other, 1, 16, stream)
        runtime.free(doomed)
        assert ctypes.string_at(other, 1) == b"\\x01"

        runtime.streamBeginCapture(stream, runtime.streamCaptureModeGlobal)
        runtime.eventDestroy(runtime.eventCreate())
        runtime.streamEndCapture(stream)
        runtime.streamBeginCapture(stream)
        runtime.free(other)
        runtime.streamEndCapture(stream)
        assert sim.violations == []

        runtime.streamDestroy(stream)
        print(runtime.streamQuery(stream), len(sim.violations))
    """
    assert run_fresh(code) == ["400", "1"]
