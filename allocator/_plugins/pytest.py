"""The pytest plugin. It loads in every run, so it imports the rest only when it is used."""

from collections.abc import Generator
from typing import Any

import pytest

_MARKERS = {
    "limit_gpu_memory": "(size): fail if the test has more GPU memory allocated at once",
    "limit_gpu_leaks": "(size=0): fail if the test leaves more of its GPU memory allocated",
}


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("allocator").addoption(
        "--gpu-sim",
        metavar="SIZE",
        help="run CuPy on a simulated device of this size, such as 8GiB; kernels do not run",
    )
    parser.getgroup("allocator").addoption(
        "--gpu-debug",
        action="store_true",
        help="fail a test that writes outside a GPU array, or to a freed one",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    """Apply the flags before any conftest can import CuPy or allocate."""
    flags = early_config.known_args_namespace
    if flags.gpu_sim is not None:
        _simulate(flags.gpu_sim)
    if flags.gpu_debug:
        from . import debugging

        debugging.start(early_config)


def _simulate(size: str) -> None:
    from .. import sim
    from .._sizes import parse_bytes

    try:
        memory = parse_bytes(size, "the size")
        if not memory:
            raise ValueError("the size must be more than 0")
        (sim.current() or sim.install()).resize(memory)
    except (ValueError, ImportError, sim.SimulatorError) as error:
        raise pytest.UsageError(f"--gpu-sim: {error}") from None


def pytest_configure(config: Any) -> None:
    for name, about in _MARKERS.items():
        config.addinivalue_line("markers", name + about)


def pytest_report_header(config: Any) -> list[str]:
    size = config.getoption("gpu_sim")
    return [f"GPU: a simulated device of {size}, where computed values mean nothing"] * bool(size)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, Any, None]:
    marks = [item.get_closest_marker(name) for name in _MARKERS]
    if not any(marks):
        yield
        return
    from .limits import enforcing

    with enforcing(*marks) as find_failure:
        outcome = yield
        if outcome.excinfo is None and (failure := find_failure()):
            outcome.force_exception(pytest.fail.Exception(failure, pytrace=False))
