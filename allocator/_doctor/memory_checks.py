"""Assumptions about the driver's memory calls: which of them wait, and what may be mapped."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._cli.devices import stalled
from .._cuda import driver, managed, virtual
from .._cuda.cupy import cupy, runtime
from .._cuda.events import Event
from .._cuda.libraries import bindings
from .tools import Skipped, expect, expect_bytes

_PAGE = 2 << 20


@contextmanager
def _beside_a_stalled_stream() -> Iterator[None]:
    stream = cupy.cuda.Stream(non_blocking=True)
    with stalled(stream.ptr):
        event = Event(runtime.getDevice(), stream.ptr)
        yield
        expect(not event.done(), "a call waited for another stream's work")
    stream.synchronize()


@contextmanager
def _addresses(pages: int) -> Iterator[list[int]]:
    device = runtime.getDevice()
    if not virtual.is_supported(device):
        raise Skipped("the device has no virtual memory management")
    expect(_PAGE % virtual.granularity(device) == 0, "its pages are larger than 2 MiB")
    start = virtual.reserve_addresses(pages * _PAGE, _PAGE)
    yield [start + page * _PAGE for page in range(pages)]
    virtual.free_addresses(start, pages * _PAGE)


@contextmanager
def _one_page_at(*addresses: int) -> Iterator[list[Any]]:
    """Map one page at all the addresses, and yield an array for each."""
    device = runtime.getDevice()
    with ExitStack() as undo:
        (handle := virtual.Handle(_PAGE)).create(device)
        for address in addresses:
            undo.callback((mapping := virtual.Mapping(handle, address)).discard)
            mapping.map_for_use(device)
            handle = mapping.handle
        memories = [cupy.cuda.UnownedMemory(at, _PAGE, None, device) for at in addresses]
        yield [cupy.ndarray(_PAGE, "uint8", cupy.cuda.MemoryPointer(each, 0)) for each in memories]


def growing_waits_for_no_stream() -> None:
    with _beside_a_stalled_stream():
        held = cupy.cuda.Memory(_PAGE), cupy.cuda.Stream(), cupy.cuda.Event()
        driver.free_bytes()
    del held


def mapping_and_unmapping_wait_for_no_stream() -> None:
    with _beside_a_stalled_stream(), _addresses(1) as addresses, _one_page_at(*addresses):
        pass


def a_page_at_two_addresses_follows_stream_order() -> None:
    stream = cupy.cuda.Stream(non_blocking=True)
    copies = [cupy.empty(_PAGE, "uint8") for _ in range(8)]
    with _addresses(2) as addresses, _one_page_at(*addresses) as views:
        with stalled(stream.ptr):
            for value, copy in enumerate(copies):
                views[value % 2].data.memset_async(value, _PAGE, stream)
                copy.data.copy_from_device_async(views[1 - value % 2].data, _PAGE, stream)
        stream.synchronize()
    for value, copy in enumerate(copies):
        expect_bytes(copy, value, "what was read through the other address")


def pages_can_be_mapped_during_a_capture() -> None:
    stream = cupy.cuda.Stream(non_blocking=True)
    with ExitStack() as afterwards:
        stream.begin_capture(runtime.streamCaptureModeGlobal)
        try:
            with driver.relaxed():
                afterwards.enter_context(_one_page_at(*afterwards.enter_context(_addresses(1))))
        finally:
            stream.end_capture()


@contextmanager
def _handle_of_a_page() -> Iterator[tuple[Any, Any]]:
    """Yield a page's handle and properties, found from its address as NCCL and UCX find them."""
    with _addresses(1) as addresses, _one_page_at(*addresses), ExitStack() as undo:
        handle = driver.call(bindings.cuMemRetainAllocationHandle, *addresses)
        undo.callback(driver.call, bindings.cuMemRelease, handle)
        yield handle, driver.call(bindings.cuMemGetAllocationPropertiesFromHandle, handle)


def pages_can_be_exported() -> None:
    with _handle_of_a_page() as (handle, properties):
        if not virtual.handle_types_of(properties).value & virtual.POSIX_FD:
            raise Skipped("the device gives no file descriptors for them")
        as_file = bindings.CUmemAllocationHandleType(virtual.POSIX_FD)
        os.close(int(driver.call(bindings.cuMemExportToShareableHandle, handle, as_file, 0)))


def pages_are_capable_of_RDMA() -> None:
    with _handle_of_a_page() as (_, properties):
        if not virtual.page_kinds(runtime.getDevice())[0].allocFlags.gpuDirectRDMACapable:
            raise Skipped("the device lacks GPUDirect RDMA for them, or refuses it")
        expect(properties.allocFlags.gpuDirectRDMACapable, "the driver dropped the flag")


def managed_memory_can_be_kept_on_the_host() -> None:
    try:
        managed.require_oversubscription("overflow")
    except RuntimeError as lack:
        raise Skipped(lack) from None
    array = cupy.ndarray(_PAGE, "uint8", cupy.cuda.malloc_managed(_PAGE))
    with _beside_a_stalled_stream():
        managed.keep_on_host(array.data.ptr, _PAGE, runtime.getDevice())
    array.data.memset_async(1, _PAGE)
    expect_bytes(array, 1, "the array")


CHECKS = [
    growing_waits_for_no_stream,
    mapping_and_unmapping_wait_for_no_stream,
    a_page_at_two_addresses_follows_stream_order,
    pages_can_be_mapped_during_a_capture,
    pages_can_be_exported,
    pages_are_capable_of_RDMA,
    managed_memory_can_be_kept_on_the_host,
]
