"""Sizes as people write and read them."""

import math
import numbers
import re
from fractions import Fraction

# A byte count, or a share of the device.
Size = int | Fraction

MiB = 1 << 20
GiB = 1 << 30

_MAX_BYTES = 2**64 - 1
_PREFIXES = "kmgtp"
_TEXT = re.compile(
    r"(?P<number>(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)"
    r"\s*(?:(?P<percent>%)|(?P<prefix>[kmgtp])(?P<binary>i)?b?|(?P<bytes>b|bytes?))?",
    re.ASCII,
)
_BYTE_FORMS = "a byte count or text such as '2GiB' or '1.5 gb'"
_SIZE_FORMS = f"a share of the device (0.8, '80%'), {_BYTE_FORMS}"


def parse_size(value: object, name: str) -> Size:
    """Read bytes or a share of the device. `name` is what the error calls the value."""
    size = _read(value)
    if size is None:
        raise ValueError(f"{name} must be {_SIZE_FORMS}, not {value!r}")
    return size


def parse_bytes(value: object, name: str) -> int:
    """Read a size where a share of the device has no meaning."""
    size = _read(value)
    if not isinstance(size, int):
        raise ValueError(f"{name} must be {_BYTE_FORMS}, not {value!r}")
    return size


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def format_bytes(count: float) -> str:
    """Write a byte count in binary units, such as '1.50 GiB'."""
    if abs(count) < 1024:
        return f"{count:.0f} B"
    for prefix in _PREFIXES.upper():
        count /= 1024
        unit = f"{prefix}iB"
        if abs(count) < 1024:
            break
    return f"{count:,.2f} {unit}"


def _read(value: object) -> Size | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return _byte_count(Fraction(int(value)))
    if isinstance(value, Fraction):
        return _share_or_bytes(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return _share_or_bytes(Fraction(str(value)))
    if isinstance(value, str) and len(value) < 100:
        return _read_text(" ".join(value.lower().split()))
    return None


def _read_text(text: str) -> Size | None:
    match = _TEXT.fullmatch(text)
    if match is None:
        return None
    number = Fraction(match["number"].replace("_", ""))
    if match["percent"]:
        return _share_or_bytes(number / 100) if number <= 100 else None
    if match["prefix"]:
        base = 1024 if match["binary"] else 1000
        scale: int = base ** (_PREFIXES.index(match["prefix"]) + 1)
        return _byte_count(Fraction(math.ceil(number * scale)))
    if match["bytes"] or ("." not in match["number"] and number.denominator == 1):
        return _byte_count(number)
    return _share_or_bytes(number)


def _share_or_bytes(number: Fraction) -> Size | None:
    return number if 0 < number <= 1 else _byte_count(number)


def _byte_count(number: Fraction) -> int | None:
    return int(number) if number.denominator == 1 and 0 <= number <= _MAX_BYTES else None
