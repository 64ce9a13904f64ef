"""CuPy runs on the simulator, and the simulator catches the known faults of CuPy's pool."""

import cupy
import numpy
import pytest
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.sim import SimulatorError
from tests.sim.helpers import MiB, faults, run_fresh

pytestmark = pytest.mark.sim


def filled(value):
    array = cupy.empty(MiB, "u1")
    array.data.memset_async(value, MiB)
    return array


def capture(stream, step):
    stream.begin_capture()
    step()
    return stream.end_capture()


def test_a_replayed_graph_overwrites_a_later_array(pool):
    with cupy.cuda.Stream() as stream:
        graph = capture(stream, lambda: filled(1))
        later = filled(7)
        graph.launch()
        assert set(later.get()) == {1}


@pytest.mark.parametrize("step", [lambda: filled(1), lambda: cupy.ones(MiB)])
def test_a_replay_after_free_all_blocks_faults(sim, pool, step):
    with cupy.cuda.Stream() as stream:
        graph = capture(stream, step)
        pool.free_all_blocks()
        graph.launch()
        with faults(sim, "freed"):
            stream.synchronize()


def test_a_reused_stream_handle_corrupts_data(pool):
    with cupy.cuda.Stream() as old:
        filled(1)
    handle = old.ptr
    del old
    with cupy.cuda.Stream() as stream:
        assert stream.ptr == handle
        later = filled(7)
        runtime.deviceSynchronize()
        assert set(later.get()) == {1}


def test_arrays_make_the_round_trip(pool):
    host = numpy.random.default_rng(1).random((30, 40))
    assert (cupy.asarray(host).get() == host).all()
    assert (cupy.from_dlpack(cupy.asarray(host)).get() == host).all()
    assert not cupy.zeros(100_000).get().any()


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x * 2,
        lambda x: x.sum(),
        lambda x: x.T[::-1].copy(),
        lambda x: cupy.ones(3),
        lambda x: cupy.arange(3),
        lambda x: cupy.concatenate([x] * 20),
        lambda x: cupy.ElementwiseKernel("T a", "T b", "b = a")(x),
        lambda x: cupy.RawKernel("not even C", "k")((1,), (32,), (x, x.data, 3)),
        lambda x: cupy.RawModule(code="", name_expressions=["k<1>"]).get_function("k<1>")(
            (1,), (1,), ()
        ),
    ],
)
def test_kernels_are_queued_and_not_executed(sim, pool, compute):
    x = cupy.zeros((4, 5))
    sim.drain()
    launches = sim.calls["cuLaunchKernel"]
    compute(x)
    assert sim.calls["cuLaunchKernel"] > launches
    assert not cupy.cuda.get_current_stream().done
    assert not x.get().any()


def test_kernels_need_no_toolkit_and_write_no_cache(tmp_path):
    code = """
        from cuda import pathfinder
        pathfinder.find_nvidia_header_directory = None
        print((cupy.ones(3) + 1).sum().shape)
    """
    env = {"CUPY_CACHE_DIR": str(tmp_path / "cache"), "CUDA_PATH": str(tmp_path)}
    assert run_fresh(code, env) == ["()"]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("mallocAsync", lambda x: runtime.mallocAsync(16, 0)),
        ("moduleGetGlobal", lambda x: cupy.RawModule(code="").get_global("g")),
        ("cusparse", lambda x: cupy.cuda.Device().cusparse_handle),
        ("XtPlanNd", lambda x: cupy.cuda.cufft.XtPlanNd()),
    ],
)
def test_what_is_not_modelled_says_so(pool, name, call):
    with pytest.raises(SimulatorError, match=name):
        call(cupy.zeros((4, 4)))


def test_a_driver_function_that_is_not_modelled_is_named(sim):
    with pytest.raises(RuntimeError, match="cuMemAllocHost"):
        driver.cuMemAllocHost(16)


def test_the_device_says_that_it_is_simulated(sim):
    properties = runtime.getDeviceProperties(1)
    assert properties["name"].startswith(b"Simulated")
    assert driver.cuDeviceGetName(64, 1)[1].startswith(properties["name"])
    assert properties["totalGlobalMem"] == driver.cuDeviceTotalMem(1)[1] == sim.devices[1].capacity
    assert cupy.cuda.Device().attributes["WarpSize"] == 32
    assert cupy.cuda.Device.from_pci_bus_id(cupy.cuda.Device(1).pci_bus_id).id == 1
