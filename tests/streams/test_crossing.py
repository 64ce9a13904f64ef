"""An array that another stream still reads is overwritten only where CuPy's pool would do so."""

import cupy
import pytest
from cupy.cuda import runtime

import allocator
from tests.support import (
    KiB,
    MiB,
    copy,
    empty,
    in_thread,
    needs_two_devices,
    new_stream,
    stalled,
    stamp,
    stamp_of,
    stamped,
    stats,
    synchronize,
)


@pytest.fixture
def unseen():
    """The handle of another library's stream."""
    handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    yield handle
    runtime.streamDestroy(handle)


def read(address, target, handle):
    runtime.memcpyAsync(target.data.ptr, address, target.nbytes, runtime.memcpyDefault, handle)


def overwrite(*sizes):
    later = [empty(size) for size in sizes]
    for array in later:
        array.data.memset_async(9, array.nbytes)
    cupy.cuda.get_current_stream().synchronize()


@pytest.mark.parametrize("unit", [4 * KiB, MiB])
def test_neighbours_are_not_merged_for_a_larger_array(any_pool, unit):
    sources = [stamped(size * unit, 5) for size in (4, 4, 6, 6)]
    reader, targets = new_stream(), [empty(512) for _ in sources]
    synchronize()
    with stalled(reader):
        with reader:
            list(map(copy, sources, targets))
        sources.clear()
        overwrite(12 * unit, 8 * unit, 7 * unit)
    assert [stamp_of(target, reader) for target in targets] == [5] * 4


@pytest.mark.parametrize("size", [32 * KiB, 64 * MiB])
def test_a_larger_neighbour_serves_a_request_that_it_fits_by_itself(any_pool, size):
    source, neighbour = stamped(size, 5), empty(2 * size)
    reader, target = new_stream(), empty(512)
    synchronize()
    with stalled(reader):
        with reader:
            copy(source, target)
        del source, neighbour
        overwrite(2 * size)
    assert stamp_of(target, reader) == 5


@needs_two_devices
def test_the_current_stream_of_another_device_counts(any_pool):
    with cupy.cuda.Device(1):
        (reader := new_stream()).use()
        target, stall = empty(512), stalled(reader.ptr)
    source = stamped(64 * MiB, 5)
    synchronize()
    with stall:
        with cupy.cuda.Device(1):
            copy(source, target)
        del source
        overwrite(128 * MiB)
    with cupy.cuda.Device(1):
        assert stamp_of(target) == 5
        cupy.cuda.Stream.null.use()


def test_a_thread_that_never_allocates_may_read_on_the_legacy_stream(any_pool):
    target, other = empty(512), new_stream()
    with new_stream():
        overwrite(512, 2 * MiB)
        source = stamped(64 * MiB, 5)
        synchronize()
        with stalled(0):
            in_thread(copy, source, target)
            del source
            with other:
                overwrite(64 * MiB)
    assert stamp_of(target) == 5


def test_they_merge_once_the_reader_is_done(any_pool):
    sources, reader, target = [stamped(4 * MiB, 5) for _ in range(2)], new_stream(), empty(512)
    with reader:
        copy(sources[0], target)
    sources.clear()
    synchronize()
    empty(8 * MiB)
    assert stats().reserved_bytes <= 10 * MiB


def test_its_own_stream_reuses_it_for_an_array_that_it_fits(any_pool):
    reader, target = new_stream(), empty(512)
    with stalled(reader):
        for _ in range(10):
            source = stamped(16 * MiB, 5)
            with reader:
                copy(source, target)
            del source
        assert stats().peak_reserved_bytes <= 18 * MiB


EXPORTS = {
    "array interface": lambda array, _: array.__cuda_array_interface__,
    "DLPack": lambda array, handle: array.__dlpack__(stream=handle),
    "a view": lambda array, _: array[8:].__cuda_array_interface__,
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_an_exported_array_is_not_lent_moved_or_released(any_pool, unseen, export):
    source, target = stamped(64 * MiB, 5), empty(512)
    synchronize()
    with stalled(unseen):
        export(source, unseen)
        read(source.data.ptr, target, unseen)
        del source
        with new_stream():
            overwrite(64 * MiB, 64 * MiB)
        overwrite(100 * MiB)
    runtime.streamSynchronize(unseen)
    assert stamp_of(target) == 5
    allocator.empty_cache()
    assert stats().reserved_bytes == 2 * MiB


def test_work_through_a_handle_that_was_kept_still_counts(any_pool):
    reader = new_stream()
    handle, target = reader.ptr, empty(512)
    for _ in range(2):  # Fences find the reader idle.
        with new_stream():
            overwrite(16 * MiB)
    source = stamped(16 * MiB, 5)
    synchronize()
    with stalled(handle):
        read(source.data.ptr, target, handle)
        del source
        with new_stream():
            overwrite(16 * MiB, 16 * MiB)
    assert stamp_of(target, reader) == 5


def test_an_heir_waits_for_the_last_work_of_a_stream_that_has_ended(any_pool):
    target = empty(512)
    with new_stream() as first:
        stall = stalled(first.ptr)
        stall.__enter__()
        copy(stamped(16 * MiB, 5), target)
    del first
    with new_stream():
        assert stamp_of(stamp(empty(16 * MiB), 9)) == 9
    stall.__exit__(None, None, None)
    synchronize()
    assert stamp_of(target) == 5
