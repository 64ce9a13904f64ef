"""What many tests need: stamped blocks, stalled streams, threads and fresh processes."""

import os
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import cupy
import numpy
import pytest
from cupy.cuda import runtime

import allocator
import allocator.sim
from tests.internals import stalled_by_host

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
ROOT = Path(__file__).parents[1]
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# Only the two ends of a block are stamped, so that a test can use gigabytes and touch little.
_END = 512

needs_two_devices = pytest.mark.skipif(runtime.getDeviceCount() < 2, reason="needs two devices")


def empty(size):
    return cupy.empty(size, "uint8")


def _ends(array):
    length = min(array.nbytes, _END)
    return [(array.data + offset, length) for offset in (0, array.nbytes - length)]


def stamp(array, value, stream=None):
    for pointer, length in _ends(array):
        pointer.memset_async(value, length, stream)
    return array


def stamped(size, value):
    return stamp(empty(size), value)


def copy(source, target, stream=None):
    for (start, length), (destination, room) in zip(_ends(source), _ends(target), strict=True):
        destination.copy_from_device_async(start, min(length, room), stream)
    return target


def stamp_of(array, stream=None):
    """The one value at both ends, once the stream gets there, or the set of values found."""
    stream = stream or cupy.cuda.get_current_stream()
    found = set()
    for pointer, length in _ends(array):
        host = numpy.empty(length, "uint8")
        pointer.copy_to_host_async(host.ctypes.data, length, stream)
        stream.synchronize()
        found.update(host.tolist())
    return found.pop() if len(found) == 1 else found


def new_stream():
    return cupy.cuda.Stream(non_blocking=True)


def synchronize():
    runtime.deviceSynchronize()


def stalled(stream):
    """Work queued on the stream inside the block cannot finish until the block ends."""
    simulator = allocator.sim.current()
    return simulator.hold(stream) if simulator else stalled_by_host(getattr(stream, "ptr", stream))


@contextmanager
def stalled_for(stream, seconds):
    """The same, but it also ends by itself, for a block that must wait for the stream."""
    begun, left = threading.Event(), threading.Event()

    def stall():
        with stalled(stream):
            begun.set()
            left.wait(seconds)

    thread = threading.Thread(target=stall)
    thread.start()
    begun.wait()
    try:
        yield
    finally:
        left.set()
        thread.join()


@contextmanager
def external_stream():
    """A stream that another library owns, and destroys without a word."""
    handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    try:
        yield cupy.cuda.ExternalStream(handle)
    finally:
        runtime.streamDestroy(handle)


class ForeignGraph:
    """A capture by another library, which calls none of CuPy's stream methods."""

    def __init__(self, stream, mode=runtime.streamCaptureModeGlobal):
        self._stream = stream.ptr
        runtime.streamBeginCapture(self._stream, mode)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end()

    def end(self):
        graph = runtime.streamEndCapture(self._stream)
        self._executable = runtime.graphInstantiate(graph)
        runtime.graphDestroy(graph)

    def launch(self, stream=None):
        runtime.graphLaunch(self._executable, (stream or cupy.cuda.get_current_stream()).ptr)

    def close(self):
        runtime.graphExecDestroy(self._executable)


def stats(pool=None, device=None):
    return allocator.memory_stats(pool, device)


def eventually(condition):
    """A GPU reports that a graph is gone from a thread of its own, a moment later."""
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return bool(condition())


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def in_threads(count, function):
    """Runs `function(index, barrier)` on that many threads at once."""
    barrier = threading.Barrier(count, timeout=60)

    def run(index):
        barrier.wait()
        try:
            return function(index, barrier)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as executor:
        futures = [executor.submit(run, index) for index in range(count)]
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    return [future.result() for future in futures]


def run_command(*arguments, env=None, cwd=ROOT, python=sys.executable):
    return subprocess.run(
        [python, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=110,
    )


def run_python(code, *arguments, env=None):
    return run_command("-c", textwrap.dedent(code), *arguments, env=env)


def run_on_device(code, env=None):
    """Runs code in a fresh process on this suite's kind of device, and returns what it prints."""
    simulate = "sim = allocator.sim.install(devices=2, strict=True)\n" * bool(
        allocator.sim.current()
    )
    prelude = f"import allocator, allocator.sim\n{simulate}import cupy\n"
    result = run_python(prelude + textwrap.dedent(code), env=env)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()
