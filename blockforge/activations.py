"""The table of activations: each one's formula, and what other libraries call it.

A formula is written once, over functions that MLX and the CPU kernels both supply.
`f` is `mlx.core`, or the kernels' `expressions` module. It has `exp`, `tanh`, `erf`, `sigmoid`,
`maximum` and `minimum`. Constants are Python floats, which never widen a 16-bit array.
"""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any, NamedTuple


class Activation(NamedTuple):
    formula: Callable[[Any, Any], Any]  # of `f` and x
    other_names: str = ""
    has_steps_to_fuse: bool = True


def _gelu_tanh(f: Any, x: Any) -> Any:
    # The tanh is 1 long before 10. Unclipped, the cube overflows float16 and the gradient is NaN.
    z = f.minimum(f.maximum(x, -10), 10)
    return 0.5 * x * (1 + f.tanh(sqrt(2 / pi) * (z + 0.044715 * z * z * z)))


def _mish(f: Any, x: Any) -> Any:
    # tanh(softplus(x)), written in terms of the sigmoid, which can't overflow as exp(x) does.
    # It is 1 long before 20. A larger factor beside it would make a float16 gradient NaN.
    z = f.minimum(20, x)
    s = f.sigmoid(z)
    t = s * (2 - s)
    return z * (t / (2 - t)) + f.maximum(x - 20, 0)


def _relu6(f: Any, x: Any) -> Any:
    return f.minimum(f.maximum(x, 0), 6)


ACTIVATIONS = {
    "gelu": Activation(lambda f, x: 0.5 * x * (1 + f.erf(x * sqrt(0.5))), "gelu_python gelu_erf"),
    "gelu_tanh": Activation(
        _gelu_tanh, "gelu_approx gelu_approximate gelu_new gelu_pytorch_tanh gelu_python_tanh"
    ),
    "quick_gelu": Activation(lambda f, x: x * f.sigmoid(1.702 * x), "gelu_fast_approx quickgelu"),
    "silu": Activation(lambda f, x: x * f.sigmoid(x), "swish"),
    "relu": Activation(lambda f, x: f.maximum(x, 0), has_steps_to_fuse=False),
    "relu2": Activation(
        lambda f, x: f.maximum(x, 0) * f.maximum(x, 0), "relu_squared squared_relu"
    ),
    "relu6": Activation(_relu6),
    "leaky_relu": Activation(lambda f, x: f.maximum(x, 0.01 * x), "leakyrelu"),
    "hardswish": Activation(lambda f, x: x * (_relu6(f, x + 3) / 6), "hard_swish hard_silu hswish"),
    "mish": Activation(_mish),
    "sigmoid": Activation(lambda f, x: f.sigmoid(x), has_steps_to_fuse=False),
    "tanh": Activation(lambda f, x: f.tanh(x), has_steps_to_fuse=False),
    "identity": Activation(lambda f, x: x, "linear", has_steps_to_fuse=False),
}
SPELLINGS = {
    spelling: name
    for name, activation in ACTIVATIONS.items()
    for spelling in (name, *activation.other_names.split())
}
