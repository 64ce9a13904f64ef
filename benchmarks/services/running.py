"""Running a service on the simulated device. Its threads take turns, so every run is the same."""

import math
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy

import allocator
import allocator.sim
from allocator._cuda.cupy import cupy, runtime
from allocator._sizes import MiB

from .. import harness
from .habits import Service
from .stamps import Stamps

# Seconds by the device's clock. A background job is far longer than all of a service's own work.
_STEP, _SLOW_READ, _BETWEEN_REQUESTS, _JOB = 1e-3, 0.02, 1e-3, 1000.0
_REQUESTS_PER_JOB = 10
_KEPT_RESULTS = 6
_LARGEST_PINNED = 32 * MiB
_LARGEST_STAGED = 12 * MiB  # The simulator has to move all of these bytes.


@dataclass
class Outcome:
    peak_bytes: int = 0
    pinned_bytes: int = 0
    wrong_bytes: int = 0
    failed: bool = False  # for want of memory
    stalls: int = 0  # allocations that waited for more than their own stream


@dataclass
class _Request:
    events: list[Any] = field(default_factory=list)
    kept: list[Any] = field(default_factory=list)
    external: int = 0


def _raw_stream(blocking: bool = False) -> int:
    return runtime.streamCreateWithFlags(0 if blocking else runtime.streamNonBlocking)


def _event_on(handle: int) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    runtime.eventRecord(event.ptr, handle)
    return event


