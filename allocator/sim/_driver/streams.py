"""The driver's functions for streams, events, and the work that a stream is given."""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_void_p

from allocator.sim._commands import DEVICE_TO_DEVICE, DEVICE_TO_HOST, HOST_TO_DEVICE, INFERRED
from allocator.sim._driver.entry import Entry
from allocator.sim._functions import read_launch
from allocator.sim._machine import Machine

_HostFunction = CFUNCTYPE(None, c_void_p)


def entries(machine: Machine) -> list[Entry]:
    streams, events, commands = machine.streams, machine.events, machine.commands

    def context_of(stream: int) -> int:
        return streams.resolve(stream).lane.context.handle

    def copier(kind: int) -> Callable[[int, int, int, int], None]:
        return lambda dst, src, size, stream: commands.copy_async(dst, src, size, kind, stream)

    def blocking_copier(kind: int) -> Callable[[int, int, int], None]:
        return lambda dst, src, size: commands.copy(dst, src, size, kind)

    def copy_peer(dst: int, to: int, src: int, source: int, size: int, stream: int) -> None:
        writer, reader = (machine.contexts.resolve(each).device.index for each in (to, source))
        commands.copy_peer_async(dst, writer, src, reader, size, stream)

    def launch_kernel(function: int, *arguments: int) -> None:
        *shape, stream, parameters, extra = arguments
        launch = read_launch(machine.functions.resolve(function), shape, parameters, extra)
        commands.launch_kernel(launch, [], launch.arguments, stream)

    def call_host(stream: int, function: int, argument: int) -> None:
        commands.call_host(stream, _HostFunction(function), argument)

    return [
        Entry("cuStreamCreate", "word* unsigned", streams.create),
        Entry("cuStreamCreateWithPriority", "word* unsigned int", streams.create),
        Entry("cuStreamDestroy", "word", streams.destroy),
        Entry("cuStreamQuery", "stream", streams.query),
        Entry("cuStreamSynchronize", "stream", streams.synchronize),
        Entry("cuStreamWaitEvent", "stream word unsigned", events.make_stream_wait),
        Entry("cuStreamGetId", "stream word*", streams.get_id, symbol="cuStreamGetId"),
        Entry("cuStreamGetCtx", "stream word*", context_of),
        Entry("cuStreamGetCtx", "stream word* word?", lambda s: (context_of(s), 0), since=12050),
        Entry("cuStreamGetFlags", "stream int*", lambda stream: streams.resolve(stream).flags),
        Entry("cuStreamGetPriority", "stream int*", lambda s: streams.resolve(s).priority),
        Entry("cuEventCreate", "word* unsigned", events.create),
        Entry("cuEventDestroy", "word", events.destroy),
        Entry("cuEventRecord", "word stream", events.record),
        Entry("cuEventQuery", "word", events.query),
        Entry("cuEventSynchronize", "word", events.synchronize),
        Entry("cuMemAdvise", "word word int int", commands.advise),
        Entry("cuMemcpyAsync", "word word word stream", copier(INFERRED)),
        Entry("cuMemcpyHtoDAsync", "word word word stream", copier(HOST_TO_DEVICE)),
        Entry("cuMemcpyDtoHAsync", "word word word stream", copier(DEVICE_TO_HOST)),
        Entry("cuMemcpyHtoD", "word word word", blocking_copier(HOST_TO_DEVICE)),
        Entry("cuMemcpyDtoH", "word word word", blocking_copier(DEVICE_TO_HOST)),
        Entry("cuMemcpyDtoD", "word word word", blocking_copier(DEVICE_TO_DEVICE)),
        Entry("cuMemcpyDtoDAsync", "word word word stream", copier(DEVICE_TO_DEVICE)),
        Entry("cuMemsetD8", "word unsigned word", commands.fill),
        Entry("cuMemsetD8Async", "word unsigned word stream", commands.fill_async),
        Entry("cuLaunchKernel", f"word {'unsigned ' * 7}stream word word", launch_kernel),
        Entry("cuStreamWaitValue32", "stream word unsigned unsigned", commands.wait_for_value),
        Entry("cuMemcpyPeerAsync", "word word word word word stream", copy_peer),
        Entry("cuLaunchHostFunc", "stream pointer word", call_host),
    ]
