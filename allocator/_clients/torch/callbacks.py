"""Functions that csrc/clients/torch.c calls with the GIL. It rethrows their errors as PyTorch's."""

from fractions import Fraction

from ... import _core
from ..._cuda import access
from ..._cuda.streams import LEGACY
from ..._device import captures, deferred
from ..._device.device import devices_in_use, get_device
from ..._history import tracing
from ..._pools.pool import Allocator
from ..._slow_path import emptying, lifetime
from ..._slow_path.explanation import Exhausted
from ..cupy.memory import as_cupys
from . import graphs, streams

_allocator: list[Allocator] = []

begin_graph_pool = graphs.begin_pool
end_graph_pool = graphs.end_pool


def serve_from(allocator: Allocator) -> bool:
    """Serve from this allocator, and return whether it replaces another. That one is closed again,
    since tensors allocated after `uninstall()` may have reopened it."""
    replaced, _allocator[:] = _allocator[:], [allocator]
    _core.torch_use_pool(allocator.default.routes)
    for each in replaced:
        lifetime.abandon(each)
    return bool(replaced)


def serve(pool: _core.Routes, size: int, device: int, stream: int) -> _core.Block | None:
    place = streams.place_of(device, stream)
    with captures.asking_at(place, get_device(device).lock):
        if place.capture:
            graphs.join_pool(place)
        return pool.serve(size, place)


def begin_request(size: int, device: int, stream: int) -> tracing.Finish:
    return tracing.begin_request(streams.place_of(device, stream), size)


def record_stream(address: int, stream: int) -> None:
    """Record a stream's use of a tensor. A default stream is recorded on every device in use, since
    its handle is the same on all, and PyTorch does not say which it means."""
    for device in [each.index for each in devices_in_use()] if stream <= LEGACY else [None]:
        place = deferred.place_of_use(stream, device)
        streams.report(place.device, stream)
        # The free is processed later, when a bare handle may no longer be valid.
        keeper = None if streams.is_never_destroyed(place.device, stream) else stream
        _core.record_use_at(address, place, keeper)


def empty_cache() -> None:
    tracing.catch_up()
    emptying.empty_cache(_allocator[0])
    tracing.catch_up()


def set_memory_fraction(fraction: float, device: int) -> None:
    _allocator[0].budget(device).set_limit(Fraction(fraction) or 1)  # 0 would be no limit


def admit_peer(owner: int, user: int) -> None:
    with get_device(owner).locked():
        access.admit(owner, user)


def figures(device: int) -> dict[str, int]:
    """Return the statistics of all the device's pools together."""
    allocator = _allocator[0]
    parts = tuple(each.core for each in allocator.pools_on(device))
    return _core.measure(allocator.budget(device).core, parts)


def describe(error: BaseException) -> tuple[bytes, bool]:
    """Return the error's message, and whether memory ran out. An out-of-memory message starts as
    PyTorch's does, since other libraries look for those words."""
    is_oom = isinstance(error, Exhausted)
    if is_oom:
        message = f"CUDA out of memory. {as_cupys(vars(error))}"
    else:
        message = f"{type(error).__name__}: {error}"
    return message.replace("\0", " ").encode(errors="backslashreplace"), is_oom
