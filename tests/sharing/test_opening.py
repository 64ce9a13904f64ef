"""What a reader gets, and when."""

import pickle
import re

import cupy
import numpy
import pytest

import allocator
import allocator.sim
from tests.peers import PeerError
from tests.support import (
    MiB,
    empty,
    eventually,
    needs_two_devices,
    new_stream,
    run_command,
    stalled,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

# Only a contiguous array can be read without a kernel.
READ = """
import numpy
y = handle.open()
host = numpy.empty(y.data.mem.size, "uint8")
runtime.memcpy(host.ctypes.data, y.data.mem.ptr, host.size, runtime.memcpyDeviceToHost)
result = numpy.ndarray(y.shape, y.dtype, host, y.data.ptr - y.data.mem.ptr, y.strides)
result = result.copy(), y.strides
"""


@pytest.mark.parametrize("dtype", ["bool", "float16", "complex128"])
def test_views_and_dtypes(any_pool, reader, dtype):
    neighbour, host = empty(512), (numpy.arange(600).reshape(20, 30) % 7).astype(dtype)
    array = cupy.asarray(host)
    for view in lambda a: a, lambda a: a.T, lambda a: a[15:2:-2, 3::4], lambda a: a[3, 4, ...]:
        found, strides = reader(READ, handle=allocator.share(view(array)))
        numpy.testing.assert_array_equal(found, view(host), strict=True)
        assert strides == view(array).strides
    del neighbour


def test_both_see_one_memory_across_many_pages(any_pool, reader):
    pieces = [empty(2 * MiB) for _ in range(40 * 8)]
    del pieces
    array = stamped(600 * MiB, 1)
    assert reader("stamp_of(y := handle.open())", handle=allocator.share(array)) == 1
    assert reader("stamp_of(stamp(handle.open(), 2)), stamp_of(y)") == (2, 2)
    assert stamp_of(array) == 2


@pytest.mark.parametrize("kind", ["current", "own", "ended", "recorded"])
@pytest.mark.sim
def test_the_reader_follows_work_in_flight_and_the_owner_waits_for_none(
    any_pool, reader, sim, kind
):
    stream, unrelated = new_stream(), new_stream()
    with stream if kind in ("own", "ended") else cupy.cuda.Stream.null:
        array = stamped(4 * MiB, 1)
    synchronize()
    with stalled(unrelated):
        with stalled(stream):
            with stream:
                stamp(array, 2)
            if kind == "recorded":
                allocator.record_stream(array, stream)
            if kind == "ended":
                del stream
            waits = sim.waits
            with stream if kind == "current" else new_stream():
                handle = allocator.share(array)
            reader(
                "with (s := new_stream()): z = copy(handle.open(), empty(4 * MiB))", handle=handle
            )
            assert sim.waits == waits
            assert not reader("any(s.done for _ in range(5))")
        assert reader("stamp_of(z, s)") == 2


@needs_two_devices
def test_an_array_stays_on_its_device(any_pool, reader):
    with cupy.cuda.Device(1):
        array = stamped(MiB, 4)
    handle = allocator.share(array)
    assert (stats(device=0).shared_bytes, stats(device=1).shared_bytes) == (0, MiB)
    assert reader("(y := handle.open()).device.id, stamp_of(y)", handle=handle) == (1, 4)


def test_it_opens_in_its_own_process(any_pool):
    stream = new_stream()
    with stream, stalled(stream):
        handle = pickle.loads(pickle.dumps(allocator.share(stamped(MiB, 3))))
    opened = handle.open()
    del handle
    assert (stamp_of(opened), stats().shared_bytes) == (3, MiB)
    del opened
    assert stats().shared_bytes == stats().allocated_bytes == 0


def test_an_array_with_no_elements_holds_nothing(pool, reader):
    handle = allocator.share(cupy.empty((4, 5), "int16")[:0])
    assert stats().allocated_bytes == 0
    assert reader("(y := handle.open()).shape, y.dtype", handle=handle) == ((0, 5), "int16")


def test_memory_that_comes_back_at_the_same_address_is_the_new_memory(any_pool, reader):
    for value in range(1, 4):
        handle = allocator.share(stamped(8 * MiB, value))
        assert reader("stamp_of(globals().pop('handle').open())", handle=handle) == value
        del handle
        assert eventually(lambda: not stats().allocated_bytes)
        allocator.empty_cache()
        assert stats().reserved_bytes == 0


def test_what_cannot_be_shared(cupys_pool):
    allocator.install()
    with pytest.raises(TypeError, match=r"not a numpy\.ndarray"):
        allocator.share(numpy.ones(3))
    for malloc, message in [
        (cupys_pool.malloc, "not device memory from this allocator"),
        (cupy.cuda.malloc_managed, "managed memory"),
        (allocator.CachingPool(cupy.cuda.malloc_managed).malloc, "managed memory"),
        (allocator.CachingPool(cupys_pool.malloc).malloc, "backing|from this allocator"),
    ]:
        with pytest.raises(ValueError, match=message):
            allocator.share(cupy.ndarray(8, "uint8", malloc(8)))
    with pytest.raises(ValueError, match="pass on its handle"):
        allocator.share(allocator.share(empty(8)).open())
    assert stats().shared_bytes == 0


def test_a_capture_refuses_both_and_survives(pool, reader):
    array = stamped(MiB, 1)
    handle = allocator.share(array)
    with allocator.capture() as graph:
        stamp(array, 2)
        for refused in handle.open, lambda: allocator.share(array):
            with pytest.raises(RuntimeError, match="capture"):
                refused()
        assert reader("handle.open().size", handle=handle) == MiB
    graph.launch()
    assert stamp_of(array) == 2
    reader("(s := new_stream()).begin_capture()")
    with pytest.raises(PeerError, match="during a capture"):
        reader("with s: handle.open()")
    reader("graph = s.end_capture()")


def test_a_pool_is_not_both_paused_and_shared(pool):
    with allocator.mempool("a", expandable=True) as named:
        array = stamped(MiB, 1)
    handle = allocator.share(array)
    assert (stats("a").shared_bytes, stats("default").shared_bytes) == (MiB, 0)
    with pytest.raises(RuntimeError, match=r"1\.00 MiB of it is shared"):
        named.pause()
    del handle
    named.pause()
    with pytest.raises(RuntimeError, match="is paused"):
        allocator.share(array)
    named.resume()
    assert stamp_of(allocator.share(array).open()) == 1


def test_the_example_and_the_benchmark():
    simulate = ["--sim", "8GiB"] * bool(allocator.sim.current())
    result = run_command("-m", "allocator", "run", *simulate, "examples/sharing.py")
    assert re.findall(r"batch of (\d)", result.stdout) == ["0", "1", "2"], result.stderr
    result = run_command("-m", "benchmarks.sharing", "--quick")
    assert len(re.findall(r"^\W*50\W+0\W", result.stdout, re.MULTILINE)) == 2, result.stderr
