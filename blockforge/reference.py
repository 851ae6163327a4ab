"""The LLaMA feed-forward block in NumPy, short enough to check by eye."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from blockforge.errors import BlockforgeError

__all__ = ["llama_mlp_block", "rms_norm", "swiglu_ffn"]

Floats = NDArray[np.floating]


def rms_norm(x: ArrayLike, weight: ArrayLike, eps: float = 1e-6) -> Floats:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis."""
    x, weight = _floats(x), _floats(weight)
    _require_shape("weight", weight, x.shape[-1:])
    # In the input's own precision, the squares of large float16 values would overflow.
    mean_square = np.mean(np.square(x, dtype=np.float64), axis=-1, keepdims=True)
    normed: Floats = x / np.sqrt(mean_square + eps) * weight
    return normed.astype(np.result_type(x, weight))


def swiglu_ffn(x: ArrayLike, W_gate: ArrayLike, W_up: ArrayLike, W_down: ArrayLike) -> Floats:
    """`(silu(x @ W_gate) * (x @ W_up)) @ W_down`. Weights are (in, out)."""
    x, W_gate, W_up, W_down = map(_floats, (x, W_gate, W_up, W_down))
    _require_shape("W_gate", W_gate, x.shape[-1:] + W_gate.shape[-1:])
    _require_shape("W_up", W_up, W_gate.shape)
    _require_shape("W_down", W_down, W_gate.shape[-1:] + W_down.shape[-1:])
    gate = x @ W_gate
    sigmoid = np.exp(-np.logaddexp(0, -gate))  # 1 / (1 + exp(-gate)) overflows far below zero
    result: Floats = (gate * sigmoid * (x @ W_up)) @ W_down
    return result


def llama_mlp_block(
    x: ArrayLike,
    norm_weight: ArrayLike,
    W_gate: ArrayLike,
    W_up: ArrayLike,
    W_down: ArrayLike,
    eps: float = 1e-6,
) -> Floats:
    """`x + swiglu_ffn(rms_norm(x))`."""
    x = _floats(x)
    branch = swiglu_ffn(rms_norm(x, norm_weight, eps), W_gate, W_up, W_down)
    _require_shape("the FFN's output", branch, x.shape)
    return x + branch


def _floats(values: ArrayLike) -> Floats:
    array = np.asarray(values)
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _require_shape(name: str, array: Floats, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise BlockforgeError(
            f"{name} has shape {array.shape}, expected {shape}; matrices here are (in, out)"
        )
