"""CuPy, which is imported when it is first used."""

from .libraries import Library

cupy = Library("cupy", "CuPy")
runtime = Library("cupy", "CuPy", "cuda", "runtime")
