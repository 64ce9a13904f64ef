"""Address space: host memory that costs nothing until it is written."""

from bisect import bisect_right, insort
from collections import defaultdict
from dataclasses import dataclass, field
from mmap import PAGESIZE
from operator import attrgetter
from typing import Generic, TypeVar

from allocator.sim import _libcuda
from allocator.sim._errors import CudaError, Status

_T = TypeVar("_T")

_SMALLEST_SLAB = 16 << 20
_LARGEST_SHARED_SLAB = 16 << 30
_start = attrgetter("start")


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def zero(address: int, size: int) -> None:
    """Zero private memory, by handing its whole pages back rather than touching them."""
    first, last = round_up(address, PAGESIZE), (address + size) // PAGESIZE * PAGESIZE
    if first < last and _libcuda.discard_pages(first, last - first):
        _libcuda.fill(address, 0, first - address)
        _libcuda.fill(last, 0, address + size - last)
    else:
        _libcuda.fill(address, 0, size)


@dataclass(eq=False, slots=True)
class _Slab(Generic[_T]):
    """One host mapping, cut into slots of equal size."""

    mapping: tuple[int, int]
    start: int
    end: int
    slot_size: int
    unused: int  # slots from here on have never been handed out
    owners: dict[int, _T | None] = field(default_factory=dict)


class AddressSpace(Generic[_T]):
    """Hands out slots, the last freed first, and finds the owner of any address in one.

    Slabs stay mapped when they empty, so a stale device pointer is never mistaken for host memory.
    """

    def __init__(self, usable: bool, alignment: int = PAGESIZE, skew: int = 0) -> None:
        self._usable = usable
        self._alignment = alignment
        self._skew = skew
        self._slabs: list[_Slab[_T]] = []  # by address
        self._newest: dict[int, _Slab[_T]] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, slot_size: int) -> int:
        if free := self._free[slot_size]:
            return free.pop()
        slab = self._newest.get(slot_size)
        if slab is None or slab.unused == slab.end:
            doubled = 2 * (slab.end - slab.start) if slab else _SMALLEST_SLAB
            slab = self._add_slab(
                slot_size, max(1, min(doubled, _LARGEST_SHARED_SLAB) // slot_size)
            )
        slab.unused += slot_size
        return slab.unused - slot_size

    def assign(self, slot: int, owner: _T) -> None:
        self._nearest(slot).owners[slot] = owner

    def give_back(self, slot: int) -> None:
        slab = self._nearest(slot)
        slab.owners[slot] = None  # deleting and adding one key slows a big free-threaded dict
        self._free[slab.slot_size].append(slot)

    def __contains__(self, address: int) -> bool:
        return bool(self._slabs) and (slab := self._nearest(address)).start <= address < slab.end

    def owner(self, address: int) -> _T | None:
        if not self._slabs:
            return None
        slab = self._nearest(address)
        return slab.owners.get(address - (address - slab.start) % slab.slot_size)

    def was_handed_out(self, slot: int) -> bool:
        return bool(self._slabs) and slot in self._nearest(slot).owners

    def _nearest(self, address: int) -> _Slab[_T]:
        return self._slabs[bisect_right(self._slabs, address, key=_start) - 1]

    def _add_slab(self, slot_size: int, slots: int) -> _Slab[_T]:
        size = slot_size * slots
        length = size + self._alignment + self._skew
        base = self._map(length)
        start = round_up(base, self._alignment) + self._skew
        slab = self._newest[slot_size] = _Slab(
            (base, length), start, start + size, slot_size, start
        )
        insort(self._slabs, slab, key=_start)
        return slab

    def _map(self, length: int) -> int:
        while True:
            try:
                return _libcuda.map_pages(0, length, self._usable)
            except (OSError, OverflowError):
                if not self._unmap_empty_slabs():
                    raise CudaError(Status.OUT_OF_MEMORY) from None

    def _unmap_empty_slabs(self) -> bool:
        """Unmap empty slabs as a last resort, and return whether there were any."""
        empty = [slab for slab in self._slabs if not any(slab.owners.values())]
        for slab in empty:
            self._slabs.remove(slab)
            if self._newest.get(slab.slot_size) is slab:
                del self._newest[slab.slot_size]
            free = self._free[slab.slot_size]
            free[:] = [slot for slot in free if not slab.start <= slot < slab.end]
            _libcuda.unmap_pages(*slab.mapping)
        return bool(empty)
