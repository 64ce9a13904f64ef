"""RMM, from which cuDF, cuML and cuCIM allocate, reuses what CuPy has freed."""

import cupy
import rmm

import allocator

SIZE = 64 << 20
allocator.install()
allocator.attach("rmm")

freed = cupy.empty(SIZE, "uint8").data.ptr
resource = rmm.mr.get_per_device_resource(0)
address = resource.allocate(SIZE)  # as a column of cuDF's would
print("RMM was given CuPy's memory:", address == freed)
resource.deallocate(address, SIZE)
