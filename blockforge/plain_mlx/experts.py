"""Multiplying each row by its own expert's matrix."""

from blockforge.backend import mx


def gather_matmul(x: mx.array, weight: mx.array, indices: mx.array, is_sorted: bool) -> mx.array:
    """`x @ weight[indices].mT`, in any float dtype, without copying a matrix for each row."""
    dtype = mx.result_type(x, weight)
    if dtype == mx.float32 or mx.default_device() != mx.cpu:
        return mx.gather_mm(x, weight.mT, rhs_indices=indices, sorted_indices=is_sorted)
    # On CPU, gather_mm is float32 only. So copy the matrices in use, or else convert all.
    if indices.size < len(weight):
        return x @ weight[indices].mT
    wide = gather_matmul(x.astype(mx.float32), weight.astype(mx.float32), indices, is_sorted)
    return wide.astype(dtype)
