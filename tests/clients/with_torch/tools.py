"""Importing this attaches PyTorch."""

import cupy
import pytest
import torch

import allocator
from tests import support

IS_STAND_IN = torch.__version__ == "stand-in"
if not IS_STAND_IN:
    import torch._dynamo  # now, so that the collector's many runs can skip its objects
needs_real_torch = pytest.mark.skipif(IS_STAND_IN, reason="needs the real PyTorch")
EARLY_STREAM = torch.cuda.Stream()  # made before PyTorch is attached
allocator.install()
allocator.attach("torch")
allocator.uninstall()


@pytest.fixture(autouse=True)
def attached(clean_device, expandable):
    """Each test has a new allocator, which PyTorch follows."""
    allocator.install(expandable=expandable)
    yield
    if not (IS_STAND_IN or allocator.sim.current()):
        torch._C._cuda_clearCublasWorkspaces()


def reinstall(**options):
    allocator.uninstall()
    return allocator.install(**options)


def stalled(stream):
    return support.stalled(cupy.cuda.ExternalStream(stream.cuda_stream))
