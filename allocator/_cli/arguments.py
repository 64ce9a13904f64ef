"""Flags that several commands share."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._options import (
    PinnedOptions,
    choose_pinning,
    conf_from_environment,
    limit_from_environment,
    parse_conf,
    parse_options,
)
from .._sizes import parse_bytes

_SIZES = {
    "limit": "most bytes reserved on a device, such as 8GiB or 80%%",
    "max_cache": "most idle bytes kept",
    "reserve": "bytes taken at the first use of a device, and kept",
    "overflow": "most host memory to use for arrays that do not fit the device",
    "pinned_limit": "most bytes of pinned host memory",
}
_SWITCHES = {
    "release_before_grow": "give back idle memory before passing the watermark (default: on)",
    "share_streams": "let a stream use other streams' free memory (default: on)",
    "expandable": "back pools with CUDA virtual memory",
    "managed": "back pools with CUDA managed memory",
    "fail_on_cache_limit_hit": "raise where a request fits only if cache is released",
    "debug": "find overruns and writes to freed arrays",
    "pinned": "serve CuPy's pinned host memory too (default: on)",
}


class UsageError(Exception):
    """Something that the user can put right. It is shown as one line."""


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        named = error.filename and error.strerror
        raise UsageError(f"{error.filename}: {error.strerror}" if named else str(error)) from None


def add_option_flags(parser: argparse.ArgumentParser, for_install: bool = False) -> None:
    group = parser.add_argument_group("allocator options")
    parser.set_defaults(for_install=for_install)
    hidden = dict.fromkeys(() if for_install else vars(PinnedOptions()), argparse.SUPPRESS)
    for name, about in _SIZES.items():
        group.add_argument(_flag(name), metavar="SIZE", help=hidden.get(name, about))
    for name, about in _SWITCHES.items():
        group.add_argument(
            _flag(name), action=argparse.BooleanOptionalAction, help=hidden.get(name, about)
        )
    group.add_argument(
        "--max-fragments", metavar="N", help="raise where a pool must grow with more free pieces"
    )
    group.add_argument(
        "--max-wait", metavar="TIME", help="longest wait for a request's own stream, such as 5ms"
    )
    group.add_argument(
        "--conf",
        action="append",
        default=[],
        metavar="TEXT",
        help="any options, as in CUPY_ALLOCATOR_CONF: 'limit:80%%,expandable:true'",
    )


def options_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """Parse the option flags, and check the environment's options so that errors come early."""
    names = *_SIZES, *_SWITCHES, "max_fragments", "max_wait"
    flags = {name: getattr(arguments, name) for name in names}
    with as_usage_error():
        options = parse_conf(",".join(arguments.conf), arguments.for_install)
        options |= parse_options(
            {name: value for name, value in flags.items() if value is not None},
            arguments.for_install,
        )
        if "limit" not in conf_from_environment() | options:
            limit_from_environment()
        choose_pinning(options)
    return options


def device_size(text: str, flag: str) -> int:
    with as_usage_error():
        size = parse_bytes(text, flag)
    if not size:
        raise UsageError(f"{flag} must be more than 0")
    return size


def output_path(text: str, *inputs: str) -> Path:
    """Check an output path early, and make it absolute in case the program changes directory."""
    path = Path(text).absolute()
    if path.is_dir():
        raise UsageError(f"{text} is a directory")
    if not path.parent.is_dir():
        raise UsageError(f"{text}: there is no directory {path.parent}")
    if path.exists() and any(os.path.exists(name) and path.samefile(name) for name in inputs):
        raise UsageError(f"{text} is also an input, and would be overwritten")
    return path


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
