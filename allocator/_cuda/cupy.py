"""CuPy, which is imported when it is first used."""

from .libraries import Library

cupy = Library("cupy", "CuPy")
runtime = Library("cupy_backends.cuda.api.runtime", "CuPy")