class _Run:
    def __init__(self, service: Service, cleanup: ExitStack):
        self.service, self.cleanup = service, cleanup
        self.random = random.Random(service.seed)
        self.sim = allocator.sim.current()
        self.outcome, self.stamps = Outcome(), Stamps()
        self.in_flight: deque[_Request] = deque()
        self.results: deque[Any] = deque(maxlen=_KEPT_RESULTS)
        self.streams: dict[Any, Any] = {}
        self.workers = [self.new_thread() for _ in range(service.threads)]
        self.target = cupy.cuda.MemoryPointer(cupy.cuda.Memory(1), 0)

    def new_thread(self) -> ThreadPoolExecutor:
        return self.cleanup.enter_context(ThreadPoolExecutor(1))

    def kept_stream(self, name: object, external: bool = False, blocking: bool = False) -> Any:
        key = name, runtime.getDevice()
        if key not in self.streams and external:
            self.streams[key] = cupy.cuda.ExternalStream(handle := _raw_stream(blocking))
            self.cleanup.callback(runtime.streamDestroy, handle)
        elif key not in self.streams:
            self.streams[key] = cupy.cuda.Stream(non_blocking=not blocking)
        return self.streams[key]

    @contextmanager
    def lasting(self, seconds: float) -> Iterator[None]:
        self.sim.duration = seconds
        yield
        self.sim.duration = _STEP

    def start_job(self) -> None:
        job = self.service.job
        with cupy.cuda.Device(int(job == "on a peer")):
            stream = cupy.cuda.Stream.null if job == "on null" else self.kept_stream("job")
            with stream, self.lasting(_JOB if job == "repeated" else math.inf):
                self.target.memset_async(0, 1)
            if job == "on a thread":
                stream.use()

    def serve_all(self) -> None:
        service = self.service
        self.sim.duration = _STEP
        if service.job == "on a thread":
            self.new_thread().submit(self.start_job).result()
        elif service.job != "none":
            self.start_job()
        for number, size in enumerate(service.request_sizes()):
            if service.job == "repeated" and number % _REQUESTS_PER_JOB == _REQUESTS_PER_JOB - 1:
                self.start_job()
                self.sim.advance(_JOB)
            self.on_its_thread(number, partial(self.serve, number, size))
            while len(self.in_flight) >= service.in_flight:
                self.finish(self.in_flight.popleft())
            self.sim.advance(_BETWEEN_REQUESTS)
        while self.in_flight:
            self.finish(self.in_flight.popleft())

    def on_its_thread(self, number: int, serve: Callable[[], None]) -> None:
        if self.workers:
            self.workers[number % len(self.workers)].submit(serve).result()
        elif self.service.threads:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(serve).result()
        else:
            serve()

    def stream_for(self, number: int, request: _Request) -> Any:
        service = self.service
        if service.streams in ("null", "per-thread"):
            return cupy.cuda.Stream.null if service.streams == "null" else cupy.cuda.Stream.ptds
        if service.streams.startswith("kept"):
            external = service.streams == "kept external"
            return self.kept_stream(number % service.stream_count, external, service.blocking)
        if service.streams == "new":
            request.kept.append(cupy.cuda.Stream(non_blocking=not service.blocking))
            return request.kept[-1]
        request.external = _raw_stream(service.blocking)
        return cupy.cuda.ExternalStream(request.external)

    def serve(self, number: int, size: int) -> None:
        service, request = self.service, _Request()
        with cupy.cuda.Device(number // 3 % service.devices):
            with self.stream_for(number, request) as stream:
                handle = stream.ptr
                if service.pinned:
                    self.transfer(size, handle, request)
                result, value = self.compute(size, handle)
                if service.reader != "nobody":
                    self.read_elsewhere(result, value, handle, request)
                request.events.append(_event_on(handle))
                if service.dropped == "at once":
                    del result
                    self.compute(size // 3, handle)
                    request.events.append(_event_on(handle))
            if service.dropped == "when done":
                request.kept.append(result)
            elif service.dropped == "much later":
                self.results.append(result)
        self.in_flight.append(request)

    def allocate(self, make: Callable[[], Any], stream: int) -> Any:
        began, own_work = self.sim.clock, _event_on(stream)
        was_idle = own_work.done
        made = make()
        if waited := self.sim.clock - began:  # Only its own stream may be waited for.
            self.outcome.stalls += was_idle or waited > _JOB / 2
        return made

    def compute(self, size: int, stream: int) -> tuple[Any, int]:
        array, value = None, 0
        for share in self.service.steps:
            output = self.allocate(partial(cupy.empty, int(size * share), "uint8"), stream)
            written = self.stamps.write(output.data.ptr, output.nbytes, stream)
            if array is not None:
                self.stamps.check(array.data.ptr, array.nbytes, value, stream)
            array, value = output, written
        self.stamps.check(array.data.ptr, array.nbytes, value, stream)
        return array, value

    def transfer(self, request_size: int, stream: int, request: _Request) -> None:
        """Move data through a pinned buffer. Only `asarray` copies more than its first byte."""
        service, value = self.service, self.stamps.next_value()
        size = {
            "capped": min(request_size, _LARGEST_PINNED),
            "a quarter": request_size // 4,
            "random": self.random.randint(1, 2 * _LARGEST_PINNED),
        }[service.transfer_sizes]
        if service.transfer == "asarray":
            data = numpy.empty(size % _LARGEST_STAGED + 1, "uint8")
            data[0] = value
            staged = self.allocate(partial(cupy.asarray, data), stream)
            self.stamps.check(staged.data.ptr, 1, value, stream)
            return
        buffer = self.allocate(partial(cupy.cuda.alloc_pinned_memory, size), stream)
        host, address = numpy.frombuffer(buffer, "uint8", 1), buffer.ptr
        host[0] = value
        if service.transfer != "raw pointer":
            byte = self.allocate(partial(cupy.empty, 1, "uint8"), stream)
        if service.transfer == "set":
            byte.set(host)
            address = byte.data.ptr
        elif service.transfer == "get":
            value = self.stamps.write(byte.data.ptr, 1, stream)
            byte.get(out=host, blocking=False)
        self.stamps.check(address, 1, value, stream)
        if service.buffer_dropped == "after its copy":
            _event_on(stream).synchronize()
        elif service.buffer_dropped == "when done":
            request.kept.append(buffer)

    def read_elsewhere(self, array: Any, value: int, own: int, request: _Request) -> None:
        service = self.service
        reader = self.kept_stream("reader", external=service.reader == "library")
        with ExitStack() as stack:
            if service.reader == "library":
                handle, address = vars(reader)["ptr"], array.__cuda_array_interface__["data"][0]
            else:
                handle, address = stack.enter_context(reader).ptr, array.data.ptr
            written = _event_on(own)
            runtime.streamWaitEvent(handle, written.ptr)
            with self.lasting(_SLOW_READ):
                self.stamps.check(address, array.nbytes, value, handle)
            request.events.append(read := _event_on(handle))
        if service.dropped in ("when done", "much later"):
            return  # The array outlives the read anyway.
        if service.guard == "event":
            runtime.streamWaitEvent(own, read.ptr)
        elif service.guard == "record_stream" and allocator.is_installed():
            allocator.record_stream(array, reader)
        elif service.guard != "luck":
            request.kept.append(array)

    def finish(self, request: _Request) -> None:
        for event in request.events:
            event.synchronize()
        request.kept.clear()
        if request.external:
            runtime.streamDestroy(request.external)


def run(service: Service, options: Mapping[str, Any] | None) -> Outcome:
    """Run a service on our pools with `options`, or on CuPy's own if they are None."""
    sim, pinned_sizes = allocator.sim.current(), []

    def serve() -> None:
        sim.reset_peak()
        held_before = sim.used_bytes
        try:
            program.serve_all()
        except allocator.sim.SimulatorError:  # It has waited for a job that never ends.
            program.outcome.stalls += 1
        program.outcome.peak_bytes = sim.peak_bytes - held_before

    with ExitStack() as cleanup, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        ours = options is not None
        if not ours:
            cleanup.enter_context(_pinning_with(harness.cupys_pinned_pool(pinned_sizes)))
        pool = cleanup.enter_context(harness.installed(options))
        cleanup.callback(_empty_second_device, pool)
        program = _Run(service, cleanup)
        # A thread of its own keeps the caller's streams and devices out of the program.
        with ThreadPoolExecutor(1) as main:
            served = main.submit(serve)
        sim.duration = None
        sim.drain()
        served.result()
        outcome = program.outcome
        outcome.wrong_bytes = program.stamps.wrong_bytes()
        outcome.pinned_bytes = (
            allocator.memory_stats(device="host").peak_reserved_bytes if ours else sum(pinned_sizes)
        )
        vars(program).clear()
    return outcome


@contextmanager
def _pinning_with(pool: Any) -> Iterator[None]:
    cupy.cuda.set_pinned_memory_allocator(pool.malloc)
    try:
        yield
    finally:
        pool.free_all_blocks()
        cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)


def _empty_second_device(pool: Any) -> None:
    with cupy.cuda.Device(1):
        pool.free_all_blocks()
