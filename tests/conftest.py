"""One suite for either device: a GPU where there is one, else the strict simulator."""

import gc
import os
import signal

import hypothesis
import pytest

import allocator
import allocator.sim
from tests.internals import (
    binding,
    device_name,
    device_pools,
    has_gpu,
    installed_or_none,
    pinned_pools,
)

SIMULATED_MEMORY = "8GiB"

for variable in "CUPY_ALLOCATOR_CONF", "CUPY_GPU_MEMORY_LIMIT":
    os.environ.pop(variable, None)
# A background job starts with SIGINT ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if not allocator.sim.current() and not has_gpu():
    allocator.sim.install(memory=SIMULATED_MEMORY, devices=2, strict=True)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--public-constructors",
        action="store_true",
        help="run as if CuPy's insides had changed, through its public interface",
    )


def pytest_configure(config):
    if config.getoption("public_constructors"):
        binding._capsules = lambda: (None, None, None)


def pytest_report_header(config):
    device = "the simulated device, strict" if allocator.sim.current() else device_name()
    path = "fast path" if binding.fast_path_is_on() else "CuPy's public constructors"
    return f"device: {device}; {path}"


def pytest_collection_modifyitems(items):
    absent = "gpu" if allocator.sim.current() else "sim"
    reason = {"gpu": "needs a real GPU", "sim": "needs the simulated device"}[absent]
    for item in items:
        if item.get_closest_marker(absent):
            item.add_marker(pytest.mark.skip(reason=reason))
    binding.bind()  # It looks for objects of CuPy's that freezing would hide.


def pytest_runtest_setup():
    """Recovery runs the collector, which need not walk the test modules every time."""
    if any(each is globals() for each in gc.get_objects()):  # A test may have undone it.
        gc.collect()
        gc.freeze()


@pytest.fixture
def sim():
    return allocator.sim.current() or pytest.skip("needs the simulated device")


@pytest.fixture(autouse=True)
def clean_device(request):
    """No test may break the CUDA contract, corrupt a heap, or leave memory behind."""
    import cupy  # which needs the device to have been chosen
    from cuda.bindings import driver

    from tests.support import eventually

    yield
    simulator = allocator.sim.current()
    if simulator:
        simulator.clear_errors()
        # An injected fault may have kept these from being restored.
        cupy.cuda.runtime.setDevice(0)
        driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode(0))
        simulator.late_destructors = simulator.duration = None
        simulator.drain()
        simulator.resize(SIMULATED_MEMORY)
    for each in *device_pools(), *pinned_pools:
        each.core.check()
    if device_pools() or installed_or_none():
        allocator.record_history(False)
        allocator.uninstall()
    gc.collect()  # Left in a cycle, a graph or a stream would call CUDA amid a later test's fault.
    allocator.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()  # Else it would be room for a later test.
    if simulator:
        violations, simulator.violations[:] = list(simulator.violations), []
        assert not violations
    if not request.session.testsfailed:  # A failure's traceback holds on to its arrays.
        assert eventually(lambda: allocator.empty_cache() or not (device_pools() or pinned_pools))


@pytest.fixture(params=[False, True], ids=["segments", "expandable"])
def expandable(request):
    return request.param


@pytest.fixture
def pool():
    return allocator.install()


@pytest.fixture
def any_pool(expandable):
    """The installed pool, with each backing in turn."""
    return allocator.install(expandable=expandable)


@pytest.fixture
def cupys_pool():
    """A new pool of CuPy's own, which never gives its memory back unasked."""
    import cupy

    pool = cupy.cuda.MemoryPool()
    yield pool
    cupy.cuda.runtime.deviceSynchronize()
    pool.free_all_blocks()


@pytest.fixture
def install_on():
    """Installs on a device of some size. On a GPU, a limit stands in for the size."""

    def install(size, **options):
        if simulator := allocator.sim.current():
            simulator.resize(simulator.devices[0].used_bytes + size)
            return allocator.install(**options)
        return allocator.install(**{"limit": size, **options})

    return install
