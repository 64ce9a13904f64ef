"""Which bytes a kernel would have computed, so that the host's reading them can be noted."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from allocator.sim._notes import VALUES, note

_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
_CONSTANT = re.compile(r"[^*]*\bconst\b")


class Computed:
    """The address ranges that hold results of kernels."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # sorted, with starts and ends alternating

    def add(self, spans: Iterable[tuple[int, int, int, object]]) -> None:
        for address, size, _, _ in spans:
            self._set(address, address + size, True)

    def discard(self, address: int, size: int) -> None:
        if self._edges:
            self._set(address, address + size, False)

    def copy(self, dst: int, src: int, size: int, to_host: bool) -> None:
        if not self._edges:
            return
        first, last = bisect_right(self._edges, src), bisect_left(self._edges, src + size)
        edges = [src] * (first % 2) + self._edges[first:last] + [src + size] * (last % 2)
        self.discard(dst, size)
        if edges and to_host:
            note(VALUES)
        elif edges:
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                self._set(start - src + dst, end - src + dst, True)

    def _set(self, start: int, end: int, is_computed: bool) -> None:
        first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
        if first == last and first % 2 == is_computed:
            return
        edges = [start] * (first % 2 != is_computed) + [end] * (last % 2 != is_computed)
        self._edges[first:last] = edges


def constant_parameters(source: str, kernel: str) -> frozenset[int]:
    """Return the positions of the parameters that the kernel's source declares const."""
    name = re.escape(kernel.partition("<")[0])
    if not (found := re.search(rf"\bvoid\s+{name}\s*\(([^)]*)\)", source)):
        return frozenset()
    parameters, removed = found[1], 1
    while removed:
        parameters, removed = _TEMPLATE_ARGUMENTS.subn("", parameters)
    return frozenset(i for i, each in enumerate(parameters.split(",")) if _CONSTANT.match(each))
