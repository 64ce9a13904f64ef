"""Putting the model in the place of CUDA.

CuPy links the CUDA runtime statically, but only a few of its modules call CUDA. The rest fetch
those modules' C functions from capsules on import, so the capsules are redirected first.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from allocator.sim import _libcuda
from allocator.sim._driver import Driver
from allocator.sim._errors import refusal
from allocator.sim._kernels import driver_functions, skip_compilation
from allocator.sim._machine import Machine
from allocator.sim._runtime import runtime_functions

Function = Callable[..., Any]

_DEFAULT_DRIVER = 13000  # unless CuPy was built for a newer CUDA
# Functions that never reach CUDA.
_HARMLESS = ("check_", "make_", "get_build_version", "_is_cuda_python", "_export_enum", "__")
_WRITTEN_IN_C: dict[str, tuple[Function, int]] = {
    "getDevice": (_libcuda.get_device, _libcuda.GET_DEVICE),
    "streamIsCapturing": (_libcuda.stream_is_capturing, _libcuda.STREAM_IS_CAPTURING),
}
_LETTERS = {
    "int __pyx_skip_dispatch": "-",
    "int": "i",
    "cudaMemcpyKind": "i",
    "enum cudaMemcpyKind": "i",
    "unsigned int": "I",
    "PyObject *": "O",
}
# The value after which Cython looks for an exception is not part of a capsule's signature.
# It is -1 for these types and 0 for the others, with two exceptions.
_FAIL_WITH_MINUS_ONE = ("int", "size_t")
_FAILURES = {"streamGetPriority": 0, "funcGetAttribute": -2}


def take_over(capacity: int, devices: int, strict: bool) -> Machine:
    runtime = import_module("cupy_backends.cuda.api.runtime")
    driver = import_module("cupy_backends.cuda.api.driver")
    version = driver.get_build_version()
    machine = Machine(capacity, devices, strict, max(version, _DEFAULT_DRIVER))

    # CuPy still asks its own copy of the runtime for error messages. Make that copy look for a
    # driver now and give up for good, so that it cannot start the simulated one at a later error.
    runtime.CUDARuntimeError(1)

    functions = runtime_functions(machine, runtime, version)
    _redirect(runtime, functions)
    _redirect(driver, driver_functions(machine, driver))
    # Told of NVRTC 12.0, CuPy 13 uses headers of its own instead of looking for a toolkit.
    _redirect(import_module("cupy_backends.cuda.libs.nvrtc"), {"getVersion": lambda: (12, 0)})
    _libcuda.attach(functions | Driver(machine).exports())
    os.register_at_fork(after_in_child=_libcuda.after_fork)

    cupy = import_module("cupy")
    skip_compilation(cupy)
    _refuse_cub(cupy.cuda.cub)

    from allocator.sim._libraries import replace_libraries  # which imports CuPy

    replace_libraries(cupy)
    return machine


def _redirect(module: ModuleType, functions: dict[str, Function]) -> None:
    """Send every function of a Cython module to `functions`, or to an error that names it."""
    prefix = module.__name__.rpartition(".")[2]
    for name, capsule in module.__pyx_capi__.items():
        signature = _libcuda.capsule_signature(capsule)
        if name in _WRITTEN_IN_C:
            _libcuda.redirect_capsule(capsule, _WRITTEN_IN_C[name][1])
        elif "(" in signature and not name.startswith(_HARMLESS):
            function = functions.get(name) or refusal(f"{prefix}.{name}")
            pointer = _c_function(name, signature, function, takes_arguments=name in functions)
            _libcuda.redirect_capsule(capsule, pointer)

    for name in _function_names(module):
        if name in _WRITTEN_IN_C:
            setattr(module, name, _WRITTEN_IN_C[name][0])
        elif name in functions:
            setattr(module, name, partial(_libcuda.locked, functions[name]))
        else:
            setattr(module, name, refusal(f"{prefix}.{name}"))


def _c_function(name: str, signature: str, function: Function, takes_arguments: bool) -> int:
    returns, _, parameters = (part.strip() for part in signature.removesuffix(")").partition("("))
    letters = ""
    if takes_arguments and parameters != "void":
        letters = "".join(
            "?" if "__pyx_opt_args" in parameter else _LETTERS.get(parameter, "K")
            for parameter in parameters.split(", ")
        )
    result = "O" if returns.endswith("*") else "f" if returns == "float" else "n"
    failure = _FAILURES.get(name, -1 if returns in _FAIL_WITH_MINUS_ONE else 0)
    return _libcuda.make_pointer(function, letters.rstrip("-"), result, failure)


def _function_names(module: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if callable(value) and not isinstance(value, type) and not name.startswith(_HARMLESS)
    ]


def _refuse_cub(cub: object) -> None:
    """Make CUB's functions raise: CuPy builds it with its own runtime, which cannot launch."""
    if isinstance(cub, ModuleType):
        for name in _function_names(cub):
            setattr(cub, name, refusal(f"cub.{name}"))
