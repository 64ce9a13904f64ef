import itertools
import threading
from collections import defaultdict
from contextlib import contextmanager

import cupy
from cupy.cuda import runtime

from . import _C

_POOL_SIZE = 32
_pools, _turns = {}, defaultdict(itertools.count)
_pool_ids = itertools.count(1)
_current = threading.local()
synchronize = runtime.deviceSynchronize


def is_initialized():
    return _C.is_initialized


def get_allocator_backend():
    return _C.backend


def empty_cache():
    _C.call("empty_cache")


def set_per_process_memory_fraction(fraction):
    _C.call("set_memory_fraction", fraction, 0)


def _next_in_turn(device, priority):
    key = device, priority
    if key not in _pools:
        with cupy.cuda.Device(device):
            _pools[key] = [runtime.streamCreateWithFlags(1) for _ in range(_POOL_SIZE)]
    return _pools[key][next(_turns[key]) % _POOL_SIZE]


class Stream:
    def __new__(cls, device=0, priority=0, stream_ptr=None):
        self, is_pooled = super().__new__(cls), stream_ptr is None
        self.cuda_stream = _next_in_turn(device, priority) if is_pooled else stream_ptr
        self.device_index, self.stream_id = device, self.cuda_stream + is_pooled
        return self

    @staticmethod
    def priority_range():
        return 0, -1


class ExternalStream(Stream):
    def __new__(cls, stream_ptr, device=0):
        return super().__new__(cls, device, stream_ptr=stream_ptr)


def current_stream(device=None):
    return vars(_current).get(device or 0) or ExternalStream(0, device or 0)


@contextmanager
def StreamContext(stream):
    before = current_stream(stream.device_index)
    vars(_current)[stream.device_index] = stream
    try:
        yield
    finally:
        vars(_current)[stream.device_index] = before


stream = StreamContext


def graph_pool_handle():
    return 0, next(_pool_ids)


class CUDAGraph:
    _executable = None

    def capture_begin(self, pool=None):
        self._pool = pool or (next(_pool_ids), 0)
        _C.call("begin_pool", 0, *self._pool)
        runtime.streamBeginCapture(current_stream().cuda_stream, runtime.streamCaptureModeGlobal)

    def capture_end(self):
        try:
            graph = runtime.streamEndCapture(current_stream().cuda_stream)
        finally:
            _C.call("end_pool", 0, *self._pool)
        self._executable = runtime.graphInstantiate(graph)
        runtime.graphDestroy(graph)

    def replay(self):
        runtime.graphLaunch(self._executable, current_stream().cuda_stream)

    def __del__(self, destroy=runtime.graphExecDestroy):
        if self._executable:
            destroy(self._executable)


@contextmanager
def graph(cuda_graph, pool=None, stream=None):
    synchronize()
    empty_cache()
    with StreamContext(stream or Stream()):
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def _get_device_index(device, optional):
    return device or 0


def memory_allocated(device=None):
    raise RuntimeError("a pluggable allocator has no statistics")


max_memory_allocated = memory_allocated
