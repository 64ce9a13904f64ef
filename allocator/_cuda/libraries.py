"""Libraries that are imported when first used, and what to say when they are missing."""

import ctypes
import functools
import importlib
import sys
from typing import Any

_INSTALL = (
    "install this package with its cuda12x or cuda13x extra, which bring cupy-cuda12x or "
    "cupy-cuda13x and cuda-bindings"
)


class NoDeviceError(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause)

    def __str__(self) -> str:
        return (
            f"No usable CUDA GPU was found ({self.args[0]}); to run without one, use the simulated "
            "device: `python -m allocator run --sim 8GiB script.py` or `allocator.sim.install()`."
        )


class Library:
    def __init__(self, module: str, title: str, *attributes: str) -> None:
        self._module, self._attributes = module, attributes
        self._title = title
        self._loaded: Any = None  # kept, since nothing can be imported while Python exits

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.load(), name)
        setattr(self, name, value)
        return value

    def load(self) -> Any:
        try:
            self._loaded = self._loaded or functools.reduce(
                getattr, self._attributes, importlib.import_module(self._module)
            )
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"{self._title} is missing ({error}): {_INSTALL}.", name=error.name
            ) from None
        return self._loaded


bindings = Library("cuda.bindings.driver", "cuda-bindings")


@functools.cache
def libcuda() -> ctypes.CDLL:
    """The driver's library. Loading it does not start CUDA."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoDeviceError("the NVIDIA driver's libcuda.so.1 cannot be loaded") from None


def simulator() -> Any:
    """Return the running simulator, if any, without importing that higher layer."""
    sim = sys.modules.get("allocator.sim")
    return sim and sim.current()
