"""The `sanitizer` step of `make gpu-check`: the real tool must flag each bad read, and no other."""

import subprocess
import sys

PROGRAM = """
import sys, allocator, cupy
allocator.install(debug=True)
source = 'extern "C" __global__ void peek(char *from, char *to) { *to = *from; }'
peek, result = cupy.RawKernel(source, "peek"), cupy.zeros(1, "uint8")
array = cupy.zeros(1000, "uint8")
address = array.data.ptr + int(sys.argv[1])
if sys.argv[2] == "freed":
    del array
peek((1,), (1,), (cupy.uint64(address), result))
allocator.verify()
"""
CASES = [(999, "live", False), (1000, "live", True), (-1, "live", True), (0, "freed", True)]


def main():
    wrong = 0
    for offset, state, is_bad in CASES:
        tool = ["compute-sanitizer", "--nvtx", "yes", "--error-exitcode", "9"]
        command = [*tool, sys.executable, "-c", PROGRAM, str(offset), state]
        result = subprocess.run(command, capture_output=True, text=True)
        is_right = "Invalid __global__ read" in result.stdout if is_bad else not result.returncode
        print(f"byte {offset} of a {state} array: {'as expected' if is_right else 'WRONG'}")
        if not is_right:
            wrong += 1
            print(result.stdout, result.stderr)
    return wrong


if __name__ == "__main__":
    sys.exit(main())
