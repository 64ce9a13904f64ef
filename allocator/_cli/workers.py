"""Following a program under `run` or `compare` into its `multiprocessing` workers."""

import multiprocessing.spawn
import multiprocessing.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

_FORK_SERVER = "ignore"  # the process name that `multiprocessing` gives it


class _CallWhenUnpickled(NamedTuple):
    function: Callable[[], object]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, ()


def follow_spawned(
    start: Callable[[], object], simulated: bool, on_spawn: Callable[[], None] = lambda: None
) -> None:
    """Have each spawned worker call `start`, which is pickled, before it imports the program.

    `on_spawn` is called in this process, just before each spawn.
    """
    original = multiprocessing.spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        on_spawn()
        data = original(name)
        if name == _FORK_SERVER and simulated:
            # Importing the program there would import CuPy ahead of the simulator.
            data.pop("init_main_from_path", None)
        return data | {"allocator": _CallWhenUnpickled(start)}

    multiprocessing.spawn.get_preparation_data = get_preparation_data


def at_exit(finish: Callable[[], None]) -> None:
    """Call `finish` last when this worker exits. A forked worker skips `atexit` handlers."""
    multiprocessing.util.Finalize(None, finish, exitpriority=-sys.maxsize)
