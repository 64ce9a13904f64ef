"""CuPy's kernels without a compiler: launched with their real arguments, they compute nothing."""

import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from allocator.sim._computed import constant_parameters
from allocator.sim._cupy_arguments import ArgumentReader
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._functions import KernelFunction, read_launch
from allocator.sim._machine import Machine
from allocator.sim._read_back import ReadBack

Function = Callable[..., Any]

_MAX_THREADS = 1024
_MAX_THREADS_ATTRIBUTE = 0
_UNCOMPILED = 1  # the handle that CuPy gets for every kernel


class _Caller(threading.local):
    """The kernel that this thread is launching, and the objects that give its parameters' sizes."""

    kernel: Any = None
    arguments: Sequence[Any] = ()


_caller = _Caller()


def driver_functions(machine: Machine, driver: ModuleType) -> dict[str, Function]:
    """Replacements for the functions of `cupy_backends.cuda.api.driver`, by CuPy's names."""
    contexts, monitor, error_type = machine.contexts, machine.monitor, driver.CUDADriverError

    def launch(handle: int, *words: int) -> None:
        shape, (stream, parameters, extra) = words[:7], words[7:]
        if handle != _UNCOMPILED or (kernel := _caller.kernel) is None:
            raw = read_launch(machine.functions.resolve(handle), shape, parameters, extra)
            machine.commands.launch_kernel(raw, [], raw.arguments, stream)
            return
        sizes = kernel.reader.sizes(_caller.arguments)
        if sizes not in kernel.signatures:
            kernel.signatures[sizes] = machine.functions.create(kernel.name, sizes)
        typed = read_launch(kernel.signatures[sizes], shape, parameters, extra)
        arrays, untyped, outputs = kernel.reader.classify(
            _caller.arguments, typed.arguments, kernel.constant
        )
        machine.commands.launch_kernel(typed, arrays, untyped, stream, outputs)

    def as_driver_call(name: str, function: Function) -> Function:
        cuda_name = f"cu{name[0].upper()}{name[1:]}"
        monitor.known_calls.add(cuda_name)

        def call(*args: object) -> object:
            try:
                machine.enter(cuda_name)
                require(monitor.started, Status.NOT_INITIALIZED)
                monitor.check_health()
                return function(*args)
            except CudaError as error:
                raise error_type(error.status) from None

        return call

    modelled: dict[str, Function] = {
        "launchKernel": launch,
        "launchCooperativeKernel": lambda *words: launch(*words, 0),
        "ctxGetCurrent": contexts.get_current,
        "ctxSetCurrent": contexts.set_current,
        "ctxGetDevice": lambda: contexts.current().device.index,
        "streamGetCtx": lambda stream: machine.streams.resolve(stream).lane.context.handle,
    }
    return {name: as_driver_call(name, function) for name, function in modelled.items()} | {
        "moduleGetFunction": lambda module, name: _UNCOMPILED,
        "funcGetAttribute": lambda key, f: _MAX_THREADS if key == _MAX_THREADS_ATTRIBUTE else 0,
        "funcSetAttribute": lambda f, key, value: None,
        "occupancyMaxActiveBlocksPerMultiprocessor": lambda f, block, shared: 2,
        "occupancyMaxPotentialBlockSize": lambda f, shared, limit: (128, limit or _MAX_THREADS),
    }


def skip_compilation(cupy: ModuleType) -> None:
    """Make every compilation succeed at once, with no compiler, headers or cache on disk."""
    function = cupy.cuda.function
    read_back = ReadBack(cupy.ndarray)
    read_back.wrap_get()

    class Kernel(function.Function):  # type: ignore[misc, name-defined]
        reader = ArgumentReader(cupy)

        def __init__(self, module: "Module", name: str) -> None:
            super().__init__(module, name)
            self.name = name
            self.signatures = module.signatures.setdefault(name, {})
            self.constant = constant_parameters(module.source, name)

        def __call__(self, grid: Any, block: Any, args: Any, *more: Any, **named: Any) -> None:
            call = super().__call__
            self._launch_as_current(args, lambda: call(grid, block, args, *more, **named))

        def linear_launch(self, size: int, args: Any, *more: Any, **named: Any) -> None:
            call = super().linear_launch
            self._launch_as_current(args, lambda: call(size, args, *more, **named))

        def _launch_as_current(self, arguments: Sequence[Any], launch: Callable[[], None]) -> None:
            outer = _caller.kernel, _caller.arguments  # a destructor may launch inside a launch
            try:
                _caller.kernel, _caller.arguments = self, arguments
                launch()
                read_back.after_launch(self.name, arguments)
            finally:
                _caller.kernel, _caller.arguments = outer

    class Module(function.Module):  # type: ignore[misc, name-defined]
        def __init__(self, source: str) -> None:
            super().__init__()
            self.source = source
            # With no compiler to ask, a kernel's parameters are those that it is launched with.
            self.signatures: dict[str, dict[tuple[int, ...], KernelFunction]] = {}

        def get_function(self, name: str | bytes) -> Kernel:
            return Kernel(self, name.decode() if isinstance(name, bytes) else name)

    def compile_module(
        source: str, *args: object, name_expressions: Any = None, **options: object
    ) -> Module:
        module = Module(source)
        module._set_mapping({name: name for name in name_expressions or ()})
        return module

    cupy.cuda.compiler._compile_module_with_cache = compile_module
    _settle_header_search(cupy)
    # CUB launches its kernels behind CuPy's back; the plain reductions do the same job.
    accelerators = cupy._core._accelerator
    accelerators.set_elementwise_accelerators([])
    accelerators.set_reduction_accelerators([])
    accelerators.set_routine_accelerators([])


def _settle_header_search(cupy: ModuleType) -> None:
    """CuPy 14 looks for the toolkit's headers once. Make it look now, and give it a dummy path."""
    if int(cupy.__version__.split(".")[0]) < 14:
        return
    finder: Any = import_module("cuda.pathfinder")
    search, finder.find_nvidia_header_directory = finder.find_nvidia_header_directory, lambda _: "."
    try:
        cupy._core.core.assemble_cupy_compiler_options(())
    finally:
        finder.find_nvidia_header_directory = search
