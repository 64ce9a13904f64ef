"""Graphs, their nodes' handles, and their executable copies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import count

from allocator.sim._captures import CaptureRules
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._monitor import Monitor
from allocator.sim._nodes import Graph, Node, Step, flatten
from allocator.sim._user_objects import References, UserObjects
from allocator.sim._work import MARKER, Lane, Operation, Scheduler, Work

_CHILD = Work("a child graph")


@dataclass(eq=False, slots=True)
class Executable:
    steps: list[Step]
    objects: References
    last_launch: Operation | None = None


class Graphs:
    def __init__(
        self, monitor: Monitor, scheduler: Scheduler, rules: CaptureRules, objects: UserObjects
    ) -> None:
        self._monitor = monitor
        self._scheduler = scheduler
        self._rules = rules
        self._objects = objects
        self._handles = count(0x60_0000_0000, 16)
        self._graphs: dict[int, Graph] = {}
        self._nodes: dict[int, Node] = {}
        self._executables: dict[int, Executable] = {}

    # Graphs

    def create(self, is_child: bool = False) -> Graph:
        handle = next(self._handles)
        graph = self._graphs[handle] = Graph(handle, is_child)
        return graph

    def resolve(self, handle: int) -> Graph:
        """Look up a graph. That of an open capture is usable until the capture is invalidated."""
        graph = self._monitor.look_up(self._graphs, handle, "graph")
        if any(capture.graph is graph and capture.is_broken for capture in self._rules.open):
            raise CudaError(Status.STREAM_CAPTURE_INVALIDATED)
        return graph

    def destroy(self, graph: int) -> None:
        doomed = self._finished(graph)
        require(not doomed.is_child)
        self._rules.doubtful_call()
        self.discard(doomed)

    def discard(self, graph: Graph) -> None:
        del self._graphs[graph.handle]
        for handle in graph.listed:
            del self._nodes[handle]
        for child in graph.children:
            self.discard(child)
        self._objects.let_go(graph.objects)

    def attach_object(self, graph: int, handle: int, references: int, flags: int) -> None:
        self._objects.attach(self.resolve(graph).objects, handle, references, flags)

    def detach_object(self, graph: int, handle: int, references: int) -> None:
        self._objects.detach(self.resolve(graph).objects, handle, references)

    def write_dot(self, graph: int, path: str, flags: int = 0) -> None:
        numbers = {node: number for number, node in enumerate(self.resolve(graph).nodes)}
        lines = ["digraph dot {"]
        for node, number in numbers.items():
            lines.append(f'  node{number} [label="{node.work.name}"];')
            lines += sorted(f"  node{numbers[earlier]} -> node{number};" for earlier in node.after)
        try:
            with open(path, "w", encoding="utf-8") as file:
                file.write("\n".join([*lines, "}\n"]))
        except OSError:
            raise CudaError(Status.OPERATING_SYSTEM) from None

    def _finished(self, handle: int) -> Graph:
        capturing = any(capture.graph.handle == handle for capture in self._rules.open)
        require(not capturing, Status.ILLEGAL_STATE)
        return self.resolve(handle)

    # Nodes

    def node(self, handle: int) -> Node:
        return self._monitor.look_up(self._nodes, handle, "graph node")

    def nodes_of(self, graph: Graph, handles: Iterable[int]) -> frozenset[Node]:
        nodes = [self.node(handle) for handle in handles]
        require(len(set(nodes)) == len(nodes) and all(n.graph == graph.handle for n in nodes))
        return frozenset(nodes)

    def add(self, graph: Graph, node: Node) -> Node:
        for earlier in node.after:
            earlier.has_dependents = True
        graph.nodes.append(node)
        if not node.is_fork:
            node.handle, node.graph = next(self._handles), graph.handle
            self._nodes[node.handle] = node
            graph.listed.append(node.handle)
        if node.child is not None:
            graph.children.append(node.child)
        return node

    def add_empty(self, graph: int, after: Iterable[int]) -> int:
        parent = self.resolve(graph)
        return self.add(parent, Node(MARKER, self.nodes_of(parent, after))).handle

    def add_child(self, graph: int, after: Iterable[int], child: int) -> int:
        parent = self.resolve(graph)
        earlier = self.nodes_of(parent, after)
        clone = self._clone(self._finished(child))
        return self.add(parent, Node(_CHILD, earlier, child=clone)).handle

    def _clone(self, source: Graph) -> Graph:
        clone = self.create(is_child=True)
        clone.objects = self._objects.share(source.objects)
        copies: dict[Node, Node] = {}
        for node in source.nodes:
            after = frozenset(copies[earlier] for earlier in node.after)
            child = node.child and self._clone(node.child)
            copies[node] = self.add(
                clone, replace(node, after=after, child=child, c_arguments=None)
            )
        return clone

    # Executable graphs

    def instantiate(self, graph: int) -> int:
        source, executable = self._finished(graph), Executable([], References())
        flatten(source, executable.steps, [])
        family = [source]
        for member in family:
            executable.objects.update(self._objects.share(member.objects))
            family += member.children
        handle = next(self._handles)
        self._executables[handle] = executable
        return handle

    def executable(self, handle: int) -> Executable:
        return self._monitor.look_up(self._executables, handle, "executable graph")

    def destroy_executable(self, executable: int) -> None:
        self.executable(executable)
        self._rules.unsafe_call()
        self._objects.let_go(self._executables.pop(executable).objects)

    def launch(self, executable: int, lane: Lane, mark: Callable[..., Operation]) -> None:
        """Queue the steps between two marks. `mark(*others)` follows the stream and `others`."""
        graph = self.executable(executable)
        start = mark(graph.last_launch)
        operations: list[Operation] = []
        for step in graph.steps:
            after = [start, step.external() if step.external else None]
            after += [operations[index] for index in step.after]
            operations.append(self._scheduler.add(lane, step.work, after))
        objects = self._objects.share(graph.objects)
        graph.last_launch = mark(*operations)
        graph.last_launch.on_finish = lambda: self._objects.let_go(objects)
