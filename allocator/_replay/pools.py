"""A trace's named pools, on our allocator or on CuPy's pool."""

from collections.abc import Callable
from typing import Any

from .. import _core
from .._api.named_pools import Pool
from .._clients.cupy.memory import cupys_errors
from .._device import captures
from .._device.device import get_device
from .._pools import contexts
from .._slow_path import lifetime
from .trace import Step, Trace


class OnePool:
    """CuPy's pool serves every name, with no options or pauses, and keeps nothing for graphs."""

    def __init__(self, whole: Any) -> None:
        self._whole = whole

    def malloc_of(self, pool: int) -> Callable[[int], Any]:
        return self._whole.malloc  # type: ignore[no-any-return]

    def set_options(self, pool: int, options: dict[str, Any]) -> None:
        pass

    def peak_overflow_bytes(self) -> int:
        return 0

    def trim(self, pool: int) -> None:
        self._whole.free_all_blocks()

    def close(self, pool: int) -> None:
        self.trim(pool)

    def pause(self, pool: int) -> None:
        pass

    def resume(self, pool: int) -> None:
        pass

    def retry(self, pool: int, size: int) -> None:
        self.malloc_of(pool)(size)

    def begin_capture(self, stream: Any, step: Step) -> None:
        stream.begin_capture()


class NamedPools(OnePool):
    """The named pools of a `CachingPool`, which need not be installed. Each opens on first use."""

    def __init__(self, whole: Any, trace: Trace) -> None:
        super().__init__(whole)
        self._allocator = whole._allocator
        self._names = trace.pool_names
        self._pausing = trace.pausing_pools
        self._open: dict[int, Pool] = {}

    def _get(self, pool: int, options: dict[str, Any] | None = None) -> Pool:
        if pool not in self._open:
            given = (options or {}) | ({"expandable": True} if pool in self._pausing else {})
            if given.get("reserve"):
                with cupys_errors():
                    state = lifetime.open_reserved_pool(
                        self._allocator, self._names[pool], given, 0
                    )
            else:
                state = lifetime.open_pool(self._allocator, self._names[pool], given)
            self._open[pool] = Pool(self._allocator, state)
        return self._open[pool]

    def malloc_of(self, pool: int) -> Callable[[int], Any]:
        return self._get(pool).malloc if pool else super().malloc_of(pool)

    def set_options(self, pool: int, options: dict[str, Any]) -> None:
        target = self._get(pool, options) if pool else self._whole
        target._budget().set_limit(options.get("limit", 0))

    def peak_overflow_bytes(self) -> int:
        cores = [budget.core for budget in self._allocator.overflow_budgets.values()]
        return sum(_core.measure(core, ())["peak_allocated_bytes"] for core in cores)

    def trim(self, pool: int) -> None:
        self._get(pool).trim()

    def close(self, pool: int) -> None:
        if pool in self._open:
            self._open[pool].close()

    def pause(self, pool: int) -> None:
        try:
            self._get(pool).pause(keep=False)
        except RuntimeError as error:  # Short of room, a capture has taken another pool's segment.
            raise MemoryError(str(error)) from None

    def resume(self, pool: int) -> None:
        self._get(pool).resume()

    def retry(self, pool: int, size: int) -> None:
        if self._get(pool).is_paused:
            self.resume(pool)
        else:
            super().retry(pool, size)

    def begin_capture(self, stream: Any, step: Step) -> None:
        state = self._get(step.pool)._state
        contexts.enter(state.routes, self._allocator.default.routes)
        try:
            stream.begin_capture()
        finally:
            contexts.leave(state.routes)
        device = get_device(stream.device_id)
        with device.lock:
            if step.shared and (capture := captures.on_stream(device.index, stream.ptr)):
                state.share_memory_with(capture)


def is_ours(whole: Any) -> bool:
    return hasattr(whole, "_allocator")


def give_back(whole: Any) -> None:
    """Release all of a pool's memory, reserves included."""
    if is_ours(whole):
        lifetime.close(whole._allocator)
    whole.free_all_blocks()


def pools_of(whole: Any, trace: Trace) -> OnePool:
    return NamedPools(whole, trace) if is_ours(whole) else OnePool(whole)
