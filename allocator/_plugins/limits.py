"""Holding one test to its markers' limits."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from .._api.installation import install, installed_or_none, is_installed, uninstall
from .._cuda.cupy import cupy
from .._cuda.libraries import NoDeviceError
from .._inspect.peaks import Usage
from .._sizes import format_bytes, parse_bytes
from . import measuring

_DISPLACED = "another allocator is serving CuPy, so the test's GPU memory cannot be measured"


@contextmanager
def enforcing(memory_mark: Any, leaks_mark: Any) -> Iterator[Callable[[], str]]:
    """Yield a function to call after the test, which says what is over its limit, if anything."""
    memory, leaks = _limit(memory_mark, None), _limit(leaks_mark, 0)
    with ExitStack() as stack:
        if not installed_or_none():
            try:
                install()
            except NoDeviceError as error:
                message = f"the marker needs a GPU, or --gpu-sim SIZE: {error.args[0]}"
                raise pytest.fail.Exception(message, pytrace=False) from None
            stack.callback(uninstall)
        measured, was_serving = installed_or_none(), is_installed()
        stack.enter_context(measuring.history())
        usages = stack.enter_context(measuring.usage_by_device())

        def find_failure() -> str:
            if not (was_serving and is_installed() and installed_or_none() is measured):
                return _DISPLACED
            parts = [] if memory is None else list(_peaks_over(memory, usages))
            parts += [] if leaks is None else _leaks_over(leaks, usages)
            return "\n".join(map(str, parts and [*parts, *measuring.caveats()]))

        yield find_failure


def _limit(mark: Any, default: int | None) -> int | None:
    if mark is None:
        return None
    given = [*mark.args, *mark.kwargs.values()] or [default]
    try:
        if len(given) > 1 or given[0] is None or mark.kwargs.keys() - {"size"}:
            raise ValueError(f'{mark.name} takes one size, as in {mark.name}("150MiB")')
        return parse_bytes(given[0], f"the size in {mark.name}")
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _peaks_over(limit: int, usages: list[Usage]) -> Iterator[object]:
    for device, usage in enumerate(usages):
        if usage.peak_bytes > limit:
            yield _excess("peaked at", usage.peak_bytes, device, limit)
            yield from measuring.peak_holders(usage)


def _leaks_over(limit: int, usages: list[Usage]) -> Iterator[object]:
    for device, usage in enumerate(usages):
        if not usage.allocations:
            continue
        if _left(usage) > limit:  # Neither garbage nor CuPy's cache of FFT plans is a leak.
            if "cupy.fft" in sys.modules:
                with cupy.cuda.Device(device):
                    cupy.fft.config.get_plan_cache().clear()
            gc.collect()
        if (left := _left(usage)) > limit:
            yield _excess("left", left, device, limit)
            yield usage.holders()


def _left(usage: Usage) -> int:
    """The bytes that the test left allocated, by the larger of two counts.

    The net figure misses a leak if older arrays were freed, and holders do if history was off.
    """
    return max(usage.net_bytes, usage.holders().total_bytes)


def _excess(verb: str, size: int, device: int, limit: int) -> str:
    return (
        f"The test {verb} {format_bytes(size)} on {measuring.name_of(device)}, which is "
        f"{format_bytes(size - limit)} over its limit of {format_bytes(limit)}."
    )
