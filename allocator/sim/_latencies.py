"""How long CUDA calls took on an idle NVIDIA H200, with driver 580.178.

This module needs no simulator, so other allocators' calls can be priced by the same figures.
"""

from bisect import bisect_left
from functools import lru_cache

_MIB = 1 << 20

# Microseconds. The figures for virtual memory are for each handle, even if one call covers many.
_SIZES = (2 * _MIB, 20 * _MIB, 64 * _MIB, 256 * _MIB, 1024 * _MIB, 4096 * _MIB)
_BY_SIZE = {
    "cudaMalloc": (54, 54, 63, 103, 182, 269),
    "cudaFree": (45, 61, 103, 309, 1039, 2751),
    "cuMemCreate": (17, 16, 17, 31, 51, 83),
    "cuMemMap": (3, 3, 3, 6, 9, 12),
    "cuMemSetAccess": (34, 34, 54, 78, 127, 251),
    "cuMemUnmap": (22, 22, 23, 36, 59, 95),
    "cuMemRelease": (16, 33, 72, 240, 950, 2283),
}
_PER_MIB = {"cudaHostAlloc": 460, "cudaFreeHost": 140}
_FIXED = {
    "cudaEventRecord": 1.2,
    "cudaEventQuery": 1.2,
    "cudaStreamWaitEvent": 1.2,
    "cudaStreamQuery": 1.2,
    "cudaMemGetInfo": 7.5,
}


@lru_cache(maxsize=4096)
def seconds(call: str, size: int = 0) -> float:
    """The time of one call on `size` bytes, or 0 for a call that was not measured."""
    if call in _BY_SIZE:
        return _interpolate(_BY_SIZE[call], size) / 1e6
    if call in _PER_MIB:
        return _PER_MIB[call] * size / _MIB / 1e6
    return _FIXED.get(call, 0) / 1e6


def _interpolate(times: tuple[int, ...], size: int) -> float:
    """Interpolate linearly. The time is flat below the smallest size, and extrapolated above."""
    if size <= _SIZES[0]:
        return times[0]
    upper = min(bisect_left(_SIZES, size), len(_SIZES) - 1)
    share = (size - _SIZES[upper - 1]) / (_SIZES[upper] - _SIZES[upper - 1])
    return times[upper - 1] + share * (times[upper] - times[upper - 1])
