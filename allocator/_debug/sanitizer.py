"""Describing arrays to compute-sanitizer, through NVTX's memory API.

NVTX is only a set of headers, which load a tool's library and let it fill tables of functions.
This does the same, so it needs neither the headers nor a compiler.

Each guarded block is a heap with one region. Memory outside those heaps stays valid to the tool,
so it has no complaint about graphs' temporaries or the allocator's own copies.
"""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, addressof, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from typing import Any

_VERSION, _MEMORY_MODULE, _MEMORY_VERSION = 3, 1, 0x0102
_CALLBACKS_TABLE, _VERSION_TABLE = 1, 3
_MODULES, _DOMAIN_MODULE, _CREATE_DOMAIN = range(1, 7), 5, 12
_SLOTS = 63
_REGISTER_HEAP, _UNREGISTER_HEAP, _REGISTER_REGIONS, _UNREGISTER_REGIONS = 0, 1, 3, 5
_SUB_ALLOCATOR = _VIRTUAL_ADDRESS = _BY_POINTER = 1

_Words = c_size_t * 2
_Getter = CFUNCTYPE(c_int, c_int, POINTER(c_size_t), POINTER(c_uint32))


def _structure(*types: Any) -> Any:
    fields = [(f"field{index}", kind) for index, kind in enumerate(types)]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


# nvtxExtModuleInfo_t, nvtxMemHeapDesc_t, and the batches that register and unregister regions
_Module = _structure(*[c_uint16] * 4, c_size_t, c_void_p, c_void_p, c_void_p)
_Heap = _structure(*[c_uint16] * 2, *[c_uint32] * 3, c_size_t, c_void_p, *[c_uint32] * 2, c_void_p)
_Regions = _structure(c_uint16, c_uint16, c_uint32, c_void_p, c_size_t, c_size_t, *[c_void_p] * 2)
_References = _structure(c_uint16, c_uint16, c_uint32, c_size_t, c_size_t, c_void_p)
_VersionTable = _structure(c_size_t, c_uint32, c_uint32, c_void_p)


def _leak(value: Any) -> int:
    """Leak a ctypes object and return its address. The tool may use it after Python has ended."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return ctypes.cast(value, c_void_p).value or 0


def _create_domain(library: ctypes.CDLL) -> int | None:
    functions = {module: (c_size_t * _SLOTS)() for module in _MODULES}

    def get_functions(module: int, table: Any, length: Any) -> bool:
        if module in functions and table:
            first, step = _leak(functions[module]), ctypes.sizeof(c_size_t)
            slots = range(first + step, first + _SLOTS * step, step)
            table[0] = _leak((c_size_t * (_SLOTS + 1))(0, *slots))
        if module in functions and length:
            length[0] = _SLOTS
        return module in functions

    note_version = _leak(CFUNCTYPE(None, c_uint32)(lambda version: None))
    version = _VersionTable(ctypes.sizeof(_VersionTable), _VERSION, 0, note_version)
    tables = {
        _CALLBACKS_TABLE: _leak(_Words(ctypes.sizeof(_Words), _leak(_Getter(get_functions)))),
        _VERSION_TABLE: _leak(ctypes.pointer(version)),
    }
    get_table = _leak(CFUNCTYPE(c_void_p, c_uint32)(tables.get))
    is_ready = library.InitializeInjectionNvtx2(c_void_p(get_table))
    if not (is_ready and (create := functions[_DOMAIN_MODULE][_CREATE_DOMAIN])):
        return None
    return int(CFUNCTYPE(c_size_t, ctypes.c_char_p)(create)(b"allocator"))


class _Tool:
    def __init__(self, domain: int, functions: Any) -> None:
        self._domain, self._functions = domain, functions
        self.heaps: dict[int, tuple[int, int]] = {}  # each heap's end and handle, by its address

    def call(self, slot: int, argument: int) -> int:
        function = CFUNCTYPE(c_size_t, c_size_t, c_size_t)(self._functions[slot])
        return int(function(self._domain, argument))

    def describe(self, slot: int, kind: Any, *fields: int) -> int:
        description = kind(_MEMORY_VERSION, ctypes.sizeof(kind), *fields)
        return self.call(slot, addressof(description))


@functools.cache
def _tool() -> _Tool | None:
    """Load the tool that NVTX_INJECTION64_PATH names, if any. CUDA must have been started."""
    if not (path := os.environ.get("NVTX_INJECTION64_PATH")):
        return None
    try:
        library = ctypes.CDLL(path)
        initialize = library.InitializeInjectionNvtxExtension
    except (OSError, AttributeError):  # NVTX itself then does nothing.
        return None
    if (domain := _create_domain(library)) is None:
        return None
    functions = (c_size_t * _SLOTS)()
    segment = _leak((c_size_t * 3)(1, _SLOTS, _leak(functions)))
    module = _Module(_VERSION, ctypes.sizeof(_Module), _MEMORY_MODULE, _MEMORY_VERSION, 1, segment)
    needed = _REGISTER_HEAP, _UNREGISTER_HEAP, _REGISTER_REGIONS, _UNREGISTER_REGIONS
    is_ready = initialize(c_void_p(_leak(ctypes.pointer(module))))
    return _Tool(domain, functions) if is_ready and all(functions[n] for n in needed) else None


def add_heap(address: int, size: int) -> None:
    """Register a heap. The tool treats all of it as out of bounds, except for its regions."""
    if tool := _tool():
        span = _Words(size, address)
        fields = 0, _SUB_ALLOCATOR, _VIRTUAL_ADDRESS, ctypes.sizeof(span), addressof(span)
        tool.heaps[address] = address + size, tool.describe(_REGISTER_HEAP, _Heap, *fields)


def remove_heap(address: int) -> None:
    """Unregister a heap, and with it any region inside."""
    if (tool := _tool()) and (heap := tool.heaps.pop(address, None)):
        tool.call(_UNREGISTER_HEAP, heap[1])


def add_region(address: int, size: int) -> bool:
    """Mark a range as valid. Return False if it is outside every heap, and so valid already."""
    if not (tool := _tool()):
        return False
    for start, (end, heap) in reversed(tool.heaps.copy().items()):
        if start <= address < end:
            span, handle = _Words(size, address), c_size_t()
            fields = heap, 1, ctypes.sizeof(span), addressof(span), addressof(handle)
            tool.describe(_REGISTER_REGIONS, _Regions, _VIRTUAL_ADDRESS, *fields)
            return True
    return False


def remove_region(address: int) -> None:
    if tool := _tool():
        pointer = c_size_t(address)
        fields = _BY_POINTER, 1, ctypes.sizeof(pointer), addressof(pointer)
        tool.describe(_UNREGISTER_REGIONS, _References, *fields)


@contextmanager
def allowing(address: int, size: int) -> Iterator[None]:
    """Lets debug mode itself touch a red zone or a freed array."""
    is_added = add_region(address, size)
    try:
        yield
    finally:
        if is_added:
            remove_region(address)
