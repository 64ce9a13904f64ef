"""A toy allocator that writes snapshots, and counts for itself what they should say."""

import random
from collections import Counter

MiB = 1 << 20
LIBRARY = "/env/lib/python3.11/site-packages"


def frame(filename, line=1, name="f"):
    return {"filename": filename, "line": line, "name": name}


def stack(filename, line=1, name="f"):
    """A user's line as it is really recorded: between CuPy and the program's start."""
    return [
        frame(f"{LIBRARY}/cupy/_creation/basic.py", 32, "empty"),
        frame(filename, line, name),
        frame("/app/main.py", 90, "<module>"),
    ]


class Program:
    """First fit within a pool, with an event for everything it does."""

    def __init__(self, device=0):
        self.device = device
        self.pools = {"default": (0, 0)}
        self.segments = []
        self.events = []
        self.clock = 1_700_000_000_000_000
        self.allocated = Counter()
        self.reserved = Counter()
        # (allocated, reserved) by pool, before the first event and after each.
        self.states = [(Counter(), Counter())]
        self._next_address = 0x7F00_0000_0000

    def record(self, action, pool="default", **fields):
        self.clock += 100
        pool_id = self.pools.setdefault(pool, (0, len(self.pools)))
        event = {"action": action, "size": 0, "stream": 0, "frames": [], **fields}
        self.events.append({**event, "time_us": self.clock, "pool_id": pool_id})
        self.states.append((+self.allocated, +self.reserved))

    def alloc(self, size, frames=(), pool="default"):
        rounded = -(-size // 512) * 512
        segment, block = self._find(rounded, pool) or self._grow(rounded, pool)
        if block["size"] > rounded:
            rest = _idle(block["address"] + rounded, block["size"] - rounded)
            segment["blocks"].insert(segment["blocks"].index(block) + 1, rest)
        block.update(size=rounded, requested_size=size, state="active_allocated")
        block["frames"] = frames or []
        self.allocated[pool] += rounded
        self.record("alloc", pool, addr=block["address"], size=size, frames=block["frames"])
        return block, pool

    def free(self, handle, *, pending=False, held_for_graph=False):
        block, pool = handle
        self.allocated[pool] -= block["size"]
        where = {"addr": block["address"], "size": block["requested_size"]}
        self.record("free_requested", pool, **where)
        if pending:
            block["state"] = "active_pending_free"
            return
        self.record("free_completed", pool, **where)
        block.update(_idle(block["address"], block["size"]))
        if held_for_graph:
            block["held_for_graph"] = True

    def empty_cache(self):
        for segment in list(self.segments):
            if all(map(_is_cached, segment["blocks"])):
                self.segments.remove(segment)
                pool, size = segment["pool_name"], segment["total_size"]
                self.reserved[pool] -= size
                self.record("segment_free", pool, addr=segment["address"], size=size)

    def annotate(self, name, stream=7):
        self.record("annotate", name=name, addr=0, stream=stream)

    def snapshot(self):
        for segment in self.segments:
            in_use = [b["size"] for b in segment["blocks"] if b["state"] == "active_allocated"]
            segment["allocated_size"] = sum(in_use)
        return {
            "format_version": 1,
            "pools": [{"id": pool_id, "name": name} for name, pool_id in self.pools.items()],
            "allocator_settings": {"limit": 0, "expandable": False},
            "segments": self.segments,
            "device_traces": [*([] for _ in range(self.device)), self.events],
        }

    def _find(self, size, pool):
        for segment in self.segments:
            for block in segment["blocks"] if segment["pool_name"] == pool else ():
                if _is_cached(block) and block["size"] >= size:
                    return segment, block
        return None

    def _grow(self, size, pool):
        size = -(-size // (2 * MiB)) * 2 * MiB
        address, self._next_address = self._next_address, self._next_address + size
        self.reserved[pool] += size
        self.record("segment_alloc", pool, addr=address, size=size)
        segment = {
            "device": self.device,
            "address": address,
            "total_size": size,
            "stream": 0,
            "segment_pool_id": self.pools[pool],
            "pool_name": pool,
            "blocks": [_idle(address, size)],
        }
        self.segments.append(segment)
        return segment, segment["blocks"][0]


def _idle(address, size):
    return {
        "address": address,
        "size": size,
        "requested_size": 0,
        "state": "inactive",
        "frames": [],
    }


def _is_cached(block):
    return block["state"] == "inactive" and not block.get("held_for_graph")


def small_program():
    """Peaks at 112 MiB, ends with 72 MiB, and has a capture, a failure and every block state."""
    program = Program()
    program.alloc(64 * MiB, stack("/app/model.py", 10, "load"), pool="weights")
    scratch = program.alloc(48 * MiB, stack("/app/model.py", 20, "forward"))
    program.free(scratch)
    program.alloc(8 * MiB, stack("/app/données.py", 30, "batch"))
    program.free(program.alloc(4 * MiB, stack("/app/copy.py", 40, "send")), pending=True)
    program.annotate("capture_begin")
    program.free(program.alloc(2 * MiB, stack("/app/model.py", 50, "step")), held_for_graph=True)
    program.annotate("capture_end")
    program.record("oom", size=1024 * MiB, device_free=5 * MiB, frames=stack("/app/big.py", 60))
    return program


def random_program(seed, calls=300, pools=("default", "weights", "decode")):
    chance = random.Random(seed)
    program = Program()
    live = []
    for _ in range(calls):
        roll = chance.random()
        if roll < 0.05:
            program.empty_cache()
        elif roll < 0.5 and live:
            program.free(live.pop(chance.randrange(len(live))), pending=chance.random() < 0.1)
        else:
            frames = stack("/app/model.py", chance.randrange(5))
            live.append(program.alloc(chance.randint(1, 5 * MiB), frames, chance.choice(pools)))
    return program
