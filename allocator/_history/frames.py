"""Which frame of a stack its memory is charged to."""

import fnmatch
import inspect
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

# A frame has `filename`, `line` and `name`, as in a snapshot. Stacks are innermost first.
Frame = dict[str, Any]
Frames = Sequence[Frame]
_Ignored = str | os.PathLike[str] | ModuleType | Callable[..., object]
Ignore = _Ignored | Iterable[_Ignored]

UNKNOWN: Frame = {"filename": "<unknown>", "line": 0, "name": ""}

_LIBRARIES = "allocator", "cupy", "cupyx", "cupy_backends", "torch", "numba", "cuda.core"
_PACKAGE = f"(?:{'|'.join(name.replace('.', '/') for name in _LIBRARIES)}|numba_cuda)"
_INSTALLED = re.compile(
    rf"""
      -packages/ {_PACKAGE} /
    | ^ {_PACKAGE} / .* \.p(?:yx|xd|xi) $
    | /lib/python3\.\d+t?/ (?!site-packages|dist-packages)
    | ^<frozen
    """,
    re.VERBOSE,
)
# A guess at a source checkout. A folder's name alone proves nothing: ~/torch/train.py is a user's.
_CHECKED_OUT = re.compile(
    rf"(?:^|/){_PACKAGE}/(?:_|(?:autograd|cuda|fft|linalg|nn|optim|random|scipy|sim)/)"
)
_NATIVE = re.compile(r"^\?*$|\.(?:c|cc|cpp|cu|cuh|h|hpp|S|so[.\d]*)$")
# In a stack with no Python frame, as in a backward pass, these say best what the memory is for.
_NATIVE_CULPRITS = re.compile(r"torch::autograd::\S*::apply\b"), re.compile(r"at::native::")
_NATIVE_PLUMBING = re.compile(r"torch::unwind|CapturedTraceback|gather_with_cpp|CachingAllocator")
_PACKAGE_PATH = re.compile(r".*/(?:site|dist)-packages/(.+)")
_LAUNCHER = re.compile(
    r"^<frozen runpy>$|/runpy\.py$|/allocator/(?:_cli/[\w/]+|__main__)\.py$|/cupy-allocator$"
)


def library_folders() -> list[str]:
    """Where this process has the libraries whose frames are not the user's."""
    modules = (sys.modules.get(name) for name in _LIBRARIES)
    return [str(folder) for module in modules for folder in getattr(module, "__path__", ())]


def without_launcher(frames: Frames) -> Frames:
    end = len(frames)
    while end > 1 and _LAUNCHER.search(frames[end - 1]["filename"]):
        end -= 1
    return frames[:end]


def short_names(filenames: Iterable[str]) -> dict[str, str]:
    """For each file, the shortest end of its path that no other file has.

    An installed file keeps at least its path from the package's name on.
    """
    parts = {name: _parts(name.replace("\\", "/")) for name in filenames}
    short: dict[str, str] = {}
    length = 0
    while parts:
        length += 1
        ends = {name: "/".join(path[-length:]) for name, path in parts.items()}
        counts = Counter(ends.values())
        for name, end in ends.items():
            if counts[end] == 1 or length >= len(parts[name]):
                short[name] = end
                del parts[name]
    return short


def _parts(path: str) -> list[str]:
    if installed := _PACKAGE_PATH.fullmatch(path):
        return [*path[: installed.start(1) - 1].split("/"), installed[1]]
    return path.split("/")


class Attribution:
    """Charges memory to the user's innermost frame, or else to the one of least `distance`."""

    def __init__(self, folders: Iterable[str] | None = None, *ignores: Ignore) -> None:
        """Without `folders`, as for PyTorch's snapshots, libraries are recognised by name."""
        self._folders = None if folders is None else tuple(f"{folder}/" for folder in folders)
        self._ignored = [_matcher(each) for ignore in ignores for each in _listed(ignore)]
        self._distances: dict[tuple[str, str, bool], int] = {}

    def site(self, frames: Frames) -> Frame:
        return min(without_launcher(frames), key=self.distance, default=UNKNOWN)

    def distance(self, frame: Frame) -> int:
        """0 for the user's code, 1 if it is ignored, 2 for a library, and more if it is native."""
        key = frame["filename"], frame["name"], frame["line"] > 0
        if key not in self._distances:
            self._distances[key] = self._measure(key[0].replace("\\", "/"), *key[1:])
        return self._distances[key]

    def _measure(self, path: str, function: str, has_line: bool) -> int:
        if _NATIVE.search(path) or "::" in function or not (has_line or path.endswith(".py")):
            if _NATIVE_PLUMBING.search(function):
                return 6
            return next((n for n, p in enumerate(_NATIVE_CULPRITS, 3) if p.search(function)), 5)
        known = (
            _CHECKED_OUT.search(path) if self._folders is None else path.startswith(self._folders)
        )
        if known or _INSTALLED.search(path):
            return 2
        return int(any(matches(path, function) for matches in self._ignored))


def _listed(ignore: Ignore) -> Iterable[object]:
    return ignore if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]


def _matcher(ignored: object) -> Callable[[str, str], bool]:
    """Return a function that tells, from a frame's file and function, whether it is ignored."""
    if isinstance(ignored, ModuleType):
        folders = tuple(f"{folder}/" for folder in getattr(ignored, "__path__", ()))
        file = getattr(ignored, "__file__", None)
        return lambda path, _: path == file or path.startswith(folders)
    if callable(ignored) and (code := getattr(inspect.unwrap(ignored), "__code__", None)):
        return lambda path, function: (path, function) == (code.co_filename, code.co_name)
    if not isinstance(ignored, str | os.PathLike):
        raise TypeError(f"ignore takes names, paths, modules and functions, not {ignored!r}")
    text = os.fspath(ignored)
    module = text.replace(".", "/")
    parts = f"/{text.removeprefix('./').strip('/')}/", f"/{module}/", f"/{module}.py/"
    return lambda path, function: (
        function == text
        or any(part in f"/{path}/" for part in parts)
        or fnmatch.fnmatchcase(f"/{path}", f"*/{text}")
    )
