"""A CuPy that lacks one of the private names in the table gets one clear message."""

import json

import cupy
import pytest

from tests.internals import cupys_parts
from tests.support import run_on_device

# Each is a statement that removes a part, and the words that name it.
OPTIONAL = {
    "c_get_device": ("del cupy.cuda.runtime.__pyx_capi__['getDevice']", "getDevice"),
    "c_current_stream": ("del backend.__pyx_capi__['get_current_stream_ptr']", "current_stream"),
    "stream_holder": ("del backend._ThreadLocal", "_ThreadLocal"),
    "default_stream_ptr": ("del backend.get_default_stream_ptr", "get_default_stream_ptr"),
    "get_override": ("del cupy.cuda.memory._get_thread_local_allocator", "_get_thread_local"),
    "set_override": ("del cupy.cuda.memory._set_thread_local_allocator", "_set_thread_local"),
    "set_pool": ("del cupy._default_memory_pool", "cupy._default_memory_pool"),
    "set_pinned_pool": ("del cupy._default_pinned_memory_pool", "_default_pinned_memory_pool"),
    "pinned_reader": ("del cupy.cuda.pinned_memory.set_pinned_memory_allocator", "set_pinned"),
    "uploaders": ("cupy.asarray = lambda a, f=cupy.asarray: f(a)", "cupy.asarray"),
    "pooled_memory": ("del cupy.cuda.memory.PooledMemory", "PooledMemory"),
    "line_profiler": ("del memory_hooks.LineProfileHook", "LineProfileHook"),
    "extract_frames": ("del memory_hooks.LineProfileHook._extract_stackframes", "_extract_stack"),
    "get_plan_cache": ("sys.modules['cupy.fft._cache'] = None", "cupy.fft._cache"),
    "the module": ("sys.modules[backend.__name__] = None", "cupy_backends.cuda.stream"),
    "a variable that is not read": (
        "cupy.get_default_memory_pool = lambda p=cupy._default_memory_pool: p",
        "cupy._default_memory_pool",
    ),
}
_STREAM = cupy.cuda.Stream
REQUIRED = {
    "get_memory_hooks": (cupy.cuda.memory_hook, "get_memory_hooks"),
    "enter_hook": (cupy.cuda.MemoryHook, "__enter__"),
    "array_type": (cupy, "ndarray"),
    "stream_base": (_STREAM.__base__, "__enter__"),
    "stream __del__": (_STREAM, "__del__"),
    **{
        f"stream {name}": (_STREAM.__base__, name)
        for name in ("__exit__", "use", "synchronize", "record", "wait_event", "end_capture")
    },
    "stream begin_capture": (_STREAM.__base__, "begin_capture"),
    "handle_field": (_STREAM.null, "ptr"),
    "device_field": (_STREAM.null, "device_id"),
    "foreign_field": (_STREAM.null, "_foreign_stream_ref"),
}

# Importing CuPy takes most of the time, so each case is a fork of one process.
_PROGRAM = """
import json, os, sys, traceback, warnings, numpy
import cupy_backends.cuda.stream as backend
from cupy.cuda import memory_hooks

def outcome(removal):
    exec(removal)
    with warnings.catch_warnings(record=True, action="always") as told:
        pool = allocator.install()
        assert allocator.is_installed() and cupy.get_default_memory_pool() is pool
        with cupy.cuda.Stream():
            assert cupy.asarray(numpy.full(1000, 3, "uint8")).get().sum() == 3000
            address = cupy.empty(9).data.ptr
            assert cupy.empty(9).data.ptr == address and pool.total_bytes()
        allocator.uninstall()
        assert cupy.get_default_memory_pool().malloc == cupy.cuda.get_allocator() != pool.malloc
        allocator.install()
    return [str(warning.message) for warning in told]

for removal in {removals}:
    if not os.fork():
        try:
            print(json.dumps(outcome(removal)), flush=True)
        except BaseException:
            print(json.dumps(traceback.format_exc()), flush=True)
        os._exit(0)
    os.wait()
"""


def test_without_an_optional_part_one_message_names_it_and_all_works():
    code = _PROGRAM.format(removals=["pass", *(removal for removal, _ in OPTIONAL.values())])
    printed = run_on_device(code, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    whole, *outcomes = map(json.loads, printed.splitlines())
    assert whole == []
    for (_, words), told in zip(OPTIONAL.values(), outcomes, strict=True):
        assert len(told) == 1, told
        assert told[0].startswith(f"CuPy {cupy.__version__} lacks")
        assert words in told[0]


@pytest.mark.parametrize("key", REQUIRED)
def test_without_a_required_part_the_error_names_it(monkeypatch, key):
    if not cupys_parts.TABLE[key].is_expected():
        pytest.skip("this CuPy has no need of it")
    owner, name = REQUIRED[key]
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        with pytest.raises(RuntimeError, match=f"CuPy {cupy.__version__} lacks .*{name}"):
            cupys_parts.parts.__wrapped__()


def test_and_installing_changes_nothing():
    code = """
        before = cupy.cuda.get_allocator(), dict(vars(cupy.cuda.Stream))
        del cupy.cuda.Stream.__base__.end_capture
        try:
            allocator.install()
        except RuntimeError as error:
            print(error, before == (cupy.cuda.get_allocator(), vars(cupy.cuda.Stream)))
    """
    printed = run_on_device(code)
    assert "lacks cupy.cuda.Stream.end_capture" in printed
    assert printed.endswith("True")
