"""Graph support for PyTorch, whether or not it is attached. This module never imports it."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

from .. import _core
from .._cuda import driver
from .._cuda.streams import Place, capture_on, handle_of, key_of
from .._device import captures
from .._device.captures import Capture
from .._device.device import get_device
from .._device.ordering import Launch
from .._graphs import capturing, launching


def _with_cuda() -> Any:
    """Return PyTorch, if the program has imported a CUDA build of it."""
    torch = sys.modules.get("torch")
    return torch if torch and "torch.cuda" in sys.modules and torch.version.cuda else None


def _has_own_cache(torch: Any) -> bool:
    return bool(torch.cuda.get_allocator_backend() == "native")


def stream_context(device: int, handle: int) -> AbstractContextManager[object]:
    """Make the stream PyTorch's current one, or its operations would run outside the capture."""
    torch = _with_cuda()
    if not torch or (_has_own_cache(torch) and not torch.cuda.is_initialized()):
        return nullcontext()
    context = torch.cuda.StreamContext(torch.cuda.ExternalStream(handle, device))
    return cast("AbstractContextManager[object]", context)


def protect_temporaries(capture: Capture) -> None:
    """Keep PyTorch's own allocator from giving the graph's temporaries to later tensors."""
    if (torch := _with_cuda()) and _has_own_cache(torch):
        if torch.cuda.is_initialized():
            _use_private_pools(torch, capture)
        else:
            _protect_once_started(torch)


@functools.cache
def _protect_once_started(torch: Any) -> None:
    def protect() -> None:
        for capture in captures.open_now(_core.thread_serial()) if _has_own_cache(torch) else []:
            if not capture.external:
                _use_private_pools(torch, capture)

    torch.cuda._lazy_call(protect)


def _use_private_pools(torch: Any, capture: Capture) -> None:
    """Send the capture's tensors to two of PyTorch's private pools. One serves the capturing
    thread, on any forked stream, and the other the capturing stream, for autograd's threads."""
    calls, device = vars(torch._C), capture.device
    # Before PyTorch 2.8 these functions have other names.
    by_thread = calls.get("_cuda_beginAllocateCurrentThreadToPool")
    end = calls.get("_cuda_endAllocateToPool") or calls["_cuda_endAllocateCurrentStreamToPool"]
    for begin in (
        by_thread or calls["_cuda_beginAllocateToPool"],
        calls["_cuda_beginAllocateCurrentStreamToPool"],
    ):
        pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.ExternalStream(handle_of(capture.stream), device)):
            begin(device, pool)
        capture.on_close.append(partial(_once, [partial(end, device, pool)]))
        capture.on_gone.append(partial(_once, [partial(calls["_cuda_releasePool"], device, pool)]))


def _once(steps: list[Callable[[], object]]) -> None:
    if steps:
        steps.pop()()


def drop_workspaces() -> None:
    """Free PyTorch's cuBLAS workspaces. It keeps one for each stream, in the pool that served that
    stream's first matrix product."""
    if (torch := _with_cuda()) and torch.cuda.is_initialized() and not _has_own_cache(torch):
        torch._C._cuda_clearCublasWorkspaces()


def watch() -> None:
    """Wrap `CUDAGraph`, so that its captures are scanned as they end and its replays are seen."""
    if torch := _with_cuda():
        _watch(torch)


@functools.cache
def _watch(torch: Any) -> None:
    graph = torch.cuda.CUDAGraph
    end = "capture_end_pre" if hasattr(graph, "capture_end_pre") else "capture_end"
    for name, around in (end, _end), ("replay", _replay):
        setattr(graph, name, wrapped(getattr(graph, name), partial(around, torch)))


def wrapped(method: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        return around(graph, partial(method, graph, *arguments, **keywords))

    return wrapper


def _end(torch: Any, graph: Any, end_capture: Callable[[], None]) -> None:
    stream = torch.cuda.current_stream()
    device, key = get_device(stream.device_index), key_of(stream.cuda_stream)
    with driver.relaxed(device.index):
        graph._allocator_capture = capture = captures.known(capture_on(key))
    if capture or captures.open_now(_core.thread_serial()):
        capturing.end(device, key, end_capture, returns_graph=False)
    else:
        end_capture()


def _replay(torch: Any, graph: Any, replay: Callable[[], None]) -> None:
    capture = getattr(graph, "_allocator_capture", None)
    if capture and (memory := launching.needs_order(capture)) and memory.orders:
        place = Place(capture.device, key_of(torch.cuda.current_stream(capture.device).cuda_stream))
        launching.launch(memory, replay, Launch(place, None))
    else:
        replay()


captures.on_external.append(watch)
