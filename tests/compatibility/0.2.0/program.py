"""The program from which release 0.2.0 wrote the snapshots and the trace in this folder.

The files name its lines, so never edit it. Stacks are two frames deep, to leave out the launcher.
"""

import cupy

import allocator

MiB = 1 << 20


def array(size):
    return cupy.ndarray(size, "uint8")


allocator.record_history(max_frames=2)
with allocator.mempool("model", expandable=True) as model, allocator.label("load"):
    weights = array(100 * MiB)
with allocator.mempool("requests, small", limit="128MiB", reserve="64MiB"):
    bias = array(1000)
model.pause(keep=False)
array(120 * MiB)
allocator.empty_cache()
model.resume()
with allocator.mempool("scratch") as scratch:
    array(30 * MiB)
scratch.close()
with allocator.capture() as graph:
    result = array(12 * MiB)
try:
    array(2048 * MiB)
except allocator.OutOfMemoryError:
    del result
allocator.dump_snapshot("snapshot.json")
allocator.dump_snapshot("snapshot.pickle")
