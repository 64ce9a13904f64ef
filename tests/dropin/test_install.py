import gc
import importlib.resources

import cupy
import pytest

import allocator
from tests.support import (
    GiB,
    MiB,
    empty,
    new_stream,
    run_command,
    run_on_device,
    run_python,
    stamp_of,
    stamped,
    stats,
    synchronize,
)


@pytest.fixture
def old_pool():
    pool = cupy.get_default_memory_pool()
    synchronize()
    pool.free_all_blocks()
    yield pool
    pool.set_limit(0)
    synchronize()
    pool.free_all_blocks()


def test_importing_changes_nothing_and_needs_neither_cupy_nor_cuda():
    result = run_python("""
        import sys, allocator
        assert [name for name in sys.modules if name.startswith("allocator.")] == []
        from allocator import capture, install, memory_stats, mempool
        assert not allocator.is_installed() and allocator.pools() == {}
        allocator.empty_cache(), allocator.uninstall()
        print([name for name in ("cupy", "cuda.bindings", "numpy", "rich") if name in sys.modules])
    """)
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_every_public_name_exists_and_nothing_else_does():
    assert all(getattr(allocator, name).__name__ == name for name in allocator.__all__)
    with pytest.raises(AttributeError, match="no attribute 'malloc'"):
        allocator.malloc  # noqa: B018


def test_the_stub_matches_the_extension():
    assert (importlib.resources.files("allocator") / "py.typed").is_file()
    pytest.importorskip("mypy")
    result = run_command(
        "-m", "mypy.stubtest", "--mypy-config-file=pyproject.toml", "allocator._core"
    )
    assert result.returncode == 0, result.stdout


def test_install_makes_it_the_default_and_uninstall_undoes_that(old_pool):
    methods = dict(vars(cupy.cuda.Stream)), cupy.cuda.Stream.begin_capture
    pool = allocator.install()
    assert allocator.is_installed()
    assert cupy.get_default_memory_pool() is cupy._default_memory_pool is pool
    assert cupy.cuda.get_allocator().__self__ is pool
    assert empty(1000).data.mem.size == 1024 == stats().peak_allocated_bytes

    allocator.uninstall()
    assert not allocator.is_installed()
    assert cupy.get_default_memory_pool() is cupy.cuda.get_allocator().__self__ is old_pool
    assert (dict(vars(cupy.cuda.Stream)), cupy.cuda.Stream.begin_capture) == methods
    assert pool.total_bytes() == 0


def test_installing_again_returns_the_same_pool_unless_the_options_conflict():
    pool = allocator.install(limit="1GiB")
    assert allocator.install() is allocator.install(limit=GiB) is pool
    with pytest.raises(ValueError, match="installed with limit=1073741824, not 50%"):
        allocator.install(limit=0.5)
    assert pool.get_limit() == GiB


def test_a_bad_option_installs_nothing(old_pool):
    with pytest.raises(ValueError, match="did you mean 'limit'"):
        allocator.install(limt=1)
    assert cupy.get_default_memory_pool() is old_pool


def test_install_is_refused_inside_using_allocator(old_pool):
    with cupy.cuda.using_allocator(None), pytest.raises(RuntimeError, match="using_allocator"):
        allocator.install()
    assert cupy.get_default_memory_pool() is old_pool


def test_earlier_arrays_stay_valid_and_the_old_cache_is_not_stranded(old_pool):
    before, another = stamped(8 * MiB, 1), stamped(16 * MiB, 2)
    stamped(64 * MiB, 3)
    allocator.install()
    assert old_pool.total_bytes() == 24 * MiB
    assert (stamp_of(stamped(8 * MiB, 4)), stamp_of(before)) == (4, 1)

    del before
    allocator.empty_cache()
    assert old_pool.total_bytes() == 16 * MiB
    del another
    allocator.empty_cache()
    assert old_pool.total_bytes() == 0


def test_the_old_cache_is_left_alone_while_a_graph_may_be_using_it(old_pool):
    source = stamped(8 * MiB, 1)
    allocator.install()
    with allocator.capture() as graph:
        target = empty(8 * MiB)
        target.data.copy_from_device_async(source.data, 512)
        del source
    allocator.empty_cache()
    graph.launch()
    assert target[:512].get().tolist() == [1] * 512


def test_arrays_outlive_the_allocator_and_their_memory_then_goes_back(old_pool):
    pool = allocator.install()
    array = stamped(32 * MiB, 5)
    allocator.uninstall()
    assert (stamp_of(stamped(32 * MiB, 6)), stamp_of(array)) == (6, 5)
    del array
    assert pool.total_bytes() == 0


