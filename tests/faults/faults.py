"""The kinds of fault. Each lists the points of an operation, and can strike at one of them."""

import ctypes
import dis
import functools
import operator
import re
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from cupy.cuda import runtime
from cupy.cuda.memory import OutOfMemoryError
from cupy.cuda.runtime import CUDARuntimeError
from cupy_backends.cuda.api.driver import CUDADriverError

import allocator
import allocator.sim
from tests.internals import libraries
from tests.support import KiB, MiB, empty, new_stream

_PACKAGE = str(Path(allocator.__file__).parent)
_SIMULATOR = str(Path(allocator.sim.__file__).parent)
# If one of these fails, the memory is the driver's loss.
_GIVING_BACK = (
    "cudaFree",
    "cudaFreeHost",
    "cudaGraphDestroy",
    "cudaGraphExecDestroy",
    "cuUserObjectRelease",
)


class Fault:
    """`points(work)` runs the work and lists where it could fail; `strike` fails it at one."""

    errors = ()  # what the program may see
    exact_counts = False  # whether device_allocs and device_frees must come out equal
    kills_device = False
    delicate = None  # a pattern for the points that no sample may leave out

    def explains(self, error):
        return isinstance(error, self.errors)

    def may_leak(self, point):
        return self.kills_device


class DriverFault(Fault):
    """One driver call fails, with a status or by raising."""

    exact_counts = True
    delicate = "cuMemUnmap|cuMemRelease|cudaStreamEndCapture"

    def __init__(self, status):
        self._status = status
        self._sim = allocator.sim.current()
        failing = isinstance(status, int)
        self.errors = (
            (CUDARuntimeError, CUDADriverError, MemoryError, libraries.NoDeviceError)
            if failing
            else (status,)
        )

    def points(self, work):
        before = self._sim.calls.copy()
        work()
        calls = self._sim.calls - before
        return [(name, after) for name, count in calls.items() for after in range(count)]

    def strike(self, point, work, live):
        name, after = point
        status = self._status if isinstance(self._status, int) else self._status()
        try:
            self._sim.fail(name, status, after)
            work()
        finally:
            del status  # its traceback would hold this frame, which would hold it

    def may_leak(self, point):
        return self.kills_device or point[0] in _GIVING_BACK


class StickyFault(DriverFault):
    """The device dies at one driver call, and stays dead while the program lets go of it all."""

    kills_device = True


class Interrupt(Fault):
    """Ctrl-C, where CPython delivers it: as a function starts, and as a C call returns."""

    errors = (KeyboardInterrupt,)
    delicate = (
        r"^\('(cuMem|acquire|add_to|assign|remove|heappop|start', 'Graph\.|start', '_Generator)"
    )

    def points(self, work):
        found = {}
        self._watch(work, found.setdefault)
        # From 3.14, `with lock` can be interrupted between taking the lock and guarding it.
        return [point for point in found if point[0] != "__enter__"]

    def strike(self, point, work, live):
        def interrupt(here):
            if here == point:
                raise KeyboardInterrupt  # which also ends the profiling

        self._watch(work, interrupt)

    def _watch(self, work, on_point):
        outside, in_builtin = None, set()

        def profile(frame, event, argument):
            nonlocal outside
            if event in ("c_return", "c_exception"):
                in_builtin.discard(id(frame))
            if outside:
                if event == "return" and frame is outside:
                    outside = None
            elif event == "call" and frame.f_code.co_filename.startswith(_SIMULATOR):
                outside = frame
            elif event == "c_return" and frame.f_code is _as_builtin.__code__:
                if id(frame.f_back) not in in_builtin:  # or else it returns to C
                    on_point((frame.f_locals["name"], *_callers(frame.f_back)))
            elif event == "c_call":
                in_builtin.add(id(frame))
            elif event == "c_return" and _is_ours(frame):
                on_point((argument.__name__, *_callers(frame)))
            elif event == "call" and _is_ours(frame) and _is_starting(frame):
                on_point(("start", *_callers(frame)))

        with _driver_calls_made_visible():
            try:
                sys.setprofile(profile)
                work()
            finally:
                sys.setprofile(None)


