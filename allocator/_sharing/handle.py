"""What `share()` returns. Pickling and unpickling one call no CUDA, and import no CuPy."""

import os
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from .._clients.cupy.streams import report_current
from .._cuda.cupy import cupy
from .._device.device import devices, is_dormant
from . import imports, owner
from .claims import Claim
from .exports import Export


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    offset: int  # in the block
    block_size: int


class SharedArray:
    """A picklable handle on an array's memory, from `share()`. It keeps the memory allocated."""

    def __init__(self, view: _View, owner_name: str, key: bytes) -> None:
        self._view, self._owner, self._key = view, owner_name, key
        # This is None for an empty array. If there is no hold, it is the error for `open()`.
        self._hold: Export | Claim | tuple[type[Exception], str] | None = None
        _handles[id(self)] = self

    def open(self) -> Any:
        """Return a CuPy array on the same memory.

        The current stream waits for the work that was queued on the array when it was shared.
        """
        view, hold = self._view, self._hold
        if isinstance(hold, tuple):
            raise hold[0](hold[1])
        _require_cuda("opened")
        if hold is None:
            return cupy.ndarray(view.shape, view.dtype)
        from . import opened  # which imports CuPy

        if isinstance(hold, Claim):
            opened.follow_streams()
        if (place := report_current()).capture:
            raise RuntimeError("a shared array cannot be opened during a capture; open it before")
        if isinstance(hold, Claim):
            opened.mark_older_work(place.device)
            memory = opened.ImportedMemory(hold, imports.map_block(hold, place), view.block_size)
        else:
            hold.require_memory()
            hold.precede(place)
            memory = opened.OwnMemory(hold)
        pointer = cupy.cuda.MemoryPointer(memory, view.offset)
        return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)

    def close(self) -> None:
        """Release this handle's hold on the array, and that of every pickle not yet unpickled.

        Other handles and opened arrays stay valid.
        """
        hold, self._hold = self._hold, (RuntimeError, "the handle is closed")
        if isinstance(hold, Export):
            owner.withdraw(hold)
        elif isinstance(hold, Claim):
            with suppress(RuntimeError):
                hold.ask("withdraw")

    def _issue_ticket(self) -> bytes:
        """Return a ticket for a pickle, or b"" on failure. A queue pickles on a thread of its own,
        so the failure is left for `open()` to report."""
        if isinstance(hold := self._hold, Export):
            return owner.issue(hold)
        with suppress(RuntimeError):
            return bytes(hold.ask("issue")[0]) if isinstance(hold, Claim) else b""
        return b""

    def _redeem(self, ticket: bytes) -> None:
        try:
            if self._owner == owner.name:
                self._hold = owner.redeem(self._key, ticket) or (RuntimeError, owner.STALE)
            else:
                self._hold = Claim.redeem(self._owner, self._key, ticket)
        except (RuntimeError, OSError) as error:
            self._hold = type(error), str(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._view, self._owner, self._key, self._issue_ticket())

    def __repr__(self) -> str:
        return f"<allocator shared array: shape {self._view.shape}, {self._view.dtype}>"


_handles: weakref.WeakValueDictionary[int, SharedArray] = weakref.WeakValueDictionary()
_for_child: list[tuple[SharedArray, bytes]] = []


def _receive(view: _View, owner_name: str, key: bytes, ticket: bytes) -> SharedArray:
    handle = SharedArray(view, owner_name, key)
    if key:
        handle._redeem(ticket)
    return handle


def share(array: Any) -> SharedArray:
    if not isinstance(array, cupy.ndarray):
        kind = f"{type(array).__module__}.{type(array).__qualname__}"
        raise TypeError(f"only a CuPy array can be shared, not a {kind}")
    memory = array.data.mem
    view = _View(array.shape, array.strides, array.dtype, array.data.ptr - memory.ptr, memory.size)
    if not array.size:
        return SharedArray(view, "", b"")
    _require_cuda("shared")
    _require_from_pool(memory)
    (export := Export(memory)).begin()
    handle = SharedArray(view, owner.start(), export.key)
    handle._hold = export
    return handle


def _require_cuda(verb: str) -> None:
    if is_dormant():
        raise RuntimeError(
            f"an array cannot be {verb} in a process that was forked after CUDA started; start the "
            "process with multiprocessing.get_context('spawn')"
        )


def _require_from_pool(memory: Any) -> None:
    identity = getattr(memory, "identity", type(memory).__name__)
    if identity == "ManagedMemory":
        raise ValueError(
            "CUDA cannot share managed memory, which managed=True and overflow use; share a copy "
            "from an ordinary pool"
        )
    if type(memory).__module__.startswith(__name__.rpartition(".")[0]):
        raise ValueError("an opened array cannot be shared again; pass on its handle")
    if not hasattr(memory, "_segment") or identity != "Memory":
        raise ValueError(
            "the array is not device memory from this allocator; call install(), and share a copy"
        )
    if not memory._segment:
        raise ValueError("the array's memory has been freed")


def _before_fork() -> None:
    """A child that can still use CUDA gets holds of its own, as if it had been sent the handles."""
    for reference in [] if devices else _handles.valuerefs():
        if (handle := reference()) and isinstance(handle._hold, Claim):
            _for_child.append((handle, handle._issue_ticket()))


def _in_child() -> None:
    while _for_child:
        handle, ticket = _for_child.pop()
        handle._redeem(ticket)


os.register_at_fork(before=_before_fork, after_in_parent=_for_child.clear, after_in_child=_in_child)
