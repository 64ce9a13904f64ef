"""Putting the figures, the style and the scripts into one file."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from string import Template
from typing import Any

from allocator._files import StrPath, atomic_write
from allocator._history.frames import Ignore
from allocator._inspect.report.figures import describe_snapshot
from allocator._text import printable

_SCRIPTS = "elements history view holders callers failures plot chart segment_map page"


def write_report(snapshot: dict[str, Any], path: StrPath, title: str, ignore: Ignore = ()) -> None:
    """Write the report of a snapshot. On failure, `path` is left as it was."""
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    figures = json.dumps(describe_snapshot(snapshot, ignore), separators=(",", ":"))
    page = Template(_asset("page.html")).substitute(
        title=html.escape(printable(title)),
        style=_asset("page.css"),
        # With no "<" in it, no name can end the element that holds the figures.
        figures=figures.replace("<", r"\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic_write(path) as file:
        file.write(page.encode())


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
