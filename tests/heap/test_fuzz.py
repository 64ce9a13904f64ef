import os
import subprocess

from tests.support import ROOT


def test_the_heap_survives_random_operations_and_its_checker_notices_corruption(tmp_path):
    program = tmp_path / "fuzz"
    sources = [ROOT / "tests/heap/fuzz.c", *sorted((ROOT / "csrc/heap").glob("*.c"))]
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", *os.environ.get("CFLAGS", "").split()]
    subprocess.run(["cc", *flags, *sources, "-o", program], check=True)
    rounds = os.environ.get("FUZZ_ROUNDS", "20")
    result = subprocess.run([program, "1", rounds], capture_output=True, text=True)
    assert (result.stdout, result.stderr, result.returncode) == ("sound\n", "", 0)
