"""Every capture that the allocator has seen, from its beginning until its graph is gone.

Destructors look captures up too, so nothing here needs a lock unless its docstring says so. The C
runtime records which captures are open.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .. import _core
from .._cuda.streams import Place, capture_on, handle_of
from . import unmet

# Clients' hooks. Each is given a capture of the calling thread, and makes it keep alive what the
# graph will need, such as FFT plans.
keepers: list[Callable[["Capture"], object]] = []
# Listeners that are called whenever another library's capture is met.
on_external: list[Callable[[], object]] = []
# Hooks that run at each `reap`, so that clients can drop what graphs turn out not to need.
on_reap: list[Callable[[], object]] = []

_living: dict[int, "Capture"] = {}
by_executable: dict[int, "Capture"] = {}
_gone: set[int] = set()
_closed: set[int] = set()  # captures that closed with `on_close` steps still to run
_asked_on: dict[tuple[int, int], int] = {}  # (thread, device) -> stream; see `asking_at`


class Capture:
    external = True  # Another library began it, so its end may pass unseen.
    has_ended = False  # It is known to have ended, and not merely presumed to have.
    launches_are_seen = False  # A client intercepts the graph's launches, and can order them.
    # The busy stream whose cache it may use, since its launches will follow that stream's work
    follows: Place | None = None
    wants_scans = False  # Set by `ask_for_scans`.
    executable = 0  # the handle by which its client knows the finished graph

    def __init__(self, place: Place) -> None:
        self.place = place
        self.device, self.stream, self.key = place
        self.home = self.stream  # the stream whose work it follows, on which its warm-up ran
        self.uses = _core.GraphUses(self.key)
        self.allocated_in: set[int] = set()  # the ids of pools
        self.kept: dict[int, object] = {}
        # These run before the final scan, so they may add nodes.
        self.before_end: list[Callable[[], object]] = []
        self.on_close: list[Callable[[], object]] = []
        self.on_gone: list[Callable[[], object]] = []
        self._thread = _core.thread_serial()
        _core.watch_graph(handle_of(self.stream))
        unmet.note_met(self.key)

    @property
    def gone(self) -> bool:
        _core.collect_gone_graphs(_gone)
        return self.key in _gone or self.key not in _living

    @property
    def is_open(self) -> bool:
        return self.key in dict(_core.open_captures())

    @property
    def on_this_thread(self) -> bool:
        return (self.key, _core.thread_serial()) in _core.open_captures()

    @property
    def pool_ids(self) -> set[int]:
        """Return the ids of the pools whose memory the graph may use."""
        return self.allocated_in.union(*self.uses.pool_ids())

    def scan(self, stream: int, *, thorough: bool = True) -> bool:
        """Find the blocks that the graph's new nodes use.

        No other thread may be adding nodes, since a graph has no lock. Return False if the stream
        is not in this capture, or the scan was put off.
        """
        return self.uses.scan(handle_of(stream), thorough, self.external)

    def decide_now(self) -> None:
        """Free dropped arrays that the graph has not used so far, rather than fail a request."""
        if self.on_this_thread and (self.stream < 0 or _core.is_tracked(self.stream)):
            self.uses.scan(handle_of(self.stream), True, True)
        elif self.launches_are_seen and _core.is_tracked(self.stream):
            self.uses.scan_from_outside(self.stream)

    def ask_for_scans(self) -> None:
        """Make the capturing threads scan the graph whenever they free or miss."""
        self.wants_scans = True
        _core.scan_on_free(self.key)

    def keep(self, *objects: object) -> None:
        self.kept.update(zip(map(id, objects), objects, strict=True))

    def open_here(self) -> None:
        """Mark the capture open on this thread. From now on, any thread's frees wait for a scan."""
        thread = _core.thread_serial()
        if (self.key, thread) in _core.open_captures():
            return
        for keep_for_client in keepers:
            keep_for_client(self)
        self._thread = thread
        self.uses.reopen()
        _core.set_capture_open(self.place, True)
        if self.external:
            self.ask_for_scans()
            for listener in on_external:
                listener()

    def close(self, *, failed: bool = False, scanned: bool = False) -> None:
        """Mark the capture closed. Unless it was `scanned` to its end, the graph holds every block
        that is live now."""
        if failed:
            _gone.add(self.key)
        elif scanned or (self.on_this_thread and not self.gone):
            for keep_for_client in keepers:
                keep_for_client(self)
        if self.on_close:
            _closed.add(self.key)
        self.has_ended |= scanned or failed or not self.external
        self.uses.close(scanned)
        _core.set_capture_open(self.place, False)

    def release(self, discarded: list[object]) -> None:
        """Forget a graph that is gone, and move the objects that it kept to `discarded`. It needs
        the device's lock."""
        if _core.open_captures() and self.is_open:
            self.close()
        while self.on_close:
            _run_last(self.on_close)
        _closed.discard(self.key)
        self.uses.release()
        while self.on_gone:
            _run_last(self.on_gone)
        discarded += self.kept.values()
        self.kept.clear()
        # The driver may have reused the handle for another graph.
        if by_executable.get(self.executable) is self:
            del by_executable[self.executable]
        _living.pop(self.key, None)
        _gone.discard(self.key)

    def still_open(self) -> bool:
        """Return whether the capture may still be open, asking the driver where that is safe.

        Any thread but the capturing one needs the device's lock. The capturing thread takes that
        lock before it leaves an untracked stream, so the handle stays valid meanwhile.
        """
        if self.gone:
            return False
        ongoing, is_here = (self.key, _core.CAPTURE_BROKEN), self.on_this_thread
        if _core.is_tracked(self.stream):
            return capture_on(self.stream) in ongoing
        thread = _core.thread_serial() if is_here else self._thread
        streams = _core.current_streams(thread)
        current = _asked_on.get((thread, self.device), dict(streams or ()).get(self.device, 0))
        if is_here:
            return capture_on(current) in ongoing or not (self.external or current == self.stream)
        if not self.external or streams is None:
            return not self.external
        return current <= 0 or capture_on(current) in ongoing


