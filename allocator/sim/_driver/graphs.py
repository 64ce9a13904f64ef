"""The driver's functions for captures, graphs and user objects."""

from array import array
from ctypes import Structure, c_int, c_uint64

from allocator.sim._captures import ACTIVE, NOT_CAPTURING
from allocator.sim._driver.entry import Entry, read_words
from allocator.sim._errors import require
from allocator.sim._machine import Machine
from allocator.sim._nodes import without_forks

_SET_DEPENDENCIES = 1


class _InstantiateParameters(Structure):
    """CUDA_GRAPH_INSTANTIATE_PARAMS."""

    _fields_ = (
        ("flags", c_uint64),
        ("upload_stream", c_uint64),
        ("failed_node", c_uint64),
        ("result", c_int),
    )


def entries(machine: Machine) -> list[Entry]:
    streams, graphs, objects = machine.streams, machine.graphs, machine.user_objects
    capturing = streams.capturing

    def exchange_mode(pointer: int) -> None:
        mode = c_int.from_address(pointer)
        mode.value = machine.rules.exchange_mode(mode.value)

    def end_capture(stream: int, pointer: int) -> None:
        graph = c_uint64.from_address(pointer)
        graph.value = 0  # A failed capture leaves NULL.
        graph.value = capturing.end(stream)

    def capture_status(stream: int) -> int:
        capture = capturing.capture_of(stream)
        return capture.state if capture else NOT_CAPTURING

    def capture_info(stream: int) -> tuple[int | None, ...]:
        """The status, id, graph, dependencies, their edges' data, and their number."""
        capture = capturing.capture_of(stream)
        if capture is None or capture.state != ACTIVE:
            return capture_status(stream), None, None, 0, 0, 0
        source = streams.resolve(stream)
        handles = array("Q", without_forks(source.frontier))
        count = len(handles)
        handles.extend([0] * count)  # the edges' data
        if handles != source.reported_frontier:  # If unchanged, earlier pointers stay valid.
            source.reported_frontier = handles
        nodes = source.reported_frontier.buffer_info()[0] if count else 0
        return ACTIVE, capture.id, capture.graph.handle, nodes, nodes + 8 * count, count

    def capture_info_without_edges(stream: int) -> tuple[int | None, ...]:
        *head, _edges, count = capture_info(stream)
        return *head, count

    def update_dependencies(stream: int, nodes: int, count: int, flags: int) -> None:
        require(flags in (0, _SET_DEPENDENCIES))
        capturing.update_frontier(stream, read_words(nodes, count), flags == _SET_DEPENDENCIES)

    def create_graph(flags: int) -> int:
        require(flags == 0)
        return graphs.create().handle

    def instantiate(graph: int, parameters: int) -> int:
        asked = _InstantiateParameters.from_address(parameters)
        executable = graphs.instantiate(graph)
        asked.failed_node = asked.result = 0
        return executable

    return [
        Entry("cuThreadExchangeStreamCaptureMode", "pointer", exchange_mode),
        Entry("cuStreamBeginCapture", "stream int", capturing.begin),
        Entry("cuStreamEndCapture", "stream pointer", end_capture),
        Entry("cuStreamIsCapturing", "stream int*", capture_status, symbol="cuStreamIsCapturing"),
        Entry("cuStreamGetCaptureInfo", "stream int* word?", lambda s: capture_info(s)[:2]),
        Entry(
            "cuStreamGetCaptureInfo",
            "stream int* word? word? word? word?",
            capture_info_without_edges,
            since=11030,
            symbol="cuStreamGetCaptureInfo_v2",
        ),
        Entry(
            "cuStreamGetCaptureInfo",
            "stream int* word? word? word? word? word?",
            capture_info,
            since=12030,
            symbol="cuStreamGetCaptureInfo_v3",
        ),
        Entry(
            "cuStreamUpdateCaptureDependencies", "stream word word unsigned", update_dependencies
        ),
        Entry(
            "cuStreamUpdateCaptureDependencies",
            "stream word word word unsigned",
            lambda stream, nodes, edges, n, flags: update_dependencies(stream, nodes, n, flags),
            since=12030,
        ),
        Entry("cuGraphCreate", "word* unsigned", create_graph),
        Entry("cuGraphInstantiateWithFlags", "word* word word", lambda g, _: graphs.instantiate(g)),
        Entry("cuGraphInstantiateWithParams", "word* word pointer", instantiate),
        Entry("cuGraphLaunch", "word stream", streams.launch_graph),
        Entry("cuGraphDestroy", "word", graphs.destroy),
        Entry("cuGraphExecDestroy", "word", graphs.destroy_executable),
        Entry("cuUserObjectCreate", "word* word word unsigned unsigned", objects.create),
        Entry("cuUserObjectRetain", "word unsigned", objects.retain),
        Entry("cuUserObjectRelease", "word unsigned", objects.release),
        Entry("cuGraphRetainUserObject", "word word unsigned unsigned", graphs.attach_object),
        Entry("cuGraphReleaseUserObject", "word word unsigned", graphs.detach_object),
    ]
