"""`attach()`, which makes other libraries allocate from the installed allocator."""

from importlib import import_module
from typing import Protocol, cast

from .._pools import registry
from .._pools.pool import Allocator
from . import installation

# Maps each library's import name to its module in `_clients`.
CLIENTS = {"torch": "torch", "numba": "numba", "cuda.core": "cuda_core", "rmm": "rmm"}


class Client(Protocol):
    """A module in `_clients`. It is imported after its library, with no side effects."""

    def check(self) -> None:
        """Raise if the library cannot be attached, such as when it is too late. Change nothing."""

    def attach(self, allocator: Allocator) -> None:
        """Serve the library from this allocator. Each later `install()` calls it again."""


attached: dict[str, Client] = {}


def attach(*names: str) -> None:
    """Make other libraries allocate from the same pools as CuPy, for the rest of the process.

    The names are "torch", "numba", "cuda.core" and "rmm". Call this after `install()`, and before
    those libraries first use CUDA. If one of them cannot be attached, none is. A library that is
    already attached is left as it is.
    """
    require_known(*names)
    installation.installed("attach()")
    clients = {name: _load(name) for name in names}
    with registry.lock:
        allocator = installation.installed("attach()")
        new = {name: client for name, client in clients.items() if name not in attached}
        for client in new.values():
            client.check()
        for name, client in new.items():
            client.attach(allocator)
            attached[name] = client
            installation.listeners.append(client.attach)


def require_known(*names: object) -> None:
    known = ", ".join(map(repr, CLIENTS))
    if not names:
        raise TypeError(f"name at least one library to attach: {known}")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a library to attach is given by its name ({known}), not as {name!r}")
        if name not in CLIENTS:
            raise ValueError(f"cannot attach {name!r}: the libraries that can be are {known}")


def _load(name: str) -> Client:
    try:
        import_module(name)
        return cast(Client, import_module(f".._clients.{CLIENTS[name]}", __package__))
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"cannot attach {name!r}, which is not installed ({error})", name=error.name
        ) from None
