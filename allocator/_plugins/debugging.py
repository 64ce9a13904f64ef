"""`pytest --gpu-debug`. It checks after each phase of a test, so no later test gets the blame."""

import os
import traceback
from collections.abc import Generator
from typing import Any

import pytest

from .._options import CONF_VARIABLE, conf_from_environment

_UNCHECKED = "--gpu-debug cannot check this test, since the allocator has debug=False"


def start(config: Any) -> None:
    """Turn debugging on through the environment, to cover tests' `install()` and subprocesses."""
    try:
        given = conf_from_environment() and os.environ[CONF_VARIABLE].strip().strip("'\"")
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        patch.setenv(CONF_VARIABLE, f"{given or ''},debug:true")
        _install()
    except (ValueError, ImportError, RuntimeError) as error:
        raise pytest.UsageError(f"--gpu-debug: {error}") from None
    config.pluginmanager.register(_Checker())


def _install() -> None:
    """Install the allocator so that a test's own `install()` may replace it, with any options."""
    from .._api import installation

    if not installation.installed_or_none():
        installation.install_for_launcher({})


def _check(outcome: Any) -> None:
    from .._api.installation import installed_or_none
    from .._api.memory import verify

    try:
        verify()
    except RuntimeError as error:  # CUDA raises one too, for a write outside all memory.
        text = "".join(traceback.format_exception_only(error)).rstrip()
        if outcome.excinfo and isinstance(outcome.excinfo[1], Exception):
            outcome.excinfo[1].add_note(text)
        else:
            outcome.force_exception(pytest.fail.Exception(text, pytrace=False))
    if not outcome.excinfo and (allocator := installed_or_none()) and not allocator.options.debug:
        outcome.force_exception(pytest.fail.Exception(_UNCHECKED, pytrace=False))


class _Checker:
    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, None]:
        _install()
        _check((yield))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        _check((yield))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, None]:
        _check((yield))
