"""Thrust's sorts. Each allocates a workspace from CuPy, estimated as one copy of its data."""

from collections.abc import Sequence
from math import prod
from typing import Any

from allocator.sim._libraries.stand_in import cupy, launch

_INDEX_SIZE = 8


def _sort(count: int, item_size: int, *pointers: int) -> None:
    workspace = cupy.cuda.alloc(count * item_size)
    launch("thrust_sort", workspace.ptr, *pointers)


def sort(dtype: Any, data: int, rows: int, shape: Sequence[int], descending: bool = False) -> None:
    _sort(prod(shape), dtype.itemsize + _INDEX_SIZE * bool(rows), data, rows)


def argsort(
    dtype: Any, indices: int, data: int, rows: int, shape: Sequence[int], descending: bool = False
) -> None:
    _sort(prod(shape), dtype.itemsize + _INDEX_SIZE * (1 + bool(rows)), indices, data, rows)


def lexsort(dtype: Any, indices: int, keys: int, key_count: int, count: int) -> None:
    _sort(count, _INDEX_SIZE, indices, keys)


MEMBERS = {"sort": sort, "argsort": argsort, "lexsort": lexsort}
