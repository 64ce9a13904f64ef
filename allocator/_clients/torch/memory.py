"""Replacing those of PyTorch's memory functions that would not reach a pluggable allocator."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.cuda import _get_device_index, empty_cache

from . import callbacks


def replace_functions() -> None:
    # Up to PyTorch 2.9, torch.compile's autotuner fails without these two.
    _replace("torch.cuda", "memory_allocated", _reader("allocated_bytes"))
    _replace("torch.cuda", "max_memory_allocated", _reader("peak_allocated_bytes"))
    # This one would go to the allocator that ours has replaced.
    _replace("torch.accelerator", "empty_cache", lambda: empty_cache())


def _reader(figure: str) -> Callable[..., int]:
    return lambda device=None: callbacks.figures(_get_device_index(device, optional=True))[figure]


def _replace(package: str, name: str, function: Callable[..., Any]) -> None:
    for module in sys.modules.get(package), sys.modules.get(f"{package}.memory"):
        if original := getattr(module, name, None):  # Older versions lack some.
            setattr(module, name, functools.wraps(original)(function))
