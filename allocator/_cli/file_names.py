"""Choosing an output's format from its file name, and refusing names of other formats."""

import mimetypes
from pathlib import Path

from .arguments import UsageError

_FORMATS = {".htm": "html", ".pkl": "pickle", ".pickle": "pickle"}


def format_of(path: Path, flag: str, formats: list[str], compressed: bool = False) -> str:
    """The format that the suffix names, or the first of `formats` if the suffix is unknown."""
    known = mimetypes.MimeTypes()
    if compressed and path.suffix.lower() in (".gz", ".xz"):
        path = path.with_suffix("")
    suffix = path.suffix.lower()
    if (named := _FORMATS.get(suffix, suffix[1:])) in formats:
        return named
    if suffix in _FORMATS or suffix in known.types_map[True] or suffix in known.encodings_map:
        choices = " or ".join(f".{each}" for each in formats)
        raise UsageError(f"{flag} cannot write a {suffix} file; end the name in {choices}")
    return formats[0]