class Finalizer(Interrupt):
    """The collector runs at those same points, and a signal handler too. Either may allocate."""

    errors = ()
    exact_counts = True
    delicate = r"^\('\w+', '(Pages\.|dispose_of_spent|Allocator\.device_pool)"

    def __init__(self, meddle):
        self._meddle = meddle

    def strike(self, point, work, live):
        def finalize(here):
            if here == point:
                sys.setprofile(None)
                self._meddle(live)

        self._watch(work, finalize)


def _allocate(live):
    with suppress(OutOfMemoryError):
        live.unstamped += empty(KiB), empty(3 * MiB)


def _release(live):
    empty(KiB), new_stream()
    allocator.empty_cache()


def _is_ours(frame):
    file = frame.f_code.co_filename
    if file.endswith("contextlib.py"):
        return _is_ours(frame.f_back) or frame.f_back.f_code.co_filename == _OPERATIONS
    return file.startswith(_PACKAGE)


_OPERATIONS = str(Path(__file__).with_name("operations.py"))


def _is_starting(frame):
    """A generator that is thrown into does not look for signals."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["RESUME"]


def _callers(frame):
    """Enough of the stack to tell one use of a helper from another."""
    stack = frame, frame.f_back, frame.f_back.f_back
    return [f"{each.f_code.co_qualname}:{each.f_lineno}@{each.f_lasti}" for each in stack]


def _as_builtin(name, function, *arguments):
    return operator.call(function, *arguments)


@contextmanager
def _driver_calls_made_visible():
    """A profiler does not hear of Cython's functions, though most interrupts arrive in them."""
    functions = [
        (library, name, value)
        for library in (runtime, libraries.bindings)
        for name, value in vars(library).items()
        if callable(value) and not isinstance(value, type)
    ]
    for library, name, function in functions:
        setattr(library, name, functools.partial(_as_builtin, name, function))
    try:
        yield
    finally:
        for library, name, function in functions:
            setattr(library, name, function)


class HostFault(Fault):
    """One host allocation fails. It lasts as long as the process, so give it one of its own."""

    def __init__(self):
        source = Path(__file__).with_name("failing_malloc.c")
        with tempfile.TemporaryDirectory() as folder:
            built, headers = f"{folder}/failing_malloc.so", sysconfig.get_path("include")
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-I", headers, source, "-o", built], check=True
            )
            library = ctypes.PyDLL(built)
        marker = "__not_simulated__"
        for name, module in sys.modules.items():
            if name.startswith("allocator._"):
                vars(module)[marker] = True
        library.attach(ctypes.py_object(marker))
        library.arm.restype, library.make_disarm.restype = None, ctypes.py_object
        self.arm, self.disarm = library.arm, library.make_disarm()

    def explains(self, error):
        """CPython words it otherwise for a lock, and loses the error for want of a frame."""
        words = "can't allocate lock|error return without|<function .* returned NULL without"
        pinned = isinstance(error, CUDARuntimeError) and "no more to pin" in str(error)
        return isinstance(error, MemoryError) or pinned or bool(re.match(words, str(error)))

    def points(self, work):
        self.arm(0, 0, 0)
        work()
        return list(range(self.disarm()))

    def strike(self, point, work, live):
        try:
            self.arm(point, 1, 0)
            work()
        finally:
            self.disarm()


FAULTS = {
    "driver out of memory": functools.partial(DriverFault, 2),
    "driver interrupted": functools.partial(DriverFault, KeyboardInterrupt),
    "sticky error": functools.partial(StickyFault, 700),
    "interrupt": Interrupt,
    "finalizer that allocates": functools.partial(Finalizer, _allocate),
    "finalizer that releases": functools.partial(Finalizer, _release),
    "host memory": HostFault,
}
