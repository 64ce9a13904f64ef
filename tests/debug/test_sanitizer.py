"""What compute-sanitizer is told, as a recording stand-in for its library hears it."""

import subprocess
from pathlib import Path

from tests.support import run_on_device

PROGRAM = """
    import os
    allocator.install()
    cupy.cuda.alloc(1000)
    allocator.uninstall()
    for expandable in False, True:
        allocator.install(debug=True, expandable=expandable)
        memory = cupy.cuda.alloc(1000)
        os.write(1, b"live %d\\n" % (address := memory.ptr))
        allocator.verify()
        os.write(1, b"live %d\\n" % address)
        del memory
        allocator.verify()
        os.write(1, b"freed %d\\n" % address)
        allocator.uninstall()
"""


def test_only_a_live_arrays_requested_bytes_are_in_bounds(tmp_path):
    source, library = Path(__file__).with_name("tool.c"), tmp_path / "tool.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    heaps, regions, moments = {}, {}, 0
    for line in run_on_device(PROGRAM, {"NVTX_INJECTION64_PATH": str(library)}).splitlines():
        call, *numbers = line.split()
        address, size, heap = (*map(int, numbers), 0, 0)[:3]
        if call == "+heap":
            heaps[address] = size
        elif call == "-heap":
            del heaps[address]
        elif call == "+region":
            assert heap <= address < address + size <= heap + heaps[heap]
            assert all(at + n <= address or address + size <= at for at, n in regions.items())
            regions[address] = size
        elif call == "-region":
            del regions[address]
        else:
            assert heaps == {address - 512: 2048}
            assert regions == ({address: 1000} if call == "live" else {})
            moments += 1
    assert (moments, heaps) == (6, {})
