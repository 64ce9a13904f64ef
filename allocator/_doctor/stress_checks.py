"""Checks that fail by hanging, which the process that started them reports."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from .. import sim
from .._api.memory import empty_cache, record_stream
from .._cuda.cupy import cupy, runtime
from .._sizes import MiB
from .tools import expect, filled, installed

_SECONDS, _SIMULATED_SECONDS = 2, 0.1
_CALLBACKS_AT_ONCE = 16


@installed()
def python_callbacks_do_not_block_allocation() -> None:
    """A hit, a free and a fence ask the driver with the GIL held. That would hang if the driver
    held a lock that those calls need while a callback waited for the GIL."""
    streams = [cupy.cuda.Stream.null, cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)]
    end = time.monotonic() + (_SIMULATED_SECONDS if sim.current() else _SECONDS)
    ran: list[object] = []

    def call_back() -> int:
        rounds = 0
        while rounds < len(streams) or time.monotonic() < end:
            stream, rounds = streams[rounds % len(streams)], rounds + 1
            for _ in range(_CALLBACKS_AT_ONCE):
                stream.launch_host_func(ran.append, None)
                stream.add_callback(lambda *arguments: ran.append(None), None)
            stream.synchronize()
        return 2 * _CALLBACKS_AT_ONCE * rounds

    with ThreadPoolExecutor(1) as elsewhere:
        launched = elsewhere.submit(call_back)
        for step in itertools.count():
            with streams[step % 3]:
                record_stream(filled((1 + step % 5) * MiB, 0), streams[step // 3 % 3])
                filled(512, 0)
            if step % 64 == 63:
                empty_cache()  # so that misses and their fences go on
            if launched.done():
                break
    runtime.deviceSynchronize()
    expect(len(ran) == launched.result(), "some callbacks never ran")


CHECKS = [python_callbacks_do_not_block_allocation]
