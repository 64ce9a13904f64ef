"""Two models that do not fit together take turns on one GPU, and their graphs keep working."""

import cupy
import numpy

import allocator

MiB = 1 << 20
allocator.install(limit=96 * MiB)  # The limit stands in for a small GPU.


class Model:
    def __init__(self, name, value):
        self.name, self.value = name, value
        self.pool = allocator.mempool(name, expandable=True)
        with self.pool:
            self.weights = cupy.asarray(numpy.full(64 * MiB, value, "uint8"))
            with allocator.capture() as self.graph:
                # A plain copy, so that the result is right on the simulated device too.
                self.output = cupy.empty(MiB, "uint8")
                self.output.data.copy_from_device_async(self.weights.data, MiB)
        self.pool.pause()

    def run(self):
        self.pool.resume()
        self.graph.launch()
        result = self.output.get()
        self.pool.pause()
        return result


models = Model("encoder", 1), Model("decoder", 2)
for model in models * 2:
    print(f"The {model.name}'s result is right:", (model.run() == model.value).all())

stats = allocator.memory_stats()
needed, held = stats.paused_bytes // MiB, stats.peak_reserved_bytes // MiB
print(f"They need {needed} MiB, and held {held} at most.")
