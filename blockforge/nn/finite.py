"""Finding the NaN and inf that would make a block's weights useless."""

from collections.abc import Mapping

import numpy as np

from blockforge.backend import mx
from blockforge.errors import BlockforgeError

# The bits of inf. A NaN has a larger number there, and a finite value a smaller one.
_INF_BITS = {mx.float32: 0x7F800000, mx.bfloat16: 0x7F80, mx.float16: 0x7C00}


def is_finite(array: mx.array, key: str) -> bool:
    """Whether a weight is free of NaN and inf. It evaluates the array."""
    if key.endswith("selection_bias"):  # here -inf is a way to switch an expert off
        return bool((array < mx.inf).all())
    if not mx.issubdtype(array.dtype, mx.floating):
        return True
    if array.dtype not in _INF_BITS or array.size == 0 or mx.default_device() != mx.cpu:
        return bool(mx.isfinite(array).all())
    # On a CPU, NumPy's largest integer is many times quicker than `mx.isfinite`.
    bits = np.asarray(array.view(mx.uint32 if array.itemsize == 4 else mx.uint16))
    inf, sign = _INF_BITS[array.dtype], 1 << (8 * array.itemsize - 1)
    return bool(bits.view(f"i{array.itemsize}").max() < inf and bits.max() < sign + inf)


def require_no_overflow(arrays: Mapping[str, mx.array]) -> None:
    """Refuse weights that a cast to float16 has turned into inf."""
    for key, array in arrays.items():
        if array.dtype == mx.float16 and not is_finite(array, key) and mx.isinf(array).any():
            raise BlockforgeError(
                f"{key} has values too large for float16; use bfloat16 or float32"
            )
