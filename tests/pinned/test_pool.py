"""How much pinned memory is held, and how it is switched on, seen and given back."""

import gc
import sys
import warnings

import cupy
import cupyx
import numpy
import pytest
from cupy.cuda import runtime

import allocator
import allocator.sim
from tests.internals import backings
from tests.support import GiB, KiB, MiB, new_stream, run_command, run_on_device, stalled, stats

pinned = cupy.cuda.alloc_pinned_memory


def host():
    return stats(device="host")


@pytest.mark.parametrize(
    "size", [MiB + 1, 33 * MiB + 7, pytest.param(10 * GiB, marks=pytest.mark.sim)]
)
def test_a_large_request_holds_its_own_size(size):
    allocator.install()
    pointer = pinned(size)
    assert size <= len(memoryview(pointer)) == host().reserved_bytes < size + 512
    assert (host().requested_bytes, stats().reserved_bytes) == (size, 0)
    assert runtime.pointerGetAttributes(pointer.ptr + size - 1).type == runtime.memoryTypeHost


def test_creeping_sizes_hold_little_more_than_the_last_and_are_seldom_pinned():
    allocator.install()
    for size in range(8 * MiB, 16 * MiB, 32 * KiB):
        pinned(size)
        assert host().reserved_bytes <= 1.05 * size
    assert host().device_allocs <= 19


def test_a_program_that_repeats_itself_stops_pinning():
    allocator.install()

    def one_pass():
        for sizes in (3, 5), (20,), (2, 2, 9), (0.001, 7):
            live = [pinned(int(size * MiB)) for size in sizes]
            del live
        return host().device_allocs

    assert one_pass() == one_pass() == one_pass()
    assert host().reserved_bytes <= 23 * MiB


def test_a_small_array_does_not_pin_a_huge_segment():
    allocator.install()
    pinned(128 * MiB)
    live = pinned(2 * MiB), pinned(128 * MiB)
    assert host().reserved_bytes == sum(pointer.size() for pointer in live)


def test_no_bytes_and_bad_sizes():
    allocator.install()
    assert cupyx.empty_pinned(0).size == host().reserved_bytes == 0
    with pytest.raises(ValueError, match="negative"):
        cupy.get_default_pinned_memory_pool().malloc(-1)
    with pytest.raises(runtime.CUDARuntimeError, match="the host has no more"):
        pinned(2**63)


def test_the_limit_counts_what_is_held_and_cache_makes_way():
    allocator.install(pinned_limit="10MiB")
    first, second = pinned(4 * MiB), pinned(6 * MiB)
    with pytest.raises(runtime.CUDARuntimeError, match=r"pinned_limit is 10\.00 MiB") as caught:
        pinned(1)
    assert (caught.value.status, host().ooms) == (2, 1)
    del first
    small = pinned(1)
    del second, small
    pinned(10 * MiB)
    assert host().peak_reserved_bytes == 10 * MiB


def test_a_limit_below_a_segment():
    allocator.install(pinned_limit=4096)
    pinned(1000), pinned(3000)
    assert host().reserved_bytes == 4096


@pytest.mark.parametrize("cause", ["limit", pytest.param("host", marks=pytest.mark.sim)])
def test_asarray_falls_back_to_an_unstaged_copy(cause):
    allocator.install(pinned_limit=MiB * (cause == "limit"))
    if cause == "host":
        allocator.sim.current().fail("cudaHostAlloc", times=100)
    data = numpy.arange(MiB)
    with pytest.warns(cupy._util.PerformanceWarning, match=f"synchronous transfer.*{cause}"):
        array = cupy.asarray(data)
    assert (array.get() == data).all()


def test_a_failure_holds_none_of_its_callers_arrays():
    allocator.install(pinned_limit=1)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            (lambda kept: cupy.asarray(numpy.ones(9)))(cupy.empty(9))
        assert stats().allocations == 0
    finally:
        gc.enable()


def test_another_error_is_not_taken_for_lack_of_memory(sim):
    allocator.install()
    with sim.fail("cudaHostAlloc", 1), pytest.raises(runtime.CUDARuntimeError, match="Invalid"):
        cupy.asarray(numpy.arange(9))


def test_when_the_host_runs_out_cache_makes_way(sim):
    allocator.install()
    pinned(2 * MiB), pinned(2 * MiB), pinned(2 * MiB)
    with sim.fail("cudaHostAlloc", times=2):
        pinned(3 * MiB)
    assert (host().device_frees, host().segments) == (3, 1)


def test_nothing_goes_back_while_a_stream_is_busy(sim):
    allocator.install(pinned_limit=12 * MiB)
    array, side = cupy.empty(1), new_stream()
    pinned(2 * MiB), pinned(2 * MiB)
    pinned(2 * MiB)
    frees = sim.calls["cudaFreeHost"]
    with stalled(side), warnings.catch_warnings(record=True, action="always") as fallbacks:
        array.data.memset_async(0, 8, side)
        for size in 3, 4, 5:
            cupy.asarray(numpy.zeros(size * MiB, "uint8"), blocking=True)
    assert (sim.calls["cudaFreeHost"], len(fallbacks)) == (frees, 1)
    sim.drain()
    cupy.asarray(numpy.zeros(12 * MiB, "uint8"))
    assert host().reserved_bytes == 12 * MiB


