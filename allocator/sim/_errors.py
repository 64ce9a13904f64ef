"""CUDA's status codes, and the two ways in which a simulated call can fail."""

from collections.abc import Callable
from enum import IntEnum
from typing import NoReturn


class SimulatorError(RuntimeError):
    """A call that is not modelled, undefined behaviour, or a wait that would never end."""


class Status(IntEnum):
    """CUDA's status codes, by the driver's names. The runtime uses the same numbers."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEINITIALIZED = 4
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    PEER_ACCESS_UNSUPPORTED = 217
    CONTAINED = 226
    OPERATING_SYSTEM = 304
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    LAUNCH_TIMEOUT = 702
    PEER_ACCESS_ALREADY_ENABLED = 704
    PEER_ACCESS_NOT_ENABLED = 705
    CONTEXT_IS_DESTROYED = 709
    ASSERT = 710
    TOO_MANY_PEERS = 711
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    HARDWARE_STACK_ERROR = 714
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    INVALID_ADDRESS_SPACE = 717
    INVALID_PC = 718
    LAUNCH_FAILED = 719
    NOT_PERMITTED = 800
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_MERGE = 902
    STREAM_CAPTURE_UNMATCHED = 903
    STREAM_CAPTURE_UNJOINED = 904
    STREAM_CAPTURE_ISOLATION = 905
    STREAM_CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    STREAM_CAPTURE_WRONG_THREAD = 908
    UNKNOWN = 999


# After one of these, only a new process recovers.
STICKY = frozenset({226, 700, 702, 710, *range(714, 720)})


class CudaError(Exception):
    """A status on its way to the caller, who gets it as CuPy's exception or as a return code."""

    def __init__(self, status: int) -> None:
        self.status = int(status)


def require(condition: object, status: Status = Status.INVALID_VALUE) -> None:
    if not condition:
        raise CudaError(status)


def not_modelled(name: str) -> SimulatorError:
    return SimulatorError(f"the simulated device does not model {name}")


def refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise not_modelled(name)

    return refuse
