"""The driver's functions for memory, plain and virtual."""

from ctypes import Structure, c_int, c_ubyte, c_uint64, c_void_p

from allocator.sim._driver.entry import Entry, write
from allocator.sim._errors import not_modelled, require
from allocator.sim._machine import Machine
from allocator.sim._virtual import POSIX_FD

_PINNED = _ON_DEVICE = 1
_FabricHandle = c_uint64 * 8


class _Properties(Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", c_int),
        ("device", c_int),
        ("windows_metadata", c_void_p),
        ("compression", c_ubyte),
        ("rdma", c_ubyte),
        ("other_flags", c_ubyte * 6),
    )


def entries(machine: Machine) -> list[Entry]:
    memory, virtual = machine.memory, machine.virtual

    def allocate(size: int) -> int:
        require(size)
        return memory.malloc(size)

    def granularity(properties: int, option: int) -> int:
        return virtual.granularity(_device_of(_Properties.from_address(properties)), option)

    def create(size: int, properties: int, flags: int) -> int:
        asked = _Properties.from_address(properties)
        require(flags == 0)
        return virtual.create(size, _device_of(asked), asked.handle_types, bool(asked.rdma))

    def write_properties(out: int, handle: int) -> None:
        physical = virtual.resolve(handle)
        found = _Properties(
            type=_PINNED,
            handle_types=physical.handle_types,
            location=_ON_DEVICE,
            device=physical.device.index,
            rdma=physical.is_rdma_capable,
        )
        write(out, found)

    def export(out: int, handle: int, handle_type: int, flags: int) -> None:
        """Export a real file descriptor, which the caller closes, or a dummy fabric handle."""
        require(flags == 0)
        virtual.check_export(handle, handle_type)
        if handle_type == POSIX_FD:
            c_int.from_address(out).value = virtual.export_file(handle)
        else:
            write(out, _FabricHandle(handle))

    def import_handle(file: int, handle_type: int) -> int:
        if handle_type != POSIX_FD:
            raise not_modelled("importing anything but a file descriptor")
        return virtual.import_file(file)

    return [
        Entry("cuMemAlloc", "word* word", allocate),
        Entry("cuMemFree", "word", memory.free),
        Entry("cuMemHostAlloc", "word* word unsigned", memory.malloc_pinned),
        Entry("cuMemFreeHost", "word", memory.free_pinned),
        Entry("cuMemGetInfo", "word? word?", memory.get_info),
        Entry("cuMemGetAllocationGranularity", "word* pointer int", granularity),
        Entry("cuMemAddressReserve", "word* word word word word", virtual.reserve),
        Entry("cuMemAddressFree", "word word", virtual.free_addresses),
        Entry("cuMemCreate", "word* word pointer word", create),
        Entry("cuMemRetainAllocationHandle", "word* word", virtual.retain),
        Entry("cuMemGetAllocationPropertiesFromHandle", "pointer word", write_properties),
        Entry("cuMemExportToShareableHandle", "pointer word int word", export),
        Entry("cuMemImportFromShareableHandle", "word* word int", import_handle),
        Entry("cuMemRelease", "word", virtual.release),
        Entry("cuMemMap", "word word word word word", virtual.map),
        Entry("cuMemUnmap", "word word", virtual.unmap),
        Entry(
            "cuMemSetAccess",
            "word word pointer word",
            lambda at, size, grants, n: virtual.set_access(at, size, _read_grants(grants, n)),
        ),
    ]


def _device_of(properties: _Properties) -> int:
    require(properties.type == _PINNED)
    return _device_at(properties.location, properties.device)


def _read_grants(descriptors: int, count: int) -> list[tuple[int, int]]:
    """The devices and flags of an array of CUmemAccessDesc."""
    rows = (c_int * 3 * count).from_address(descriptors)
    return [(_device_at(location, device), flags) for location, device, flags in rows]


def _device_at(location: int, device: int) -> int:
    require(location)
    if location != _ON_DEVICE:
        raise not_modelled("virtual memory located on the host")
    return device