@pytest.mark.parametrize(
    "release",
    [allocator.empty_cache, lambda: cupy.get_default_pinned_memory_pool().free_all_blocks()],
)
def test_emptying_releases_all_but_the_live_arrays_and_cupys_old_cache(release):
    cupys = cupy.get_default_pinned_memory_pool()
    pinned(MiB)
    allocator.install()
    live = pinned(3 * MiB)
    pinned(4 * MiB)
    cupy.asarray(numpy.zeros(5 * MiB, "uint8"))
    release()
    assert (host().reserved_bytes, cupys.n_free_blocks()) == (live.size(), 0)


def test_and_an_array_that_only_its_upload_still_keeps():
    allocator.install()
    cupy.asarray(cupyx.zeros_pinned(MiB))
    allocator.empty_cache()
    assert host().reserved_bytes == 0


def test_but_not_in_a_pool_or_a_capture():
    allocator.install()
    pinned(3 * MiB)
    for context in allocator.mempool("a"), allocator.capture():
        with context:
            allocator.empty_cache()
        assert host().reserved_bytes == 3 * MiB


def test_uninstalling_restores_cupys_pool_and_spares_live_arrays(sim):
    cupys = cupy.get_default_pinned_memory_pool()
    cupys.free_all_blocks()
    before = sim.calls.copy()
    allocator.install()
    live = cupyx.zeros_pinned(MiB)
    pinned(3 * MiB)
    allocator.uninstall()
    assert (sim.calls - before)["cudaFreeHost"] == 1
    assert cupy.get_default_pinned_memory_pool() is cupys
    assert pinned(3 * MiB).size() == 4 * MiB
    assert not cupy.asarray(live).get().any()
    del live
    cupys.free_all_blocks()
    allocator.empty_cache()
    assert (sim.calls - before)["cudaFreeHost"] == (sim.calls - before)["cudaHostAlloc"] == 3


def test_stats_the_summary_and_snapshots():
    allocator.install()
    assert "Host" not in allocator.memory_summary()
    allocator.record_history()
    live = pinned(3 * MiB)
    pinned(5 * MiB)
    assert (host().allocated_bytes, host().pending_bytes) == (live.size(), 5 * MiB)
    assert (host().peak_allocated_bytes, host().misses) == (8 * MiB, 2)
    allocator.reset_peak_memory_stats(device="host")
    assert host().peak_allocated_bytes == 3 * MiB
    table = allocator.memory_summary("host")
    assert table.split("\n")[3].split()[:3] == ["pinned", "3.00", "MiB"]
    assert allocator.memory_summary().startswith("Device 0")
    assert allocator.memory_summary().endswith(table)
    snapshot = allocator.memory_snapshot()
    assert not any([snapshot["segments"], *snapshot["device_traces"]])
    with pytest.raises(ValueError, match="no host memory"):
        stats("default", "host")


def test_it_can_be_turned_off():
    allocator.install(pinned=False)
    assert pinned(3 * MiB).size() == 4 * MiB
    assert "Host" not in allocator.memory_summary()
    with pytest.raises(RuntimeError, match="pinned=False turned off"):
        host()
    with pytest.raises(ValueError, match="pinned=False, not True"):
        allocator.install(pinned=True)


def test_misplaced_options_change_nothing():
    with pytest.raises(ValueError, match="pinned_limit must be a byte count"):
        allocator.install(pinned_limit="50%")
    with pytest.raises(ValueError, match=r"install\(\) only"):
        allocator.CachingPool(pinned=True)
    assert not allocator.is_installed()
    allocator.install()
    with pytest.raises(ValueError, match=r"install\(\) only"):
        allocator.mempool("a", pinned_limit=1)


def test_the_environment(monkeypatch):
    monkeypatch.setenv("CUPY_ALLOCATOR_CONF", "pinned:on,pinned_limit:4MiB")
    allocator.CachingPool()
    allocator.install(pinned=False)
    assert pinned(3 * MiB).size() == 4 * MiB
    allocator.uninstall()
    assert allocator.install() is allocator.install(pinned=True)
    with pytest.raises(runtime.CUDARuntimeError, match=r"4\.00 MiB"):
        pinned(5 * MiB)


def test_flags_and_a_programs_own_options(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import allocator, cupyx; allocator.install(pinned_limit='1GiB')\n"
        "kept = cupyx.empty_pinned(3 << 20, 'uint8')"
    )
    device = ["--sim", "1GiB"] * bool(allocator.sim.current())
    result = run_command("-m", "allocator", "run", *device, "--pinned", "--pinned-limit=1", program)
    assert result.returncode == 0, result.stderr
    assert "pinned   3.00 MiB" in result.stderr


def test_installing_starts_nothing_and_forks_and_exits_are_quiet(sim):
    code = """
        import os, cupyx, numpy
        allocator.install()
        allocator.memory_summary(), allocator.empty_cache(), allocator.uninstall()
        allocator.install()
        assert not sim.started
        with cupy.cuda.Stream():
            kept = [cupyx.empty_pinned(9), cupyx.empty_pinned(9), cupy.asarray(numpy.ones(9))]
            if not os.fork():
                kept.clear(), allocator.empty_cache(), allocator.uninstall()
                os._exit(0)
        print(os.wait()[1])
    """
    assert run_on_device(code, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"}) == "0"


def test_memory_that_was_pinned_as_ctrl_c_arrived_goes_back(sim):
    def interrupt(frame, event, _):
        if sim.calls["cudaHostAlloc"] > before["cudaHostAlloc"] and is_in_backing(frame):
            raise KeyboardInterrupt

    def is_in_backing(frame):
        return frame.f_code is backings.pinned.__code__

    allocator.install()
    before = sim.calls.copy()
    sys.setprofile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        pinned(3 * MiB)
    assert ((sim.calls - before)["cudaFreeHost"], host().reserved_bytes) == (1, 0)
