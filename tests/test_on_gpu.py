"""Real kernels and CUDA's libraries, compared with NumPy."""

import multiprocessing

import cupy
import numpy
import pytest
from cupy.cuda import runtime
from packaging.version import Version

import allocator
from tests.support import GiB, MiB, empty, eventually, new_stream, stats, synchronize

pytestmark = pytest.mark.gpu
close = numpy.testing.assert_allclose


@pytest.fixture
def rng():
    yield numpy.random.default_rng(0)
    cupy.fft.config.get_plan_cache().clear()


def test_kernels_sort_fft_and_products_over_many_sizes_and_streams(any_pool, rng):
    streams = [cupy.cuda.Stream.null, cupy.cuda.Stream(), new_stream()]
    for step in range(12):
        host = rng.random((int(rng.integers(10, 700)),) * 2)
        with streams[step % 3], allocator.mempool(f"pool {step % 2}"):
            x = cupy.asarray(host)
            close((cupy.exp(x) * 2 + x).sum(axis=0).get(), (numpy.exp(host) * 2 + host).sum(axis=0))
            close(cupy.sort(x.ravel()).get(), numpy.sort(host.ravel()))
            close(cupy.fft.fft(x).get(), numpy.fft.fft(host), atol=1e-9)
            close((x @ x.T).get(), host @ host.T)
        if step % 4 == 3:
            allocator.empty_cache()


def test_an_overlapping_operation_gets_its_protective_copy(pool):
    x = cupy.arange(1_000_000)
    x[1:] += x[:-1]
    close(x[1:].get(), 2 * numpy.arange(1, 1_000_000) - 1)


def test_a_graph_gives_the_same_answer_every_time(any_pool, rng):
    host = rng.random(1_000_000, "float32")
    x = cupy.asarray(host)
    2 * x  # compiles the kernel
    with allocator.capture() as graph:
        x = 2 * x
    for _ in range(2):
        graph.launch()
        close(x.get(), 2 * host)
        cupy.full(1_000_000, 7, "float32")


_SCALE = """
extern "C" __global__ void scale(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
"""


def _raw_kernel(x):
    y = cupy.empty_like(x)
    cupy.RawKernel(_SCALE, "scale")((1,), (x.size,), (x, y))
    return y


@pytest.mark.parametrize(
    ("on_device", "on_host"),
    [
        (lambda x: x * 2 + 1, None),
        (lambda x: x[::-1, 3:] * 2, None),
        (lambda x: x.sum(), None),
        (lambda x: x.sum(axis=0), None),
        (lambda x: x.copy(), None),
        (lambda x: cupy.concatenate([x, x]), lambda x: numpy.concatenate([x, x])),
        (lambda x: cupy.fft.fft(x), numpy.fft.fft),
        (_raw_kernel, lambda x: 2 * x),
    ],
)
def test_a_graph_keeps_an_input_that_goes_out_of_scope(any_pool, rng, on_device, on_host):
    def build():
        x = cupy.asarray(host)
        on_device(x)  # compiles the kernels
        with allocator.capture() as graph:
            return graph, on_device(x)

    host = rng.random((32, 32), "float32")
    graph, y = build()
    bystanders = [cupy.full_like(cupy.asarray(host), 7) for _ in range(20)]
    allocator.empty_cache()
    graph.launch()
    close(y.get(), (on_host or on_device)(host), rtol=1e-4, atol=1e-4)
    assert all(bool((array == 7).all()) for array in bystanders)


def test_a_captured_fft_survives_its_plan_cache(pool, rng):
    host = rng.random(100_003).astype("complex128")
    x = cupy.asarray(host)
    cupy.fft.fft(x)
    with allocator.capture() as graph:
        y = cupy.fft.fft(x)
    cupy.fft.config.get_plan_cache().clear()
    bystanders = [cupy.full(size, 7, "uint8") for size in (MiB, 4 * MiB, 8 * MiB, 16 * MiB)]
    graph.launch()
    close(y.get(), numpy.fft.fft(host), atol=1e-7)
    assert all(bool((array == 7).all()) for array in bystanders)


def test_a_plans_work_area_shows_as_live_until_the_cache_is_cleared(pool, rng):
    cupy.fft.fft(cupy.ones(100_003, "complex128"))
    allocator.empty_cache()
    assert stats().allocated_bytes > 0
    cupy.fft.config.get_plan_cache().clear()
    allocator.empty_cache()
    assert eventually(lambda: stats().reserved_bytes == 0)


@pytest.mark.skipif(Version(cupy.__version__) < Version("14.1"), reason="needs CuPy 14.1")
def test_a_sort_without_room_for_its_workspace_raises(pool, capfd):
    x = cupy.arange(8 * MiB, 0, -1, dtype="int64")
    pool.set_limit(2 * x.nbytes + 4 * MiB)
    with pytest.raises(MemoryError):
        cupy.sort(x)
    assert capfd.readouterr().err == ""
    pool.set_limit(0)
    assert int(cupy.sort(x)[0]) == 1


def test_libraries_work_after_a_large_array_is_dropped(rng):
    allocator.install(max_cache=GiB)
    kept = empty(400 * MiB)
    empty(runtime.memGetInfo()[0] // 2)
    assert stats().reserved_bytes <= kept.nbytes + GiB
    assert 0.4 < float(cupy.random.RandomState(0).rand(1000).mean()) < 0.6
    assert abs(complex(cupy.fft.fft(cupy.ones(9_999_991, "complex128"))[0]) - 9_999_991) < 1e-3


def _read_shared(handle, offset, size):
    base = runtime.ipcOpenMemHandle(handle)
    memory = cupy.cuda.UnownedMemory(base + offset, size, None)
    return cupy.ndarray(size, "uint8", cupy.cuda.MemoryPointer(memory, 0)).get().tolist()


def test_two_small_arrays_can_be_shared_by_base_and_offset(pool):
    arrays = [cupy.full(160, 1, "uint8"), cupy.full(72, 2, "uint8")]
    synchronize()
    bases = [array.data.mem.base_ptr for array in arrays]
    jobs = [
        (runtime.ipcGetMemHandle(base), array.data.ptr - base, array.size)
        for base, array in zip(bases, arrays, strict=True)
    ]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as workers:
        assert workers.starmap(_read_shared, jobs, chunksize=1) == [[1] * 160, [2] * 72]
