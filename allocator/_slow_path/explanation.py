"""Errors that give every reason: for each source of memory, why it did not serve the request."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from .. import _core
from .._cuda import driver
from .._device import captures
from .._device.filters import ALL_CACHED, FENCEABLE
from .._errors import CacheLimitError, FragmentationError
from .._history import nvtx, recording
from .._history.holders import Holders
from .._sizes import format_bytes as size_of
from .._stores.extents import find_fit
from .recovery import Attempts
from .request import Request

_Error = TypeVar("_Error", bound=MemoryError)
_LARGEST_LOGGED = 2**63 - 1
_HOLDERS_NAMED = 5


class Exhausted(MemoryError):
    """Its attributes are those of `OutOfMemoryError`. A client raises its library's error."""


def _with_facts(error: _Error, request: Request, **facts: object) -> _Error:
    vars(error).update(
        facts, requested_bytes=request.size, pool=request.pool.name, device=request.device.index
    )
    return error


def _log(
    request: Request,
    free: int,
    reasons: dict[str, str],
    advice: list[str],
    is_oom: bool,
    ruled_out: Sequence[str] = (),
) -> None:
    pool, size = request.pool, min(request.size, _LARGEST_LOGGED)
    note = {
        "limit": pool.overall.limit,
        "pool_limit": pool.budget.limit,
        "reasons": dict(reasons),
        "ruled_out": list(ruled_out),
        "advice": list(advice),
    }
    _core.log_failure(
        pool.core, free, size, request.place.stream, request.place.capture, note, is_oom
    )


def _refusal(kind: type[_Error], request: Request, option: str, reason: str, advice: str) -> _Error:
    """The error of a request that could have been served, had an option not forbidden it."""
    if recording.is_on():
        with driver.relaxed(request.device.index):
            _log(request, driver.free_bytes(), {option: reason}, [advice], is_oom=False)
    return kind(f"{reason} {advice}")


def _subject(request: Request) -> str:
    return (
        f"{size_of(request.size)} for pool {request.pool.name!r} on device {request.device.index}"
    )


def cache_limit(request: Request) -> CacheLimitError:
    pool = request.pool
    cached, limit = pool.overall.core.cached, pool.budget.limit or pool.overall.limit
    bound = f"the limit of {size_of(limit)}" if pool.room() < request.rounded else "the device"
    error = _refusal(
        CacheLimitError,
        request,
        "fail_on_cache_limit_hit",
        f"{_subject(request)} fits {bound} only if some of the {size_of(cached)} of cache is "
        "released, which fail_on_cache_limit_hit forbids.",
        "Call allocator.empty_cache() at a point that can afford it, or raise the limit.",
    )
    return _with_facts(error, request, cached_bytes=cached, limit=limit)


def fragmentation(request: Request, figures: dict[str, int]) -> FragmentationError:
    allowed = request.pool.options.max_fragments
    error = _refusal(
        FragmentationError,
        request,
        "max_fragments",
        f"{_subject(request)} needs new memory, while {size_of(figures['fragmented_bytes'])} lies "
        f"free in {figures['fragments']} pieces and max_fragments is {allowed}.",
        "Give long-lived arrays a pool of their own, or use expandable=True.",
    )
    facts = {
        name: figures[name] for name in ("fragments", "fragmented_bytes", "largest_free_bytes")
    }
    return _with_facts(error, request, max_fragments=allowed, **facts)


def out_of_memory(request: Request, attempts: Attempts) -> Exhausted:
    """Build the error that gives every reason. It needs the device's lock."""
    found, pool = _Diagnosis(request, attempts), request.pool
    ranked = sorted(found.reasons(), key=lambda reason: not reason[2])
    reasons, advice = {source: text for source, text, _ in ranked}, list(found.advice())
    ruled_out = [source for source, _, applies in ranked if not applies]
    _log(request, found.free, reasons, advice, is_oom=True, ruled_out=ruled_out)
    nvtx.mark("out of memory", request.size, request.device.index)
    if found.holders:
        reasons = {"live arrays": found.holders.in_one_line(), **reasons}
    error = Exhausted(f"Out of memory allocating {request.size:,} bytes")
    error.__cause__ = attempts.callback_errors[0] if attempts.callback_errors else None
    kinds = "reserved", "allocated", "cached", "pending", "graph", "fragmented", "largest_free"
    return _with_facts(
        error,
        request,
        **{f"{kind}_bytes": found.overall[f"{kind}_bytes"] for kind in kinds},
        limit=pool.overall.limit,
        pool_limit=pool.budget.limit,
        pool_bytes={other.name: other.core.reserved for other in found.pools},
        device_free_bytes=found.free,
        device_total_bytes=pool.overall.device_bytes,
        capture_open=found.capture_open,
        reasons=reasons,
        ruled_out=ruled_out,
        advice=advice,
        holders=found.holders,
    )


