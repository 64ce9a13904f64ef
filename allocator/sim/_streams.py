"""Streams: their creation and destruction, and the order of their work."""

from sys import is_finalizing

from allocator.sim._captures import ACTIVE, CaptureRules, break_captures
from allocator.sim._capturing import Capturing
from allocator.sim._contexts import Context, Contexts, Thread
from allocator.sim._errors import Status, require
from allocator.sim._graphs import Graphs
from allocator.sim._monitor import Monitor
from allocator.sim._nodes import Node
from allocator.sim._stream_table import LEGACY, NON_BLOCKING, PER_THREAD, Stream, StreamTable
from allocator.sim._work import MARKER, Lane, Operation, Scheduler, Work


class Streams:
    def __init__(
        self,
        monitor: Monitor,
        contexts: Contexts,
        scheduler: Scheduler,
        rules: CaptureRules,
        graphs: Graphs,
    ) -> None:
        self._monitor = monitor
        self._contexts = contexts
        self._scheduler = scheduler
        self._rules = rules
        self._graphs = graphs
        self._table = StreamTable(monitor, contexts)
        self.resolve = self._table.resolve
        self.capturing = Capturing(contexts, self._table, rules, graphs)
        # Blocking streams that were given work since the legacy stream last was.
        self._ahead_of_legacy: dict[Context, set[Lane]] = {}
        # The last work that all of a context's later work follows, on any stream
        self._barriers: dict[Context, Operation] = {}
        for context in contexts.primary:
            self.open_context(context)
        contexts.on_thread_exit = self._remove_own_streams

    # Creation and destruction

    def open_context(self, context: Context) -> None:
        self._table.add_legacy(context)
        self._ahead_of_legacy[context] = set()

    def close_context(self, context: Context) -> None:
        for stream in [each for each in self._table.live.values() if each.lane.context is context]:
            self._remove(stream)
        del self._ahead_of_legacy[context]
        self._barriers.pop(context, None)

    def create(self, flags: int = 0, priority: int = 0) -> int:
        require(flags in (0, NON_BLOCKING))
        self._rules.doubtful_call()
        return self._table.add(self._contexts.current(), flags, priority).handle

    def destroy(self, stream: int) -> None:
        require(stream not in (0, LEGACY, PER_THREAD), Status.INVALID_HANDLE)
        doomed = self.resolve(stream)
        self._rules.doubtful_call()
        was_capturing = doomed.capture is not None
        self._remove(doomed)
        if was_capturing and self._monitor.strict and not is_finalizing():
            self._monitor.forbid(f"destruction of stream {stream:#x} while it is capturing")

    def get_id(self, handle: int) -> int:
        stream = self.resolve(handle)
        if stream.capture is not None:
            break_captures([stream.capture], Status.STREAM_CAPTURE_UNSUPPORTED)
        return stream.id

    def _remove(self, stream: Stream) -> None:
        if stream.capture is not None:
            self.capturing.leave(stream, stream.capture)
        self._table.remove(stream)
        if stream.lane.last is None:
            self._ahead_of_legacy[stream.lane.context].discard(stream.lane)

    def _remove_own_streams(self, thread: Thread) -> None:
        for context, handle in thread.own_streams.items():
            if not context.destroyed:
                self._remove(self._table.live[handle])

    # Order

    def use(self, handle: int) -> Stream:
        """Resolve a stream that is about to be given work, or waited for."""
        stream = self.resolve(handle)
        if self._rules.open:
            if stream.is_legacy and (captures := self.capturing.blocking(stream.lane.context)):
                break_captures(captures, Status.STREAM_CAPTURE_IMPLICIT)
            if stream.capture is not None:
                require(stream.capture.state == ACTIVE, Status.STREAM_CAPTURE_INVALIDATED)
        return stream

    def use_for_launch(self, handle: int) -> Stream:
        """Like `use`, but first wait for other threads' frees on the stream's device."""
        if self._scheduler.waiting_frees:
            self._scheduler.wait_to_launch(self.resolve(handle).lane.context.device)
        return self.use(handle)

    def submit(self, stream: Stream, work: Work) -> Operation | None:
        """Queue work, or capture it and return None."""
        if stream.capture is not None:
            self.capturing.add_node(stream, stream.capture, Node(work, stream.frontier))
            return None
        self._scheduler.limit_backlog()
        return self.enqueue(stream, work)

    def enqueue(self, stream: Stream, work: Work, *also_after: Operation | None) -> Operation:
        lane = stream.lane
        after = [*self._predecessors(stream), *also_after]
        lane.last = self._scheduler.add(lane, work, after)
        if stream.is_legacy:
            self._ahead_of_legacy[lane.context].clear()
        elif stream.is_blocking:
            self._ahead_of_legacy[lane.context].add(lane)
        return lane.last

    def serialize(self, work: Work, contexts: set[Context]) -> None:
        """Queue work after all that these contexts have, and before all that they are given."""
        self._rules.unsafe_call()
        operation = self.enqueue(self.use(LEGACY), work, *self._scheduler.queued_in(contexts))
        for context in contexts:
            self.enqueue(self._table.legacy[context], MARKER, operation)
            self._barriers[context] = operation

    def mark(self, stream: Stream) -> Operation | None:
        """Return an operation that ends all that new work would follow, or None if that is done."""
        before = self._predecessors(stream)
        if not before:
            return None
        if before == [stream.lane.last]:
            return stream.lane.last
        return self.enqueue(stream, MARKER)

    def _predecessors(self, stream: Stream) -> list[Operation]:
        own = stream.lane.last
        before = [own] if own else []
        if stream.is_legacy:
            if ahead := self._ahead_of_legacy[stream.lane.context]:
                ahead -= {lane for lane in ahead if lane.last is None}
                before += [lane.last for lane in ahead if lane.last]
        elif stream.is_blocking:
            legacy = self._table.legacy[stream.lane.context].lane.last
            if legacy and not (own and own.serial > legacy.serial):
                before.append(legacy)
        barrier = self._barriers.get(stream.lane.context)
        if barrier and barrier.finished_at is None and not (own and own.serial >= barrier.serial):
            before.append(barrier)
        return before

    def query(self, stream: int) -> int:
        """Poll a stream, queueing nothing. Only the legacy stream answers for other streams."""
        asked = self._use_from_host(stream)
        self._monitor.spend("cudaStreamQuery")
        covers_others = asked.is_legacy and asked.lane.context.device.legacy_query_covers_others
        work = self._predecessors(asked) if covers_others else [asked.lane.last]
        return 0 if self._scheduler.poll(work) else Status.NOT_READY.value

    def synchronize(self, stream: int) -> None:
        self.wait_for(self._use_from_host(stream))

    def wait_for(self, stream: Stream) -> None:
        self._scheduler.wait(self._predecessors(stream))

    def synchronize_context(self, handle: int = 0) -> None:
        """Wait for one context's work, as cudaDeviceSynchronize does, and not for the others'."""
        context = self._contexts.resolve(handle) if handle else self._contexts.current()
        if captures := [capture for capture in self._rules.open if capture.context is context]:
            break_captures(captures, Status.STREAM_CAPTURE_UNSUPPORTED)
        self._scheduler.wait_for_context(context)

    def _use_from_host(self, handle: int) -> Stream:
        stream = self._outside_capture(self.use(handle))
        self._rules.unsafe_call()
        return stream

    @staticmethod
    def _outside_capture(stream: Stream) -> Stream:
        if stream.capture is not None:
            break_captures([stream.capture], Status.STREAM_CAPTURE_UNSUPPORTED)
        return stream

    def hold(self, handle: int) -> Lane:
        if handle in (0, LEGACY, PER_THREAD):
            self._contexts.bind(self._contexts.thread())
        stream = self.resolve(handle)
        self.enqueue(stream, MARKER)  # so that even an idle stream looks busy
        stream.lane.holds += 1
        return stream.lane

    # Graphs

    def launch_graph(self, executable: int, stream: int) -> None:
        target = self._outside_capture(self.use_for_launch(stream))
        self._graphs.launch(
            executable, target.lane, lambda *ops: self.enqueue(target, MARKER, *ops)
        )
        self._scheduler.limit_backlog()

    def upload_graph(self, executable: int, stream: int) -> None:
        self._graphs.executable(executable)
        self._outside_capture(self.use(stream))
