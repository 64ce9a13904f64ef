"""The allocator's options, from code, flags or the environment."""

import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from ._sizes import Size, parse_bytes, parse_size

CONF_VARIABLE = "CUPY_ALLOCATOR_CONF"
LIMIT_VARIABLE = "CUPY_GPU_MEMORY_LIMIT"

_TRUE = ("true", "1", "yes", "on")
_FALSE = ("false", "0", "no", "off")
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "µs": 1e6}
_DURATION = re.compile(rf"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*({'|'.join(_PER_SECOND)})?")


class _Settings:
    def require_same(self, given: Mapping[str, Any], subject: str) -> None:
        conflicts = [
            f"{name}={show(getattr(self, name))}, not {show(value)}"
            for name, value in given.items()
            if getattr(self, name) != value
        ]
        if conflicts:
            raise ValueError(
                f"{subject} with {' and '.join(conflicts)}. To change a limit, leave it out and "
                "call set_limit() on the pool. To start again with other options, first close() a "
                "named pool, or uninstall() the allocator."
            )


@dataclasses.dataclass(frozen=True)
class Options(_Settings):
    limit: Size = 0
    max_cache: Size | None = None
    release_before_grow: bool = True
    share_streams: bool = True
    expandable: bool = False
    fail_on_cache_limit_hit: bool = False
    max_fragments: int | None = None
    max_wait: float = 0.25
    reserve: Size = 0
    managed: bool = False
    overflow: int = 0
    debug: bool = False

    def for_named_pool(self, given: Mapping[str, Any]) -> "Options":
        """Return a named pool's options. It inherits all but `limit`, `max_cache` and `reserve`."""
        own: dict[str, Any] = {"limit": 0, "max_cache": None, "reserve": 0} | over_backing(given)
        return dataclasses.replace(self, **own)

    def require_consistent(self) -> None:
        """Raise if options conflict. A share is not compared with bytes, which needs a device."""
        if self.managed and self.expandable:
            raise ValueError("managed=True and expandable=True are two kinds of memory: choose one")
        if type(self.reserve) is type(self.limit) and 0 < self.limit < self.reserve:
            raise ValueError(f"reserve={show(self.reserve)} is more than limit={show(self.limit)}")


@dataclasses.dataclass(frozen=True)
class PinnedOptions(_Settings):
    """Options that only `install()` takes, since CuPy has one pinned allocator per process."""

    pinned: bool = True
    pinned_limit: int = 0


def over_backing(given: Mapping[str, Any]) -> dict[str, Any]:
    """If `managed` or `expandable` is chosen, turn the other off, so that it is not inherited."""
    is_chosen = given.get("managed") or given.get("expandable")
    return {"managed": False, "expandable": False, **given} if is_chosen else dict(given)


def take_pinned(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of `PinnedOptions` from `options`, and return them."""
    return {name: options.pop(name) for name in vars(PinnedOptions()) if name in options}


def show(value: object) -> str:
    return f"{float(value * 100):g}%" if isinstance(value, Fraction) else str(value)


def parse_options(given: Mapping[str, object], for_install: bool = False) -> dict[str, Any]:
    """Check and convert keyword options. A `limit` of None counts as not given."""
    parsed = {}
    for key, value in given.items():
        name = key.strip().lower().replace("-", "_").replace(" ", "_")
        if name not in _READERS:
            raise ValueError(_unknown_option(key, name))
        if name != "limit" or value is not None:
            parsed[name] = _READERS[name](value, name)
        if not for_install and take_pinned(parsed):
            raise ValueError(f"{name} is an option of install() only")
    return parsed


def parse_conf(text: str, for_install: bool = False) -> dict[str, Any]:
    """Read `key:value,key:value`. Of a repeated key, the last value counts."""
    parsed: dict[str, Any] = {}
    for entry in filter(None, map(_unquote, re.split(r"[,;\n]", _unquote(text)))):
        key, *value = re.split(r"[:=]", entry, maxsplit=1)
        if not value:
            raise ValueError(f"expected option:value, as in 'limit:80%', not {entry!r}")
        parsed |= parse_options({key: _unquote(value[0])}, for_install)
    return parsed


def conf_from_environment() -> dict[str, Any]:
    try:
        return parse_conf(os.environ.get(CONF_VARIABLE, ""), for_install=True)
    except ValueError as error:
        raise ValueError(f"{CONF_VARIABLE}: {error}") from None


def choose_pinning(given: Mapping[str, Any]) -> PinnedOptions:
    """Return the pinned options from `given`, with the environment's for any that it lacks."""
    return PinnedOptions(**take_pinned({**conf_from_environment(), **given}))


def limit_from_environment() -> Size:
    text = _unquote(os.environ.get(LIMIT_VARIABLE, ""))
    return parse_size(text, LIMIT_VARIABLE) if text else 0


def _unquote(text: str) -> str:
    """Strip quotes, which survive in a variable set from a Dockerfile, an IDE or cmd.exe."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _unknown_option(key: str, name: str) -> str:
    close = difflib.get_close_matches(name[:100], _READERS, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown option {key.strip()!r}{hint}; the options are {', '.join(_READERS)}"


def _is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def _read_switch(value: object, name: str) -> bool:
    if (word := str(value).strip().lower()) not in _TRUE + _FALSE:
        raise ValueError(f"{name} must be true or false (or 1/0, yes/no, on/off), not {value!r}")
    return word in _TRUE


def _read_limit(value: object, name: str) -> Size:
    return 0 if _is_none(value) else parse_size(value, name)


def _read_host_limit(value: object, name: str) -> int:
    return 0 if _is_none(value) else parse_bytes(value, name)


def _read_max_cache(value: object, name: str) -> Size | None:
    return None if _is_none(value) else parse_size(value, name)


def _read_count(value: object, name: str) -> int | None:
    if _is_none(value):
        return None
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value.strip()):
        return int(value.strip())
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise ValueError(f"{name} must be a whole number, 0 or more, or none, not {value!r}")


def _read_seconds(value: object, name: str) -> float:
    seconds = math.nan
    if isinstance(value, str) and (match := _DURATION.fullmatch(value.strip().lower())):
        seconds = float(match[1]) / _PER_SECOND[match[2] or "s"]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{name} must be 0 or more seconds, as in 0.25 or '5ms', not {value!r}")
    return seconds


_READERS: dict[str, Callable[[object, str], object]] = {
    "limit": _read_limit,
    "max_cache": _read_max_cache,
    "release_before_grow": _read_switch,
    "share_streams": _read_switch,
    "expandable": _read_switch,
    "fail_on_cache_limit_hit": _read_switch,
    "max_fragments": _read_count,
    "max_wait": _read_seconds,
    "reserve": _read_limit,
    "managed": _read_switch,
    "overflow": _read_host_limit,
    "debug": _read_switch,
    "pinned": _read_switch,
    "pinned_limit": _read_host_limit,
}
