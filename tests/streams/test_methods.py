"""What stands in for the methods of CuPy's streams."""

import inspect
import sys

import cupy
import pytest

from tests.internals import binding, core
from tests.support import in_thread, new_stream, run_on_device


@pytest.mark.skipif("t" in sys.abiflags, reason="the shortcuts rely on the GIL")
def test_the_usual_cases_run_none_of_our_python(pool):
    if not binding.fast_path_is_on():
        pytest.skip("the current stream is Python's to ask for")

    def modules_called():
        with (used := new_stream()):
            pool.malloc(1)
        frames = []
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
        cupy.cuda.Stream(non_blocking=True)
        with used:
            pass
        sys.setprofile(None)
        modules = {frame.f_globals["__name__"] for frame in frames}
        return {name for name in modules if name.startswith("allocator._")}

    assert in_thread(modules_called) == set()


def test_a_stream_is_tracked_exactly_while_it_lives(pool):
    class Subclass(cupy.cuda.Stream):
        pass

    streams = [cupy.cuda.Stream(), Subclass(), cupy.cuda.Stream(null=True)]
    streams.append(cupy.cuda.Stream(ptds=True))
    handles = [vars(stream)["ptr"] for stream in streams]
    assert list(map(core.is_tracked, handles)) == [True, True, False, False]
    del streams
    assert not any(map(core.is_tracked, handles))


def test_the_methods_keep_their_names(pool):
    for name in "__init__", "__del__", "__enter__", "use":
        method = getattr(cupy.cuda.Stream, name)
        assert inspect.unwrap(method) is not method
        assert method.__name__ == name


def test_a_wrapper_that_other_code_has_wrapped_does_nothing_after_uninstall():
    result = run_on_device("""
        import gc
        from tests.internals import core
        allocator.install()
        cupy.cuda.Stream()
        ours = cupy.cuda.Stream.__init__
        cupy.cuda.Stream.__init__ = lambda *given, **named: ours(*given, **named)
        allocator.uninstall()
        gc.collect()
        stream = cupy.cuda.Stream()
        print(core.is_tracked(stream.ptr))
    """)
    assert result == "False"
