"""What the stand-ins have in common."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Self

from allocator.sim._errors import refusal
from allocator.sim._notes import WORKSPACES, note

cupy: Any = import_module("cupy")
_LOWEST_POINTER = 1 << 32  # Smaller numbers are sizes and flags.


class StandIn(ModuleType):
    """A module in place of a CUDA library. It always imports, and unmodelled calls raise."""

    def __init__(self, name: str, find: Callable[[str], object] = lambda name: None) -> None:
        super().__init__(name)
        self._find = find

    @classmethod
    def of(cls, name: str, members: Mapping[str, object]) -> Self:
        return cls(name, members.get)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        refuse = refusal(f"{self.__name__.rpartition('.')[2]}.{name}")
        value = self._find(name)
        if value is None and name.isupper():
            value = 100 + len(vars(self))  # A constant only needs a unique value.
        elif value is None:
            value = type(name, (Exception,), {"__init__": refuse}) if name[0].isupper() else refuse
        setattr(self, name, value)
        return value


@cache
def _kernel(name: str, inputs: int) -> Any:
    return cupy.RawKernel(f"void {name}({'const input, ' * inputs}...)", name)


def launch(name: str, *arguments: object, writes_only_last: bool = False) -> None:
    """Queue a kernel on the current stream. It faults if its memory is gone."""
    note(WORKSPACES)
    words = (cupy.uint64(n) for n in arguments if isinstance(n, int) and n >= _LOWEST_POINTER)
    arrays = (array for array in arguments if isinstance(array, cupy.ndarray))
    pointers = *words, *arrays
    _kernel(name, (len(pointers) - 1) * writes_only_last)((1,), (1,), pointers)


def refuse_in_capture(library: str) -> None:
    """Raise if the current stream is capturing, as CuPy does for every library but cuFFT."""
    if cupy.cuda.runtime.streamIsCapturing(cupy.cuda.get_current_stream().ptr):
        raise NotImplementedError(f"CuPy does not call {library} during stream capture")
