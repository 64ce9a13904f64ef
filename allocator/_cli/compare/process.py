"""One process of a run: it sets up the pool and the meter, and then becomes the program."""

import atexit
import multiprocessing.util
import os
import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ... import sim
from ..._cuda.cupy import cupy
from ..._cuda.libraries import NoDeviceError, libcuda
from .. import program, workers
from ..arguments import UsageError, as_usage_error
from . import pools
from .launching import ORDERS, REFUSAL
from .meter import Meter
from .records import Record, new_record
from .results import CUPY, EXPANDABLE, Settings


class Measurement:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._folder = folder
        if settings.simulated_bytes:
            sim.install(settings.simulated_bytes)
        libcuda()
        self._meter = meter = Meter(new_record(folder))
        if settings.allocator == CUPY:
            stand_ins = pools.use_cupys(meter, settings.options)
        else:
            stand_ins = pools.use_ours(meter, settings.options, settings.allocator == EXPANDABLE)
        self._is_installing = False
        self._set_allocator = cupy.cuda.set_allocator
        self._using_allocator = cupy.cuda.using_allocator
        cupy.cuda.set_allocator = cupy.cuda.memory.set_allocator = self._set
        cupy.cuda.using_allocator = self._using
        for name, function in stand_ins._asdict().items():
            setattr(sys.modules["allocator"], name, partial(self._stand_in, function))

        atexit.register(meter.write_all)  # after the program's threads and its own exit handlers
        os.register_at_fork(after_in_child=self._after_fork)
        multiprocessing.util.register_after_fork(meter, lambda _: workers.at_exit(meter.write_all))
        start_worker = partial(Measurement, settings, folder)
        workers.follow_spawned(start_worker, bool(settings.simulated_bytes))
        meter.record.began = time.monotonic()

    def _stand_in(self, function: Callable[..., Any], /, **options: Any) -> Any:
        self._meter.record.installs = self._is_installing = True
        try:
            return function(**options)
        finally:
            self._is_installing = False

    def _set(self, allocator: Any = None) -> None:
        self._note(allocator)
        self._set_allocator(allocator)

    def _using(self, allocator: Any = None) -> Any:
        self._note(allocator)
        return self._using_allocator(allocator)

    def _note(self, malloc: Any) -> None:
        self._meter.record.bypassed |= not (self._is_installing or self._meter.watches(malloc))

    def _after_fork(self) -> None:
        """A child forked after its parent has allocated cannot use CUDA, so it has no figures."""
        self._meter.record = Record() if self._meter.has_readings else new_record(self._folder)


def main(folder: Path) -> int:
    settings, argv, as_module = pickle.loads((folder / ORDERS).read_bytes())
    try:
        with as_usage_error():
            Measurement(settings, folder)
    except (UsageError, NoDeviceError, ImportError) as error:
        (folder / REFUSAL).write_text(str(error))
        return 2
    return program.run(argv, as_module=as_module)
