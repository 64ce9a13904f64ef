"""Backing: CuPy, the CUDA driver, and the device memory that they hand out."""
