import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

PLAIN = {"type": "plain", "activation": "relu", "inner_dim": 64}
GATED = {"type": "gated", "activation": "silu", "inner_dim": 64}
MOE = {
    "type": "moe",
    "num_experts": 4,
    "top_k": 2,
    "expert": GATED | {"bias": True},
    "shared": GATED,
    "shared_gate": True,
    "score": "softmax",
    "renormalize": True,
    "selection_bias": True,
}
RESIDUAL = {"type": "residual", "ffn": GATED, "norm": {"type": "rms", "eps": 1e-6, "offset": 1}}
KINDS = {"plain": PLAIN, "gated": GATED, "moe": MOE, "residual": RESIDUAL}


def as_float64(array):
    if isinstance(array, mx.array):
        array = array.astype(mx.float32)
    return np.array(array, dtype=np.float64)


def error(actual, expected):
    """The largest difference, as a share of the largest expected value."""
    actual, expected = as_float64(actual), as_float64(expected)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1)


def assert_close(actual, expected, tolerance=1e-5):
    """For arrays, and for trees of them."""
    actual, expected = dict(tree_flatten([actual])), dict(tree_flatten([expected]))
    assert actual.keys() == expected.keys()
    for key in expected:
        assert error(actual[key], expected[key]) <= tolerance, key