class _Diagnosis:
    def __init__(self, request: Request, attempts: Attempts) -> None:
        self.request, self.attempts, self.pool = request, attempts, request.pool
        self.pools = [
            p for p in request.allocator.pools_on(request.device.index) if not p.is_overflow
        ]
        cores = tuple(pool.core for pool in self.pools)
        self.overall = _core.measure(self.pool.overall.core, cores)
        self.own = _core.measure(self.pool.core, (self.pool.core,))
        self.free = driver.free_bytes()
        self.capture_open = attempts.capture_open or bool(request.place.capture)
        device_bytes = self.pool.overall.device_bytes
        self.held_by_others = max(0, device_bytes - self.free - self.overall["reserved_bytes"])
        # What no stream has taken yet, as in a reserve, is as good as the request's own.
        own = FENCEABLE._replace(stream=request.place, lends=False)
        cached = [_core.bytes_within(self.pool.core, each) for each in (ALL_CACHED, own)]
        self.on_other_streams = max(0, cached[0] - cached[1])
        self.limited = self.pool.has_limit and self.pool.room() < request.rounded
        # Past its own limit, only the pool's own memory is in the way.
        self.at_own_limit = self.pool.budget.room < request.rounded
        self.in_the_way = [self.pool] if self.at_own_limit else self.pools
        self.figures = self.own if self.at_own_limit else self.overall
        self.holders = self._holders() if recording.is_on() else Holders()

    def _holders(self) -> Holders:
        blocks = recording.live_blocks({pool.core: pool.name for pool in self.in_the_way})
        return Holders.of(blocks, "Held at the failure", recording.attribution(), _HOLDERS_NAMED)

    def reasons(self) -> Iterator[tuple[str, str, object]]:
        """Yield each source of memory, why it did not serve, and whether it mattered."""
        attempts, figures = self.attempts, self.figures
        # Nothing that is held or freed matters to a request that could never fit.
        could_fit = not attempts.hopeless
        if self.request.purpose:
            yield "request", f"it is for {self.request.purpose}", True
        yield "limit", self._limit(), self.limited
        yield "fragmentation", self._fragmentation(), could_fit and self.own["fragments"]
        yield "other streams", self._other_streams(), could_fit and self.on_other_streams
        pending = self._amount("pending", "waits for recorded streams")
        yield "pending frees", pending, could_fit and figures["pending_bytes"]
        idle = attempts.released_bytes or any(pool.core.idle for pool in self.in_the_way)
        yield "idle segments", self._idle(), could_fit and idle
        for pool in self.pools:
            if pool.name != "default" or pool is not self.pool:
                core, state = pool.core, " (closed)" * pool.budget.closed
                usage = f"{size_of(core.allocated)} in use of {size_of(core.reserved)} held"
                kept = f", with a reserve of {size_of(core.reserve)}" * bool(core.reserve)
                kept += f", and {size_of(core.paused_bytes)} paused" * core.paused
                applies = could_fit and pool in self.in_the_way and (core.reserved or core.paused)
                yield f"pool {pool.name!r}{state}", usage + kept, applies
        graphs = self._amount("graph", "is held for graphs, captured or being captured")
        yield "graphs", graphs, could_fit and figures["graph_bytes"]
        yield "capture", self._capture(), could_fit and self.capture_open
        collector = self._skipped() or "ran, and did not free enough"
        yield "garbage collector", collector, could_fit and not attempts.collected
        callbacks = self.request.allocator.oom_callbacks
        yield "on_oom callbacks", self._callbacks(), could_fit and callbacks
        if most := self.pool.options.overflow:
            yield "overflow", self._overflow(most), not self.request.purpose
        yield "device", self._device(), not self.limited or self.free < self.request.rounded

    def _amount(self, kind: str, verb: str) -> str:
        count = self.figures[f"{kind}_bytes"]
        return f"{size_of(count)} {verb}" if count else "none"

    def _limit(self) -> str:
        parts = [
            f"{size_of(budget.core.reserved)} reserved of {whose} {size_of(budget.limit)}"
            + f", beside {size_of(budget.older_bytes)} from before install()"
            * bool(budget.older_bytes)
            + (", which leaves too little" if budget.room < self.request.rounded else "")
            for whose, budget in (
                ("this pool's", self.pool.budget),
                ("the overall", self.pool.overall),
            )
            if budget.limit
        ]
        return "; ".join(parts) or "off"

    def _overflow(self, most: int) -> str:
        allocator = self.request.allocator
        used = sum(each.core.in_use for each in list(allocator.overflow_budgets.values()))
        most = min(most, allocator.options.overflow or most)
        return f"{size_of(used)} of host memory is in use, and overflow={size_of(most)} has no room"

    def _fragmentation(self) -> str:
        own = self.own
        largest = f"the largest free piece is {size_of(own['largest_free_bytes'])}"
        if not own["fragments"]:
            return f"none; {largest}"
        pieces = f"{own['fragments']} piece" + "s" * (own["fragments"] > 1)
        return (
            f"{size_of(own['fragmented_bytes'])} is free in {pieces} beside live arrays; {largest}"
        )

    def _other_streams(self) -> str:
        held = f"{size_of(self.on_other_streams)} is cached for them"
        if not self.pool.options.share_streams:
            return f"off (share_streams=False); {held}"
        if not self.on_other_streams:
            return "nothing is cached for them"
        return f"{held}, " + (
            "and a capture forbids the fence that would free it up"
            if self.capture_open
            and find_fit(self.pool.core, self.request.rounded, self.request.large, ALL_CACHED)
            else "in pieces that are too small"
        )

    def _idle(self) -> str:
        idle = sum(pool.core.idle for pool in self.in_the_way)
        released = self.attempts.released_bytes
        done = f"released {size_of(released)}, which was not enough" if released else ""
        why = self._skipped() or "not released, as that would not be enough"
        left = f"{size_of(idle)} idle, {why}" if idle else ""
        return "; ".join(filter(None, (done, left))) or "none"

    def _capture(self) -> str:
        if not self.capture_open:
            return "none is open"
        return "a CUDA graph capture is open, so less can be released"

    def _skipped(self) -> str:
        if self.attempts.hopeless:
            return "skipped, since the request is larger than the limit or the device"
        return ""

    def _callbacks(self) -> str:
        attempts = self.attempts
        if not self.request.allocator.oom_callbacks:
            return "off (none is registered)"
        if attempts.inside_callback:
            return "skipped, since this request comes from one"
        if self.request.place.capture:
            return "skipped, since their work would be captured"
        if attempts.collected and not attempts.callback_calls:
            return "skipped, since freeing in their pools would not help"
        raised = "".join(f"; one raised {error!r}" for error in attempts.callback_errors)
        return self._skipped() or f"{attempts.callback_calls} call(s) freed too little{raised}"

    def _device(self) -> str:
        return (
            f"{size_of(self.free)} free of {size_of(self.pool.overall.device_bytes)}; "
            f"this allocator holds {size_of(self.overall['reserved_bytes'])}, and other libraries "
            f"and processes hold {size_of(self.held_by_others)}"
        )

    def advice(self) -> Iterator[str]:
        wanted, options = self.request.rounded, self.pool.options
        if self.limited:
            yield f"Raise the limit by at least {size_of(wanted - self.pool.room())}."
        if options.overflow and not self.request.purpose:
            yield "Raise overflow, if the host has the memory."
        if self.attempts.hopeless:
            yield "Ask for less at a time: process the data in pieces, or check the array's shape."
            return
        if self.capture_open and self.figures["cached_bytes"]:
            yield "Call allocator.empty_cache() before the capture begins, or retry after it ends."
        room = max(0, min(self.pool.room(), self.free))
        fragmented = self.figures["fragmented_bytes"] + room >= wanted > room
        if fragmented and not options.expandable:
            yield "Use expandable=True, which can put the fragmented memory to use."
        if fragmented:
            yield "Give long-lived arrays a pool of their own, with allocator.mempool()."
        if self.on_other_streams and not options.share_streams:
            yield "Turn share_streams on."
        if self.figures["graph_bytes"] and captures.any_closed_graph_lives():
            yield "Drop graphs that are no longer needed, or capture them into one pool=."
        if not self.limited and self.held_by_others >= wanted - room > 0:
            yield "Empty other libraries' caches, as with allocator.on_oom(torch.cuda.empty_cache)."
        if not self.figures["allocated_bytes"]:
            yield "Ask for less at a time" + ("." if self.limited else ", or use a larger device.")
            return
        only = f"pool={self.pool.name!r}" * self.at_own_limit
        whose = " in this pool" * self.at_own_limit
        lines = (
            f"allocator.holders({only}) lists the lines that hold the rest"
            if self.holders
            else "`python -m allocator run --report FILE` shows which lines hold the rest"
        )
        yield (
            f"Free some of the {size_of(self.figures['allocated_bytes'])} of live arrays{whose}. "
            f"Cached FFT plans count (cupy.fft.config.get_plan_cache().clear()), and {lines}."
        )
