"""What a graph is made of."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from allocator.sim._functions import Launch
from allocator.sim._user_objects import References
from allocator.sim._work import Copy, Fill, HostCall, Operation, Work

# Called at launch, it returns the work outside the graph that a node must wait for.
External = Callable[[], Operation | None]


class NodeType(IntEnum):
    """CUgraphNodeType."""

    KERNEL = 0
    MEMCPY = 1
    MEMSET = 2
    HOST = 3
    GRAPH = 4
    EMPTY = 5
    WAIT_EVENT = 6


_TYPES: dict[type, NodeType] = {
    Launch: NodeType.KERNEL,
    Copy: NodeType.MEMCPY,
    Fill: NodeType.MEMSET,
}


@dataclass(eq=False, slots=True)
class Node:
    work: Work
    after: frozenset["Node"]
    external: External | None = None
    child: "Graph | None" = None
    is_fork: bool = False  # marks where a stream joined a capture; CUDA has no such node
    handle: int = 0
    graph: int = 0
    has_dependents: bool = False
    c_arguments: object = None  # a kernel's arguments in C's layout, made on demand

    @property
    def type(self) -> NodeType:
        if self.child is not None:
            return NodeType.GRAPH
        if self.external is not None:
            return NodeType.WAIT_EVENT
        if isinstance(self.work.action, HostCall):
            return NodeType.HOST
        return _TYPES.get(type(self.work.parameters), NodeType.EMPTY)


@dataclass(eq=False, slots=True)
class Graph:
    handle: int
    is_child: bool = False
    nodes: list[Node] = field(default_factory=list)  # in the order of their creation
    listed: "array[int]" = field(default_factory=lambda: array("Q"))  # handles, forks left out
    children: list["Graph"] = field(default_factory=list)
    objects: References = field(default_factory=References)


class Step(NamedTuple):
    """A node of an executable graph."""

    work: Work
    after: list[int]  # the indices of earlier steps
    external: External | None


def flatten(graph: Graph, steps: list[Step], start: list[int]) -> list[int]:
    """Append a graph's steps, its children's too, to follow `start`. Returns their indices."""
    indices: dict[Node, int] = {}
    for node in graph.nodes:
        after = [indices[earlier] for earlier in node.after] or start
        if node.child is not None:
            after = flatten(node.child, steps, after) or after
        indices[node] = len(steps)
        steps.append(Step(node.work, after, node.external))
    return list(indices.values())


def without_forks(nodes: frozenset[Node]) -> list[int]:
    """The handles of nodes, with each fork replaced by what it follows."""
    stack, seen = list(nodes), set(nodes)
    while stack:
        node = stack.pop()
        if node.is_fork:
            stack += node.after - seen
            seen |= node.after
    return sorted(node.handle for node in seen if not node.is_fork)
