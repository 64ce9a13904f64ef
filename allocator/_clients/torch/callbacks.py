"""What csrc/clients/torch.c calls with the GIL. An exception here is thrown on as PyTorch's."""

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
    """Returns whether it replaces another, which tensors may have opened again."""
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
    """The default stream has the same handle on every device, and PyTorch does not say which."""
    for device in [each.index for each in devices_in_use()] if stream <= LEGACY else [None]:
        place = deferred.place_of_use(stream, device)
        streams.report(place.device, stream)
        # A free is seen to later, when a bare handle can no longer be trusted.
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
    """Those of all pools together."""
    allocator = _allocator[0]
    parts = tuple(each.core for each in allocator.pools_on(device))
    return _core.measure(allocator.budget(device).core, parts)


def describe(error: BaseException) -> tuple[bytes, bool]:
    """Its message, and whether memory ran out. Other libraries look for PyTorch's first words."""
    is_oom = isinstance(error, Exhausted)
    if is_oom:
        message = f"CUDA out of memory. {as_cupys(vars(error))}"
    else:
        message = f"{type(error).__name__}: {error}"
    return message.replace("\0", " ").encode(errors="backslashreplace"), is_oom
