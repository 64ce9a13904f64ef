"""What a generated service does. A seed decides all of it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from allocator._sizes import MiB

SEEDS = {"tuning": 0, "checking": 300_000}
_SMALLEST = MiB // 16


@dataclass(frozen=True)
class Service:
    seed: int
    requests: int
    # Who makes the streams, and how long they live
    streams: str
    stream_count: int
    blocking: bool
    threads: int  # 0 serves on the main thread, and -1 on a new thread for each request
    devices: int
    job: str
    in_flight: int  # how many requests the host runs ahead
    sizes: str
    largest: int
    steps: tuple[float, ...]  # each array of a request, as a share of the request's size
    dropped: str  # when a request lets go of its result
    pinned: bool
    reader: str  # who else reads the result
    guard: str  # what keeps the result intact for that reader
    transfer: str  # how a pinned service moves its data
    transfer_sizes: str
    buffer_dropped: str  # when it lets go of its pinned buffer

    def request_sizes(self) -> Iterator[int]:
        rng = random.Random(self.seed)
        classes = [rng.randint(self.largest // 16, self.largest) for _ in range(4)]
        for number in range(self.requests):
            yield {
                "fixed": self.largest,
                "by stream": classes[number % self.stream_count % len(classes)],
                "classes": rng.choice(classes),
                "uniform": rng.randint(MiB, self.largest),
                "skewed": int(_SMALLEST * (self.largest / _SMALLEST) ** rng.random()),
                "growing": self.largest * (number + 8) // (self.requests + 8),
            }[self.sizes]


def service(seed: int, requests: int = 80) -> Service:
    rng = random.Random(seed)
    choose = rng.choice
    streams = choose(
        ["null", "kept", "kept", "new", "new", "kept external", "new external", "per-thread"]
    )
    blocking = streams in ("null", "per-thread") or rng.random() < 0.2
    jobs = ["none", "endless", "endless", "repeated", "on a thread", "on a peer", "on null"]
    return Service(
        seed=seed,
        requests=requests,
        streams=streams,
        stream_count=choose([2, 3, 4, 8]),
        blocking=blocking,
        threads=choose([0, 0, 0, 2, 4, -1]),
        devices=choose([1, 1, 1, 2]),
        job=choose(jobs[:-1] if blocking else jobs),
        in_flight=choose([1, 1, 2, 4, 8]),
        sizes=choose(["fixed", "by stream", "classes", "uniform", "skewed", "growing"]),
        largest=choose([24, 64, 150, 400]) * MiB + rng.randrange(MiB),
        steps=tuple(choose([1, 1, 1, 2, 0.5, 0.3, 0.05]) for _ in range(rng.randint(1, 4))),
        dropped=choose(["at once", "after the with", "when done", "much later"]),
        pinned=rng.random() < 0.4,
        reader=choose(["nobody", "nobody", "nobody", "side stream", "side stream", "library"]),
        guard=choose(["event", "reference", "record_stream", "luck"]),
        transfer=choose(["raw pointer", "raw pointer", "set", "set", "get", "asarray"]),
        transfer_sizes=choose(["capped", "a quarter", "random"]),
        buffer_dropped=choose(["at once", "after its copy", "when done", "when done"]),
    )
