"""cuBLAS, cuRAND and cuSOLVER, whose routines CuPy gives only numbers and pointers."""

import ctypes
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from allocator.sim._libraries.stand_in import StandIn, launch, refuse_in_capture

_HANDLE = 1
_VERSION = 12_00_00
_BOOKKEEPING = re.compile(r"(create|destroy|set)([A-Z]\w*)?|get(Pointer|Math)Mode")
# CuPy does arithmetic on these constants, so they need their real values.
_CONSTANTS = {"CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "CUBLAS_OP_C": 2}
# Where the rows and columns are among the arguments of a routine's `bufferSize`
_DIMENSIONS = {
    **dict.fromkeys(["getrf", "geqrf", "orgqr", "ungqr", "gesvd"], (1, 2)),
    **dict.fromkeys(["ormqr", "unmqr"], (3, 4)),
    **dict.fromkeys(["syevd", "heevd"], (3, 3)),
    "potrf": (2, 2),
}
_ITEM_SIZES = {0: 4, 1: 8, 4: 8, 5: 16}  # by cudaDataType


def cublas(path: str) -> StandIn:
    return StandIn(path, partial(_member, "cuBLAS"))


def curand(path: str) -> StandIn:
    return StandIn(path, partial(_member, "cuRAND"))


def cusolver(path: str) -> StandIn:
    def find(name: str) -> object:
        if name.endswith("_bufferSize"):
            return _workspace(name.removesuffix("_bufferSize"))
        return None if "csr" in name else _member("cuSOLVER", name)

    return StandIn(path, find)


def _member(library: str, name: str) -> object:
    is_product = library == "cuBLAS" and not name.endswith(
        ("getrfBatched", "getrsBatched", "getriBatched")
    )

    def routine(*arguments: Any) -> None:
        refuse_in_capture(library)
        launch(f"{library}_{name}", *arguments, writes_only_last=is_product)
        if name.endswith("getrsBatched"):  # Its `info` output is in host memory.
            ctypes.c_int.from_address(arguments[-2]).value = 0

    if name[0].isupper():
        return _CONSTANTS.get(name)
    if name.endswith("getVersion"):
        return lambda *handle: _VERSION
    if _BOOKKEEPING.fullmatch(name):
        return lambda *arguments: _HANDLE
    routine.__name__ = name
    return routine


def _workspace(routine: str) -> Callable[..., object] | None:
    """Return a routine's `bufferSize` function, which gives the matrix's size as an estimate."""
    if routine in ("xsyevd", "xgeev"):  # These count bytes, on the device and on the host.
        return lambda *arguments: (arguments[4] ** 2 * _ITEM_SIZES[arguments[5]], 0)
    if routine[1:] not in _DIMENSIONS:
        return None
    rows, columns = _DIMENSIONS[routine[1:]]
    return lambda *arguments: arguments[rows] * arguments[columns]


def follow_generators(generator_type: Any) -> None:
    """Queue a kernel for each use of `default_rng`, whose own CUDA runtime fails silently."""
    original = generator_type.state

    @wraps(original)
    def state(generator: object) -> object:
        launch("cuRAND_generator", pointer := original(generator))
        return pointer

    generator_type.state = state
