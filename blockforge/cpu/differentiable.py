"""A kernel call as an MLX function that `grad` and `jvp` can differentiate."""

from collections.abc import Sequence
from typing import Any

from blockforge.backend import mx, nn
from blockforge.cpu.layers import LORA_ARRAYS, linear_in, plain_copy
from blockforge.plain_mlx.derivatives import with_plain_derivatives
from blockforge.plain_mlx.primitives import run_formula


def run_differentiably(
    call: Any,
    formula: Any,
    layers: Sequence[nn.Module],
    weights: dict[tuple[int, str], mx.array],
    x: mx.array,
    experts: mx.array | None,
) -> mx.array:
    """The result of a `KernelCall`. `weights` are the layers' arrays, by position and name."""
    layers = list(map(plain_copy, layers))  # the rules run later, and must not see later changes
    floats = [key for key, array in weights.items() if array.dtype not in (mx.uint32, mx.uint8)]
    trained = tuple(
        (index, name)
        for index, name in floats
        if name not in ("scales", "biases")
        and nn.Module.trainable_parameter_filter(
            _holder(layers[index], name), name, weights[index, name]
        )
    )

    def with_floats(arrays: Sequence[mx.array]) -> dict[tuple[int, str], mx.array]:
        return weights | dict(zip(floats, arrays, strict=True))

    def forward(x: mx.array, *arrays: mx.array) -> list[mx.array]:
        return [call.forward(x, list(with_floats(arrays).values()), experts)]

    def backward(x: mx.array, *arrays: mx.array) -> list[mx.array]:
        current, cotangent = list(with_floats(arrays[:-1]).values()), arrays[-1]
        gradients: list[mx.array] = call.backward(x, current, experts, cotangent, trained)
        return gradients

    def in_mlx(x: mx.array, *arrays: mx.array) -> list[mx.array]:
        copies = list(map(plain_copy, layers))
        for (index, name), array in with_floats(arrays).items():
            _holder(copies[index], name)[name] = array
        # MLX can't differentiate a quantized layer's scales for an input with one axis.
        rows = x.reshape(-1, x.shape[-1])
        y = run_formula(formula, copies, rows, experts)
        return [y.reshape(*x.shape[:-1], -1)]

    arrays = [x, *(weights[key] for key in floats)]
    fast = [0, *(position for position, key in enumerate(floats, 1) if key in trained)]
    return with_plain_derivatives(forward, in_mlx, arrays, fast, backward, needs_values=True)[0]


def _holder(layer: nn.Module, name: str) -> nn.Module:
    """The module that has this array: a LoRA, or the linear layer."""
    return layer if name in LORA_ARRAYS else linear_in(layer)
