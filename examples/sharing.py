"""One process hands batches to another, and no batch is copied."""

import multiprocessing

import cupy
import numpy

import allocator


def consume(batches):
    for handle in iter(batches.get, None):
        print("Received a batch of", handle.open()[0, 0].get())


def main():
    allocator.install()
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    batches = context.Queue(2)
    consumer = context.Process(target=consume, args=(batches,))
    consumer.start()
    for value in range(3):
        batches.put(allocator.share(cupy.asarray(numpy.full((1024, 1024), value))))
    batches.put(None)
    consumer.join()  # The owner must outlive the arrays that it has shared.


if __name__ == "__main__":
    main()