@contextmanager
def asking_at(place: Place, lock: _core.Lock) -> Iterator[None]:
    """During a request, have `still_open` ask the request's stream instead of the current one.

    Otherwise a capture on an untracked stream that is not current would seem to have ended.
    """
    if not place.capture:
        yield
        return
    try:
        _asked_on[_core.thread_serial(), place.device] = place.stream
        yield
    finally:
        with lock:  # Another thread may be asking the stream.
            _asked_on.pop((_core.thread_serial(), place.device), None)


def at(place: Place, *, begun_here: bool = False) -> Capture | None:
    """Return the place's capture, registering it if new. A broken one has no graph: return None."""
    if place.capture in (0, _core.CAPTURE_BROKEN):
        return None
    capture = _living.get(place.capture) or _living.setdefault(place.capture, Capture(place))
    capture.external &= not begun_here
    if begun_here or capture.external:  # An external capture is open on any thread that meets it.
        capture.open_here()
    return capture


def on_stream(device: int, stream: int) -> Capture | None:
    return at(Place(device, stream, capture_on(stream)))


def known(key: int) -> Capture | None:
    return _living.get(key)


def open_now(thread: int | None = None) -> list[Capture]:
    """Return the captures not yet seen to end, on one thread or on any."""
    found = []
    for key, where in _core.open_captures():
        if thread in (None, where) and (capture := _living.get(key)) and capture not in found:
            found.append(capture)
    return found


def stop_holding_transient_blocks() -> None:
    """Let go of blocks that other threads have both allocated and freed during an open capture."""
    for capture in open_now():
        capture.uses.drop_transient()


def any_graph_lives() -> bool:
    _core.collect_gone_graphs(_gone)
    return len(_living) > sum(key in _living for key in _gone.copy())


def living() -> list[Capture]:
    return [capture for capture in list(_living.values()) if not capture.gone]


def any_closed_graph_lives() -> bool:
    return len(_living) > len(open_now())


def reap(device: int, discarded: list[object]) -> None:
    """Run the steps of captures that have closed or gone, and move the objects that gone graphs
    kept to `discarded`. It needs the device's lock."""
    for step in on_reap:
        step()
    _core.collect_gone_graphs(_gone)
    for key in sorted(_gone.union(_closed)) if _gone or _closed else ():
        capture = _living.get(key)
        if not capture:
            _gone.discard(key)
        elif capture.device != device:
            continue
        elif key in _gone:
            capture.release(discarded)
        elif not capture.is_open:
            while capture.on_close and not capture.external:
                _run_last(capture.on_close)
            _closed.discard(key)


def _run_last(steps: list[Callable[[], object]]) -> None:
    """Run the last step, and only then remove it. An interrupted step runs again next time, so each
    must be idempotent."""
    index = len(steps) - 1
    steps[index]()
    del steps[index]
