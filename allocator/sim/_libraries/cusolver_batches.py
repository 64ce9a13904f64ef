"""What `cupy.linalg` needs of `cupyx.cusolver`, which cannot be imported without the library.

Each routine allocates its results and, as an estimate, a copy of its input and one more matrix.
"""

from typing import Any

from allocator.sim._libraries.stand_in import cupy, launch, refuse_in_capture


def _solve(a: Any, *results: tuple[tuple[int, ...], bool]) -> Any:
    """Allocate and return `results`. Each is a shape for one matrix, and whether it is real."""
    refuse_in_capture("cuSOLVER")
    dtype, result_dtype = cupy.linalg._util.linalg_common_type(a, reject_float16=False)
    dtypes = result_dtype.char, result_dtype.char.lower()
    arrays = [cupy.empty(a.shape[:-2] + shape, dtypes[real]) for shape, real in results]
    launch("cuSOLVER_batch", a.astype(dtype), cupy.empty(a.shape[-2:], dtype), *arrays)
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def syevj(a: Any, UPLO: str = "L", with_eigen_vector: bool = True) -> Any:
    n = a.shape[-1]
    return _solve(a, ((n,), True), *[((n, n), False)] * with_eigen_vector)


def svd(a: Any, full_matrices: bool, compute_uv: bool, overwrite_a: bool) -> Any:
    m, n = a.shape[-2:]
    k = min(m, n)
    if not compute_uv:
        return _solve(a, ((k,), True))
    u, v = ((m, m), (n, n)) if full_matrices else ((m, k), (n, k))
    return _solve(a, (u, False), ((k,), True), (v, False))


def qr(a: Any, mode: str) -> Any:
    m, n = a.shape[-2:]
    k = min(m, n)
    shapes: dict[str, list[tuple[int, ...]]] = {
        "reduced": [(m, k), (k, n)],
        "complete": [(m, m), (m, n)],
        "r": [(k, n)],
        "raw": [(n, m), (k,)],
    }
    return _solve(a, *((shape, False) for shape in shapes[mode]))


MEMBERS = {
    "check_availability": lambda name: True,
    "syevj": syevj,
    "_gesvdj_batched": svd,
    "_gesvd_batched": lambda a, dtype, *options: svd(a, *options),
    "_geqrf_orgqr_batched": qr,
}