def test_an_uninstalled_pool_can_be_used_again():
    pool = allocator.install()
    empty(MiB)
    allocator.uninstall()
    pool.malloc(32 * MiB)
    assert pool.free_bytes() == 32 * MiB


def test_the_old_pools_limit_still_holds(old_pool):
    old_pool.set_limit(64 * MiB)
    assert allocator.install().get_limit() == 64 * MiB
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        empty(65 * MiB)
    allocator.uninstall()
    assert allocator.install(limit=0).get_limit() == 0


def test_when_other_code_sets_another_allocator_that_can_be_seen_and_undone(old_pool):
    pool = allocator.install()
    array = stamped(GiB, 1)
    cupy.cuda.set_allocator(None)
    assert not allocator.is_installed()
    del array
    assert (stats().allocated_bytes, stats().cached_bytes) == (0, GiB)
    with pytest.warns(RuntimeWarning, match="replaced the allocator"):
        allocator.mempool("a")
    allocator.mempool("b")  # Once is enough.
    assert allocator.install() is pool
    assert allocator.is_installed()


def test_using_allocator_wins_over_pools_and_is_no_displacement(pool):
    other = allocator.CachingPool()
    with allocator.mempool("a"), cupy.cuda.using_allocator(other.malloc):
        array = empty(MiB)
        assert allocator.is_installed()
    assert (other.used_bytes(), pool.used_bytes()) == (array.nbytes, 0)


def test_a_stream_made_before_install_is_fenced(old_pool):
    result = run_on_device("""
        from tests.support import *
        reader = new_stream()
        allocator.install()
        source, target = stamped(32 * MiB, 1), stamped(32 * MiB, 0)
        synchronize()
        copy(source, target, reader)
        del source
        with new_stream():
            later = stamped(32 * MiB, 2)
            print(stamp_of(later), stamp_of(target, reader), stats().reserved_bytes // MiB)
    """)
    assert result == "2 1 96"


@pytest.mark.sim
def test_a_dropped_pool_gives_its_memory_back(sim):
    before = sim.used_bytes
    pool = allocator.CachingPool()
    with new_stream():
        kept = pool.malloc(16 * MiB)
    pool.malloc(32 * MiB)
    del pool
    gc.collect()
    assert sim.used_bytes - before == 16 * MiB
    del kept
    assert sim.used_bytes == before


def test_an_old_pool_collected_during_install_does_not_end_the_new_ones_watch():
    result = run_on_device("""
        import gc
        unwrapped = cupy.cuda.Stream.begin_capture
        gc.disable()
        allocator.install(), allocator.uninstall()
        get_objects = gc.get_objects
        gc.get_objects = lambda: (gc.collect(), get_objects())[1]
        allocator.install()
        print(cupy.cuda.Stream.begin_capture is unwrapped)
    """)
    assert result == "False"


def test_without_cupy_one_sentence_says_what_to_install():
    result = run_python("import sys, allocator; sys.modules['cupy'] = None; allocator.install()")
    last_line = result.stderr.splitlines()[-1]
    assert all(word in last_line for word in ("CuPy is missing", "cuda12x", "cuda13x"))


@pytest.mark.sim
def test_without_a_gpu_one_sentence_points_to_the_simulator():
    result = run_python("import allocator, cupy; allocator.install(); cupy.empty(1)")
    assert all(word in result.stderr.splitlines()[-1] for word in ("No usable CUDA GPU", "--sim"))


def test_a_cupy_with_other_insides_gets_its_public_constructors():
    result = run_on_device("""
        import warnings, cupy_backends.cuda.stream as backend
        from tests.internals import binding
        from tests.support import *
        backend.__pyx_capi__["get_current_stream_ptr"] = backend.__pyx_capi__["is_ptds_enabled"]
        with warnings.catch_warnings(record=True) as told:
            pool = allocator.install()
        assert len(told) == 1 and f"CuPy {cupy.__version__} has other" in str(told[0].message)
        with new_stream():
            array = stamped(1000, 3)
            print(binding.fast_path_is_on(), type(array.data).__name__, stamp_of(array))
        print(pool.used_bytes(), array.data.mem.size, array.data.mem.ptr == array.data.ptr)
        del array
        print(pool.used_bytes())
    """)
    assert result.split() == ["False", "MemoryPointer", "3", "1024", "1024", "True", "0"]
