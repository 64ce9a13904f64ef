"""What debug mode finds, and what it says."""

import sys

import cupy
import numpy
import pytest

import allocator
from tests.debug.tools import damage, read, write
from tests.support import (
    MiB,
    empty,
    in_thread,
    in_threads,
    needs_two_devices,
    new_stream,
    stalled,
    stamp_of,
    stamped,
    stats,
    synchronize,
)

pytestmark = pytest.mark.usefixtures("debugged")


@pytest.mark.parametrize("size", [1, 511, 512, 1000, 3 * MiB + 1])
def test_one_byte_outside_the_requested_size(size):
    array = empty(size)
    assert array.data.mem.size == size
    assert array.data.ptr % 256 == 0
    write(array.data.ptr, size)
    allocator.verify()
    for offset, words in (size, "0 bytes after the end"), (-1, "1 byte before the start"):
        write(array.data.ptr + offset)
        error = damage()
        assert (error.offset, error.written, error.size) == (offset, b"\7", size)
        assert words in str(error)


def test_the_error_names_both_lines_without_history():
    array, line = cupy.empty(100, "uint8"), sys._getframe().f_lineno
    address = array.data.ptr
    del array
    write(address + 40, 20)
    error = damage()
    assert f"allocated at {__file__}:{line} " in str(error)
    assert f"freed at {__file__}:{line + 2} " in str(error)
    assert "wrote 20 bytes (07 07" in str(error)
    assert "40 bytes into a freed array of 100 bytes" in str(error)


def test_new_and_freed_memory_reads_as_nan():
    for _ in range(2):
        array = cupy.empty(100, "float32")
        assert numpy.isnan(array.get()).all()
        write(address := array.data.ptr, 400)
        del array
        assert read(address, 400) == {0xFF}
        allocator.empty_cache()


def test_a_late_write_on_its_own_busy_stream():
    with new_stream() as stream, stalled(stream):
        address = stamped(1000, 1).data.ptr
        write(address + 5)
    assert damage().offset == 5


@pytest.mark.parametrize("queued", ["before the free", "after the free"])
def test_a_write_that_is_still_queued_on_an_unrecorded_stream(queued):
    with stalled(side := new_stream()):
        array = empty(1000)
        address = array.data.ptr
        if queued == "before the free":
            write(address, stream=side)
        del array
        if queued == "after the free":
            write(address, stream=side)
        empty(1000)
    assert damage().address == address


def test_a_late_write_on_a_busy_stream_that_the_array_has_crossed_to():
    side, array = new_stream(), empty(1000)
    address = array.data.ptr
    with stalled(side):
        with side:
            write(address, 1000)
        del array
        write(address + 9, stream=side)
    assert damage().offset == 9


def test_a_free_never_raises_and_a_later_allocation_does():
    array = empty(1000)
    write(array.data.ptr + 1000)
    del array
    allocator.empty_cache()
    with pytest.raises(allocator.CorruptionError, match="after the end"):
        empty(1)
    assert stats().allocations == 0


@pytest.mark.sim
def test_an_array_is_checked_as_it_leaves_the_quarantine():
    write(empty(1000).data.ptr)
    synchronize()
    with pytest.raises(allocator.CorruptionError, match="freed array"):
        [empty(1).size for _ in range(2100)]


def test_all_damage_is_reported_once():
    arrays = [empty(10) for _ in range(12)]
    for array in arrays:
        write(array.data.ptr + 10)
    notes = damage().__notes__
    assert len(notes) == 10
    assert "2 more places" in notes[-1]


def test_a_named_pool_and_another_thread():
    def overrun():
        with allocator.mempool("work"), new_stream():
            write(empty(64).data.ptr - 3)

    in_thread(overrun)
    assert (damage().pool, stats("work").allocations) == ("work", 0)
    with pytest.raises(ValueError, match="all pools or to none"):
        allocator.mempool("other", debug=False)


@needs_two_devices
def test_another_device():
    with cupy.cuda.Device(1):
        array = empty(64)
        write(array.data.ptr + 64)
    del array
    assert damage().device == 1


def test_threads_at_once():
    def work(index, barrier):
        with new_stream():
            for size in range(1, 4000, 200):
                assert stamp_of(stamped(size, index)) == index
                if size % 1000 == 1:
                    allocator.verify()

    in_threads(3, work)


@pytest.mark.parametrize("keep", [True, False])
def test_before_and_after_a_pause(keep):
    with allocator.mempool("model", expandable=True) as pool:
        kept, dropped, _ = stamped(1000, 3), empty(1000), empty(4 * MiB).size
    write(kept.data.ptr - 1)
    pool.pause(keep)
    del dropped
    assert damage().offset == -1
    assert stats().reserved_bytes == 0
    pool.resume()
    allocator.verify()
    assert not keep or stamp_of(kept) == 3
    write(kept.data.ptr + 1000)
    assert damage().offset == 1000


def test_after_uninstall():
    array = empty(1000)
    allocator.uninstall()
    write(array.data.ptr + 1000)
    del array
    assert damage().offset == 1000
