"""The work that a stream can be given: copies, fills, kernels and host functions."""

from collections.abc import Callable, Iterable
from ctypes import addressof, c_char, c_int32, c_uint32
from functools import partial

from allocator.sim import _libcuda
from allocator.sim._contexts import Contexts
from allocator.sim._errors import Status, not_modelled, require
from allocator.sim._functions import Launch, words_in
from allocator.sim._regions import READ, READ_WRITE, Kind, Mapping, MemoryMap, Span
from allocator.sim._stream_table import LEGACY
from allocator.sim._streams import Streams
from allocator.sim._work import Copy, Fill, HostCall, Scheduler, Work

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, INFERRED = range(1, 5)
_HOST = (Kind.PAGEABLE, Kind.PINNED)
_CPU = -1


def _address_of(buffer: bytearray) -> int:
    return addressof(c_char.from_buffer(buffer))


class Commands:
    def __init__(
        self, contexts: Contexts, scheduler: Scheduler, streams: Streams, memory_map: MemoryMap
    ) -> None:
        self._contexts = contexts
        self._scheduler = scheduler
        self._streams = streams
        self._map = memory_map

    def copy(self, dst: int, src: int, size: int, kind: int = INFERRED) -> None:
        self.copy_2d(dst, size, src, size, size, 1, kind)

    def copy_async(self, dst: int, src: int, size: int, kind: int, stream: int) -> None:
        self.copy_2d_async(dst, size, src, size, size, 1, kind, stream)

    def copy_peer(self, dst: int, dst_device: int, src: int, src_device: int, size: int) -> None:
        if work := self._peer_copy(dst, dst_device, src, src_device, size):
            ends = (self._contexts.primary[index] for index in (dst_device, src_device))
            self._streams.serialize(work, {self._contexts.current(), *ends})

    def copy_peer_async(
        self, dst: int, dst_device: int, src: int, src_device: int, size: int, stream: int
    ) -> None:
        target = self._streams.use_for_launch(stream)
        if work := self._peer_copy(dst, dst_device, src, src_device, size):
            self._streams.submit(target, work)

    def _peer_copy(
        self, dst: int, dst_device: int, src: int, src_device: int, size: int
    ) -> Work | None:
        """Describe a peer copy. Each device touches only its own end, so needs no peer access."""
        writer, reader = map(self._contexts.device, (dst_device, src_device))
        writer.held_by_runtime = reader.held_by_runtime = True
        if size == 0:
            return None
        dst_kind, src_kind = self._map.kind(dst), self._map.kind(src)
        require(size > 0 and Kind.PAGEABLE not in (dst_kind, src_kind))
        spans = Span(dst, size, READ_WRITE, writer), Span(src, size, READ, reader)
        copy = Copy(dst, dst_kind, size, src, src_kind, size, size, 1)
        return self._scheduler.describe("a copy", partial(self._move, copy, src), spans, copy)

    def _move(self, copy: Copy, source: int) -> None:
        """Carry out a copy, reading from `source`, which is `copy.src` or a staging buffer."""
        for row in range(copy.height):
            dst, src = copy.dst + row * copy.dst_pitch, source + row * copy.src_pitch
            _libcuda.copy(dst, src, copy.width)
            self._map.computed.copy(dst, src, copy.width, copy.dst_kind in _HOST)

    def _needs_peer_copy(self, dst: int, src: int) -> bool:
        """Between devices without peer access, a plain copy accepts only cudaMalloc's memory."""
        to, source = self._map.find(dst), self._map.find(src)
        if not to or not source or to.device.can_access(source.device):
            return False
        return isinstance(to, Mapping) or isinstance(source, Mapping)

    def copy_2d(
        self, dst: int, dpitch: int, src: int, spitch: int, width: int, height: int, kind: int
    ) -> None:
        self.copy_2d_async(dst, dpitch, src, spitch, width, height, kind, LEGACY)
        # Despite its name, a synchronous copy between device buffers returns at once.
        if not self._map.kind(dst) == self._map.kind(src) == Kind.DEVICE:
            self._streams.wait_for(self._streams.resolve(LEGACY))

    def copy_2d_async(
        self,
        dst: int,
        dpitch: int,
        src: int,
        spitch: int,
        width: int,
        height: int,
        kind: int,
        stream: int,
    ) -> None:
        target = self._streams.use_for_launch(stream)
        require(0 <= kind <= INFERRED and 0 <= width <= min(dpitch, spitch))
        if width == 0 or height == 0:
            return
        dst_kind, src_kind = self._map.kind(dst), self._map.kind(src)
        require(dst and src)
        require(not (dst_kind is src_kind is Kind.DEVICE and self._needs_peer_copy(dst, src)))
        require(dst_kind is not Kind.PAGEABLE or kind not in (HOST_TO_DEVICE, DEVICE_TO_DEVICE))
        require(src_kind is not Kind.PAGEABLE or kind not in (DEVICE_TO_HOST, DEVICE_TO_DEVICE))
        written = Span(dst, dpitch * (height - 1) + width, READ_WRITE)
        read = Span(src, spitch * (height - 1) + width, READ)

        # Pageable memory is read before the call returns, so the caller may reuse it.
        staged = None
        if src_kind is Kind.PAGEABLE and dst_kind not in _HOST and target.capture is None:
            staged = bytearray(read.size)
            _libcuda.copy(_address_of(staged), src, read.size)

        def run() -> None:
            self._move(copy, src if staged is None else _address_of(staged))

        ends = ((written, dst_kind), (read, src_kind))
        spans = [span for span, end_kind in ends if end_kind is not Kind.PAGEABLE]
        copy = Copy(dst, dst_kind, dpitch, src, src_kind, spitch, width, height)
        work = self._scheduler.describe("a copy", run, spans, copy)
        operation = self._streams.submit(target, work)
        if dst_kind is Kind.PAGEABLE or (dst_kind in _HOST and src_kind in _HOST):
            self._scheduler.wait([operation])

    def fill(self, ptr: int, value: int, size: int) -> None:
        self.fill_async(ptr, value, size, LEGACY)
        if self._map.kind(ptr) in (Kind.PINNED, Kind.MANAGED):
            self._streams.wait_for(self._streams.resolve(LEGACY))

    def fill_async(self, ptr: int, value: int, size: int, stream: int) -> None:
        target = self._streams.use_for_launch(stream)
        if size == 0:
            return
        require(size > 0 and self._map.kind(ptr) is not Kind.PAGEABLE)
        byte = value & 0xFF

        def run() -> None:
            self._map.computed.discard(ptr, size)
            if byte or self._map.kind(ptr) is Kind.PINNED:
                _libcuda.fill(ptr, byte, size)
                return
            for region in self._map.cover(ptr, size):
                start = max(ptr, region.address)
                region.zero(start, min(ptr + size, region.address + region.size) - start)

        spans = [Span(ptr, size, READ_WRITE)]
        work = self._scheduler.describe("a fill", run, spans, Fill(ptr, byte, size))
        self._streams.submit(target, work)

    def launch_kernel(
        self,
        launch: Launch,
        arrays: Iterable[Span],
        untyped: list[bytes],
        stream: int,
        outputs: list[Span] | None = None,
    ) -> None:
        """Queue a kernel that computes nothing, but faults if its memory is gone when it runs.

        Its memory is `arrays`, and whatever the words of the `untyped` arguments point at.
        `outputs` is the part that it would have written, by default all of it.
        """
        target = self._streams.use_for_launch(stream)
        require(target.lane.context is self._contexts.current(), Status.INVALID_HANDLE)
        spans = [span for span in arrays if self._map.kind(span.address) is not Kind.PAGEABLE]
        if untyped:
            spans += filter(None, map(self._map.pointee, words_in(untyped)))
        run = partial(self._map.computed.add, spans if outputs is None else outputs)
        work = self._scheduler.describe(f"kernel {launch.function.name}", run, spans, launch)
        self._streams.submit(target, work)

    def call_host(self, stream: int, callback: Callable[..., object], *args: object) -> None:
        work = Work("a host function", HostCall(callback, *args))
        self._streams.submit(self._streams.use_for_launch(stream), work)

    def wait_for_value(self, stream: int, address: int, value: int, flags: int) -> None:
        """Block the stream until a word of pinned memory reaches `value`."""
        target = self._streams.use_for_launch(stream)
        require(address % 4 == 0 and self._map.kind(address) is not Kind.PAGEABLE)
        if flags or target.capture or self._map.kind(address) is not Kind.PINNED:
            raise not_modelled("cuStreamWaitValue32 with flags, in a capture or on device memory")
        word = c_uint32.from_address(address)
        work = Work("a wait", may_start=lambda: c_int32(word.value - value).value >= 0)
        self._streams.submit(target, work)

    def prefetch(self, ptr: int, size: int, device: int, stream: int) -> None:
        target = self._streams.use_for_launch(stream)
        self.advise(ptr, size, 1, device)
        spans = [Span(ptr, size, READ)]
        self._streams.submit(target, self._scheduler.describe("a prefetch", None, spans))

    def advise(self, ptr: int, size: int, advice: int, device: int) -> None:
        region = self._map.find(ptr)
        require(region and region.kind is Kind.MANAGED and 1 <= advice <= 6)
        require(region and 0 < size <= region.address + region.size - ptr)
        if device != _CPU:
            self._contexts.device(device)
