"""The one door through which tests reach the allocator's private modules.

Importing it imports neither CuPy nor CUDA.
"""

from allocator import _core as core
from allocator._api import attachment, installation
from allocator._api.installation import installed_or_none
from allocator._cli.compare.advice import advise
from allocator._cli.compare.results import Result
from allocator._cli.devices import device_name, has_gpu
from allocator._cli.devices import stalled as stalled_by_host
from allocator._cli.main import main as command_line
from allocator._clients.cupy import binding
from allocator._clients.cupy import private as cupys_parts
from allocator._cuda import driver, libraries, virtual
from allocator._cuda.streams import abort_capture
from allocator._device import captures, waiting
from allocator._device.device import devices
from allocator._device.filters import ALL_CACHED, NOTHING, BlockFilter
from allocator._doctor import allocator_checks, memory_checks
from allocator._doctor.tools import Skipped
from allocator._files import atomic_write, open_decompressed
from allocator._inspect import plain_data, snapshot_file
from allocator._inspect.findings import find
from allocator._inspect.history import History
from allocator._inspect.report import segment_map, write_report
from allocator._inspect.report.figures import describe_snapshot
from allocator._inspect.report.stacks import StackTable
from allocator._inspect.snapshot_file import (
    FORMAT_VERSION,
    SnapshotError,
    looks_like_snapshot,
    read_snapshot,
    write_snapshot,
)
from allocator._options import Options, parse_conf, parse_options
from allocator._policy import release as release_policy
from allocator._pools import registry
from allocator._pools.registry import pinned_pools
from allocator._replay import engine, readers
from allocator._replay.readers import read_trace
from allocator._replay.recorder import Recorder
from allocator._replay.smallest import device_sizes
from allocator._replay.trace import FREE, TraceBuilder, TraceError
from allocator._sizes import format_bytes
from allocator._slow_path import lifetime
from allocator._stores import backings, extents, page_sizes, pages, segment_sizes
from allocator._text import printable
from allocator.sim import _latencies as latencies
from allocator.sim._libcuda import locked as in_simulated_call


def device_pools():
    """Every pool's part on every device, closed ones too while they have memory."""
    return [pool for index in list(devices) for pool in registry.pools_on(index)]


def has_moved_pages(pool):
    """Whether some are still mapped at their old addresses too."""
    return isinstance(pool.store, pages.Pages) and any(
        not each.page.in_heap and each.page.memory.is_mapped for each in pool.store._changing
    )


def locks():
    of_devices = [lock for each in devices.values() for lock in (each.lock, each.no_new_captures)]
    return [registry.lock, *of_devices, *(pool.lock for pool in pinned_pools)]


def state_of(caching_pool):
    return caching_pool._allocator


def forget_everything():
    """Write off what the driver would not take back."""
    captures._living.clear()
    pinned_pools.clear()
    for allocator in registry.allocators():
        allocator.device_pools.clear()
        registry.forget_if_spent(allocator)


def torch_streams():
    """Importing it imports PyTorch."""
    from allocator._clients.torch import streams

    return streams
