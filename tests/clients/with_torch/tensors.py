"""Tensors that are stamped and copied through CUDA's runtime, since kernels may not run."""

from types import SimpleNamespace

import cupy
import torch

from tests import support


def tensor(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def current():
    return cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream)


def _view(tensor):
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, None, 0)
    return SimpleNamespace(data=cupy.cuda.MemoryPointer(memory, 0), nbytes=tensor.nbytes)


def stamp(tensor, value):
    support.stamp(_view(tensor), value, current())
    return tensor


def stamped(size, value):
    return stamp(tensor(size), value)


def copy(source, target):
    support.copy(_view(source), _view(target), current())
    return target


def stamp_of(tensor):
    return support.stamp_of(_view(tensor), current())
