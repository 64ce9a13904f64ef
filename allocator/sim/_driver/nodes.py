"""The driver's functions for a graph's nodes and kernels' parameters."""

from ctypes import Structure, addressof, c_char, c_int, c_size_t, c_uint, c_uint64, memmove, memset
from typing import Any

from allocator.sim._driver.entry import Entry, read_words, write
from allocator.sim._errors import CudaError, Status
from allocator.sim._functions import BUFFER_POINTER, BUFFER_SIZE, END, Launch
from allocator.sim._machine import Machine
from allocator.sim._regions import Kind
from allocator.sim._work import Copy, Fill

_WORD = 8
_HOST, _DEVICE, _UNIFIED = 1, 2, 4
_MEMORY_TYPES = {
    Kind.PAGEABLE: _HOST,
    Kind.PINNED: _HOST,
    Kind.DEVICE: _DEVICE,
    Kind.MANAGED: _UNIFIED,
}


class _KernelParameters(Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("func", c_uint64),
        ("shape", c_uint * 7),
        ("kernel_params", c_uint64),
        ("extra", c_uint64),
        ("kern", c_uint64),
        ("ctx", c_uint64),
    )


class _CopyEnd(Structure):
    _fields_ = (
        ("position", c_size_t * 4),
        ("memory_type", c_int),
        ("host", c_uint64),
        ("device", c_uint64),
        ("array", c_uint64),
        ("reserved", c_uint64),
        ("pitch", c_size_t),
        ("height", c_size_t),
    )


class _CopyParameters(Structure):
    """CUDA_MEMCPY3D."""

    _fields_ = (("src", _CopyEnd), ("dst", _CopyEnd), ("extent", c_size_t * 3))


class _FillParameters(Structure):
    """CUDA_MEMSET_NODE_PARAMS."""

    _fields_ = (
        ("dst", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("element_size", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


class _Arguments:
    """A launch's arguments in separate C buffers, since CUDA does not promise a single one."""

    def __init__(self, launch: Launch) -> None:
        values = launch.arguments if launch.buffer is None else [launch.buffer]
        self._buffers: list[Any] = [(c_char * len(each)).from_buffer_copy(each) for each in values]
        words = [addressof(buffer) for buffer in self._buffers]
        if launch.buffer is not None:
            self._size = c_size_t(len(launch.buffer))
            words = [BUFFER_POINTER, words[0], BUFFER_SIZE, addressof(self._size), END]
        self._table = (c_uint64 * len(words))(*words)
        self.address = addressof(self._table) if words else 0


def entries(machine: Machine) -> list[Entry]:
    graphs, functions = machine.graphs, machine.functions

    def get_nodes(graph: int, out: int, room: int) -> None:
        listed, count = graphs.resolve(graph).listed, c_size_t.from_address(room)
        found = min(len(listed), count.value) if out else len(listed)
        if out:
            memmove(out, listed.buffer_info()[0], found * _WORD)
            memset(out + found * _WORD, 0, (count.value - found) * _WORD)
        count.value = found

    def get_kernel(handle: int, out: int) -> None:
        node = graphs.node(handle)
        if not isinstance(launch := node.work.parameters, Launch):
            raise CudaError(Status.INVALID_VALUE)
        if not isinstance(node.c_arguments, _Arguments):
            node.c_arguments = _Arguments(launch)
        result = _KernelParameters(shape=tuple(launch.shape))
        which = "kern" if launch.function.is_library_kernel else "func"
        setattr(result, which, launch.function.handle)
        how = "kernel_params" if launch.buffer is None else "extra"
        setattr(result, how, node.c_arguments.address)
        write(out, result)

    def get_copy(handle: int, out: int) -> None:
        if not isinstance(copy := graphs.node(handle).work.parameters, Copy):
            raise CudaError(Status.INVALID_VALUE)
        source = _copy_end(copy.src, copy.src_kind, copy.src_pitch, copy.height)
        target = _copy_end(copy.dst, copy.dst_kind, copy.dst_pitch, copy.height)
        write(out, _CopyParameters(source, target, (copy.width, copy.height, 1)))

    def get_fill(handle: int, out: int) -> None:
        if not isinstance(fill := graphs.node(handle).work.parameters, Fill):
            raise CudaError(Status.INVALID_VALUE)
        write(out, _FillParameters(fill.address, 0, fill.value, 1, fill.size, 1))

    def get_child(handle: int) -> int:
        if (child := graphs.node(handle).child) is None:
            raise CudaError(Status.INVALID_VALUE)
        return child.handle

    return [
        Entry("cuGraphGetNodes", "word word pointer", get_nodes),
        Entry("cuGraphNodeGetType", "word int*", lambda node: graphs.node(node).type),
        Entry("cuGraphKernelNodeGetParams", "word pointer", get_kernel, since=12000),
        Entry("cuGraphMemcpyNodeGetParams", "word pointer", get_copy),
        Entry("cuGraphMemsetNodeGetParams", "word pointer", get_fill),
        Entry("cuGraphChildGraphNodeGetGraph", "word word*", get_child),
        Entry(
            "cuGraphAddEmptyNode",
            "word* word word word",
            lambda graph, after, n: graphs.add_empty(graph, read_words(after, n)),
        ),
        Entry(
            "cuGraphAddChildGraphNode",
            "word* word word word word",
            lambda graph, after, n, child: graphs.add_child(graph, read_words(after, n), child),
        ),
        Entry(
            "cuFuncGetParamInfo",
            "word word word* word?",
            lambda function, index: functions.parameter(function, index, is_library_kernel=False),
            since=12040,
        ),
        Entry(
            "cuKernelGetParamInfo",
            "word word word* word?",
            lambda kernel, index: functions.parameter(kernel, index, is_library_kernel=True),
            since=12040,
        ),
    ]


def _copy_end(address: int, kind: Kind, pitch: int, height: int) -> _CopyEnd:
    end = _CopyEnd(memory_type=_MEMORY_TYPES[kind], pitch=pitch, height=height)
    setattr(end, "host" if end.memory_type == _HOST else "device", address)
    return end
