"""Sharing arrays with a second process, which is this module run as a program."""

import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from .. import sim
from .._api.inspection import memory_stats
from .._api.sharing import share
from .._cli.devices import stalled
from .._cuda import virtual
from .._cuda.cupy import cupy, runtime
from .._device.waiting import poll
from .tools import Skipped, expect, expect_bytes, filled, installed

_SIZE = 40 << 20  # more than one page
_BEFORE, _WRITTEN, _ANSWER = 1, 2, 3
_SECONDS = 5


@contextmanager
def _reader() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    command = [sys.executable, "-m", __name__, *["--sim"] * bool(sim.current())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            yield cast(IO[bytes], child.stdin), cast(IO[bytes], child.stdout)
        finally:
            child.kill()


def _send(pipe: IO[bytes], value: Any) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def _share(expandable: bool) -> None:
    stream = cupy.cuda.Stream(non_blocking=True)
    with installed(expandable=expandable), _reader() as (requests, answers):
        pickle.load(answers)  # The reader has started.
        array = filled(_SIZE, _BEFORE)
        runtime.deviceSynchronize()
        with stalled(stream.ptr), stream:
            array.data.memset_async(_WRITTEN, _SIZE, stream)
            _send(requests, share(array))
            pickle.load(answers)  # The reader has opened the array and queued a copy of it.
        expect(pickle.load(answers), "the reader did not wait for the owner's work")
        expect_bytes(array, _ANSWER, "what the reader wrote")
        is_let_go = poll(lambda: not memory_stats().shared_bytes, _SECONDS)
        expect(is_let_go, "the block stayed shared after the reader had dropped it")


def another_process_opens_an_array_in_a_segment() -> None:
    _share(expandable=False)


def another_process_opens_an_array_in_pages() -> None:
    device = runtime.getDevice()
    kind = virtual.is_supported(device) and virtual.page_kinds(device)[0]
    if not (kind and virtual.handle_types_of(kind).value & virtual.POSIX_FD):
        raise Skipped("the device gives no file descriptors for pages")
    _share(expandable=True)


def _read() -> None:
    if "--sim" in sys.argv:
        sim.install(devices=2, strict=True)
    copy = filled(_SIZE, 0)
    _send(sys.stdout.buffer, None)
    array = pickle.load(sys.stdin.buffer).open()
    copy.data.copy_from_device_async(array.data, _SIZE)
    _send(sys.stdout.buffer, None)
    array.data.memset_async(_ANSWER, _SIZE)
    del array
    _send(sys.stdout.buffer, bool((copy.get() == _WRITTEN).all()))
    sys.stdin.buffer.read()


CHECKS = [another_process_opens_an_array_in_a_segment, another_process_opens_an_array_in_pages]

if __name__ == "__main__":
    _read()
