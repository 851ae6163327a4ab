"""Each activation, written once over functions that MLX and the CPU kernels both supply.

`f` is `mlx.core`, or the kernels' `expressions` module. It has `exp`, `tanh`, `erf`, `sigmoid`,
`maximum` and `minimum`. Constants are Python floats, which never widen a 16-bit array.
"""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any


def _gelu_tanh(f: Any, x: Any) -> Any:
    # The tanh is 1 long before 10. Unclipped, the cube overflows float16 and the gradient is NaN.
    z = f.minimum(f.maximum(x, -10), 10)
    return 0.5 * x * (1 + f.tanh(sqrt(2 / pi) * (z + 0.044715 * z * z * z)))


ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "gelu": lambda f, x: 0.5 * x * (1 + f.erf(x * sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda f, x: x * f.sigmoid(1.702 * x),
    "silu": lambda f, x: x * f.sigmoid(x),
    "relu": lambda f, x: f.maximum(x, 0),
    "relu2": lambda f, x: f.maximum(x, 0) * f.maximum(x, 0),
    "sigmoid": lambda f, x: f.sigmoid(x),
    "identity": lambda f, x: x,
}
