"""The native half of the simulator. Importing it makes it the CUDA driver of the process."""

from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

MAX_STREAMS: int
# The addresses of the C versions of `get_device` and `stream_is_capturing`.
GET_DEVICE: int
STREAM_IS_CAPTURING: int

def locked(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call under the simulator's lock, which is recursive, with the collector paused."""

def nap() -> None:
    """Sleep for a moment without the lock."""

def model_seconds() -> float:
    """The total time for which the lock has been held. Valid only while no thread holds it."""

def drop_later(value: object, /) -> None:
    """Keep a reference until the lock is released, so that no destructor runs under it."""

def attach(fallbacks: Mapping[str, Callable[..., object]], /) -> None:
    """Name the model's version of each function that is written in C."""

def after_fork() -> None:
    """Resume the collector, in case a thread that the fork left behind had paused it."""

def forked_after_start() -> bool: ...
def thread_serial() -> int:
    """A number for the calling thread that no other will ever have."""

def mirror_process(started: bool, may_answer: bool, /) -> None: ...
def mirror_thread(device: int, in_callback: bool, legacy: int, own_stream: int, /) -> None: ...
def mirror_stream(slot: int, id: int, state: int, capture_id: int, graph: int, /) -> int:
    """Update a stream's entry and return its handle."""

def get_device() -> int: ...
def stream_is_capturing(stream: int, /) -> bool: ...
def make_pointer(function: Callable[..., object], format: str, result: str, failure: int, /) -> int:
    """Return a C function that calls `function` under the lock.

    `format` has a letter for each parameter: `i` int, `I` unsigned, `K` a whole word, `O` an
    object, `?` Cython's optional arguments, `-` ignored. `result` is `O`, `n` (an integer) or `f`.
    If `function` raises, the C function returns `failure` with the exception set. With `result`
    `s`, it returns a CUDA status and never leaves an exception set.
    """

def capsule_signature(capsule: object, /) -> str: ...
def redirect_capsule(capsule: object, pointer: int, /) -> None: ...
def map_pages(address: int, size: int, usable: bool, file: int = -1, offset: int = 0, /) -> int:
    """Map memory without reserving it, anywhere if `address` is 0."""

def unmap_pages(address: int, size: int, /) -> None: ...
def discard_pages(address: int, size: int, /) -> bool:
    """Zero whole private pages by returning them to the system, if it allows that."""

def memory_file() -> int:
    """Open a file that lives in memory. Some builds of Python lack `os.memfd_create`."""

def punch_hole(file: int, offset: int, size: int, /) -> bool:
    """Zero part of a file by returning its pages to the system, if it allows that."""

def fill(address: int, value: int, size: int, /) -> None: ...
def copy(destination: int, source: int, size: int, /) -> None: ...
def gather(pointers: int, sizes: tuple[int, ...], /) -> list[bytes]:
    """Read the bytes behind each of an array of pointers. A null pointer gives zeros."""
