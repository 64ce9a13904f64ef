"""A trace has the arrays of attached libraries."""

import textwrap

import pytest

from tests.clients.test_torch import SIMULATE, python, real, stand_in  # noqa: F401
from tests.internals import FREE, read_trace
from tests.support import MiB, run_command


def traced(launch, tmp_path, library, program):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(program))
    flags = *SIMULATE, "--limit", "1GiB", "--attach", library, "--trace", tmp_path / "t.csv"
    result = launch("-m", "allocator", "run", *flags, script)
    assert result.returncode == 0, result.stderr
    return read_trace(tmp_path / "t.csv")


def test_tensors_are_in_order_among_arrays(python, tmp_path):  # noqa: F811
    program = """
        import threading, allocator, cupy, torch

        def tensor(size):
            return torch.empty(size << 20, dtype=torch.uint8, device="cuda")

        kept = [tensor(10)]
        cupy.empty(20 << 20, "u1")
        thread = threading.Thread(target=kept.clear)
        thread.start(), thread.join()
        torch.cuda.empty_cache()
        with allocator.mempool("model", expandable=True) as pool:
            with torch.cuda.stream(torch.cuda.Stream()):
                kept += tensor(30), tensor(40)
        pool.pause()
        kept.pop()
        pool.resume()
        try:
            tensor(2000)
        except torch.OutOfMemoryError:
            pass
    """
    trace = traced(python, tmp_path, "torch", program)
    assert list(trace.sizes) == [10 * MiB, 20 * MiB, FREE, FREE, 30 * MiB, 40 * MiB, FREE]
    assert (list(trace.pools), list(trace.streams)) == ([0] * 4 + [1] * 3,) * 2
    steps = [(step.position, step.op) for step in trace.steps if step.op != "pool"]
    assert steps == [(4, "trim"), (6, "pause"), (7, "resume"), (7, "fail")]


def test_numbas_arrays_are_there_too(tmp_path):
    pytest.importorskip("numba_cuda")
    program = """
        from numba import cuda
        cuda.device_array(5 << 20, "u1")
        kept = cuda.device_array(6 << 20, "u1")
    """
    assert list(traced(run_command, tmp_path, "numba", program).sizes) == [5 * MiB, FREE, 6 * MiB]


def test_a_tensor_that_a_graph_reads_stays_live_until_the_graph_goes(stand_in, tmp_path):  # noqa: F811
    program = """
        import allocator, cupy, torch

        def tensor(size):
            return torch.empty(size << 20, dtype=torch.uint8, device="cuda")

        source, target = tensor(10), tensor(11)
        with allocator.capture() as graph:
            stream = cupy.cuda.get_current_stream().ptr
            cupy.cuda.runtime.memcpyAsync(target.data_ptr(), source.data_ptr(), 512, 3, stream)
        del source
        kept = [tensor(12)]
        del graph
        torch.cuda.synchronize()
        allocator.empty_cache()
        kept.append(tensor(13))
    """
    sizes = list(traced(stand_in, tmp_path, "torch", program).sizes)
    assert sizes == [10 * MiB, 11 * MiB, 12 * MiB, FREE, 13 * MiB]


def test_a_trace_that_lacks_a_librarys_arrays_says_so(read):
    trace = read("op,id,size,stream,pool,options\na,1,512,0,,\nattach,,,,,numba\n")
    assert "'numba' was attached" in trace.notes[0]
