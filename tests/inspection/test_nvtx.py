"""What a profiler is told, through NVIDIA's own package."""

import subprocess
from pathlib import Path

import pytest

from tests.support import MiB, run_on_device, run_python

pytest.importorskip("nvtx")


@pytest.fixture
def events_of(tmp_path):
    source, library = Path(__file__).with_name("profiler.c"), tmp_path / "profiler.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)

    def events_of(code):
        lines = run_on_device(code, env={"NVTX_INJECTION64_PATH": str(library)}).splitlines()
        return [line.removeprefix("allocator: ") for line in lines if line.startswith("allocator")]

    return events_of


def test_ranges_overlap_among_tasks_and_end_on_any_thread(events_of):
    events = events_of("""
        import asyncio, threading
        async def work(name):
            with allocator.label(name):
                await asyncio.sleep(0)
        async def both():
            await asyncio.gather(work("a"), work("b\\udcff"))
        asyncio.run(both())

        def steps():
            with allocator.label("c"):
                yield
        next(begun := steps())
        threading.Thread(target=list, args=[begun]).start()
    """)
    assert events == ["start a", "start b\\udcff", "end a", "end b\\udcff", "start c", "end c"]


def test_marks_for_growth_release_and_failure_but_none_for_a_hit(events_of):
    events = events_of("""
        import contextlib
        for expandable in False, True:
            allocator.install(limit="8MiB", pinned_limit="8MiB", expandable=expandable)
            for allocate in cupy.cuda.alloc, cupy.cuda.alloc_pinned_memory:
                for _ in range(3):
                    allocate(4 << 20)
                allocator.empty_cache()
                with contextlib.suppress(MemoryError, cupy.cuda.runtime.CUDARuntimeError):
                    allocate(16 << 20)
            allocator.uninstall()
    """)
    assert events == [f"grow {4 * MiB}", f"release {4 * MiB}", f"out of memory {16 * MiB}"] * 4


def test_it_is_optional_and_not_imported_with_the_package():
    result = run_python("""
        import sys, allocator
        assert "nvtx" not in sys.modules
        sys.modules["nvtx"] = None
        with allocator.label("load"):
            pass
    """)
    assert (result.returncode, result.stderr) == (0, "")
