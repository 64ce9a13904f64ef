"""PyTorch as a client, through its pluggable allocator."""

import torch

from ... import _core
from ..._pools.pool import Allocator
from . import callbacks, graphs, memory, streams, symbols


def check() -> None:
    if torch.version.cuda is None:
        raise RuntimeError(f"cannot attach 'torch': PyTorch {torch.__version__} has no CUDA")
    if torch.cuda.is_initialized():
        raise RuntimeError(
            "it is too late to attach 'torch', which has already used CUDA: call attach() before "
            "it does, or start the program with `python -m allocator run --attach torch`"
        )
    if torch.cuda.get_allocator_backend() == "pluggable":
        raise RuntimeError("it is too late to attach 'torch', which has another allocator already")
    symbols.for_errors()


def attach(allocator: Allocator) -> None:
    if callbacks.serve_from(allocator):
        return
    allocate, free, hooks = _core.bind_torch(callbacks, symbols.for_errors())
    pluggable = torch._C._cuda_customAllocator(allocate, free)
    for setter, hook in hooks.items():
        getattr(pluggable, setter)(hook)
    torch._C._cuda_changeCurrentAllocator(pluggable)
    if for_peers := symbols.for_peers():
        _core.torch_override_methods(*for_peers)
    memory.replace_functions()
    streams.watch()
    graphs.watch()
