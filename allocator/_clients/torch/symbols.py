"""The C++ symbols of PyTorch's that the C client needs."""

import ctypes

import torch

_STRING = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
_FOR_ERRORS = (
    "__cxa_allocate_exception",
    "__cxa_throw",
    f"_Z{_STRING}C1EPKcRKS3_",  # std::string(const char *, const std::allocator<char> &)
    f"_Z{_STRING}D1Ev",  # ~std::string()
    f"_ZN3c105ErrorC1ENS_14SourceLocationE{_STRING}E",  # c10::Error(SourceLocation, std::string)
    "_ZTIN3c105ErrorE",  # typeid(c10::Error)
    "_ZTIN3c1016OutOfMemoryErrorE",
)
_PLUGGABLE = "_ZN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
_FOR_PEERS = (
    "_ZN3c104cuda20CUDACachingAllocator9allocatorE",  # the pointer to the current allocator
    f"{_PLUGGABLE}11memcpyAsyncEPviPKvimP11CUstream_stb",
    f"{_PLUGGABLE}16enablePeerAccessEaa",
)


def _addresses(*names: str, first: ctypes.CDLL | None = None) -> tuple[int, ...]:
    library = ctypes.CDLL(torch._C.__file__)  # whose dependencies are searched too
    found = (getattr(first, name, None) or library[name] for name in names)
    return tuple(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in found)


def for_peers() -> tuple[int, ...]:
    """Return the addresses of the current allocator, two of its methods and the peer copy, or () if
    any of them is hidden."""
    try:
        process = ctypes.CDLL(None)  # PyTorch's own calls go to a preloaded runtime first.
        current, *functions = _addresses(*_FOR_PEERS, "cudaMemcpyPeerAsync", first=process)
    except AttributeError:
        return ()
    return ctypes.c_size_t.from_address(current).value, *functions


def for_errors() -> tuple[int, ...]:
    try:
        return _addresses(*_FOR_ERRORS)
    except AttributeError as error:
        raise RuntimeError(
            f"cannot attach 'torch': PyTorch {torch.__version__} is too old, or was built without "
            f"the C++11 ABI ({error})"
        ) from None
