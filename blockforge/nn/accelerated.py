"""When a call goes to the CPU kernels, and how it stays a differentiable MLX function."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from blockforge.backend import mx, nn
from blockforge.nn.copies import with_parameters
from blockforge.nn.substitution import substitute, vjp_of
from blockforge.nn.tracing import have_values, in_transform

# Exact types, known to compute `x @ weight.T + bias`. A subclass may compute anything.
KERNEL_LAYERS: set[type] = {nn.Linear, nn.QuantizedLinear}
# Below about this many multiply-adds, MLX is done before a kernel has started.
FEWEST_PRODUCTS = 2**16

_ARRAY_NAMES = ("weight", "scales", "biases", "bias")


def accelerated(
    formula: Callable[..., Any],
    plain: Callable[[Sequence[nn.Module], mx.array], mx.array],
    layers: Sequence[nn.Module],
    x: mx.array,
    experts: mx.array | None = None,
    dtype: mx.Dtype | None = None,
) -> mx.array | None:
    """`formula(primitives, layers, x)` from the kernels, or None if this call is not for them.

    `plain(layers, x)` is the same in MLX. With `experts`, the layers are stacks, and x has a row
    for each entry. `dtype` is the result's, if it is not that of x and the weights together.
    """
    if not _worth_it(layers, x) or (kernels := _kernels()) is None:
        return None
    # Read from the layers on each call, so that no weight can be stale.
    weights = [{name: layer[name] for name in _ARRAY_NAMES if name in layer} for layer in layers]
    if not kernels.supports(layers, weights, x, experts):
        return None

    def forward(*_arguments: mx.array) -> list[mx.array]:
        return [kernels.KernelCall(formula, layers, weights, x, experts).forward(dtype)]

    if not in_transform():
        return forward()[0]
    if not have_values([x, weights, experts]):
        return None
    keys = [
        (i, name) for i, own in enumerate(weights) for name in own if own[name].dtype != mx.uint32
    ]

    def rebound(floats: Sequence[mx.array]) -> list[dict[str, mx.array]]:
        bound = [dict(own) for own in weights]
        for (index, name), array in zip(keys, floats, strict=True):
            bound[index][name] = array
        return bound

    def in_mlx(x: mx.array, *floats: mx.array) -> list[mx.array]:
        return [plain(list(map(with_parameters, layers, rebound(floats))), x)]

    def backward(*arrays: mx.array) -> list[mx.array]:
        x, *floats, cotangent = arrays
        call = kernels.KernelCall(formula, layers, rebound(floats), x, experts)
        x_gradient, gradients = call.backward(cotangent)
        # Frozen weights get MLX's lazy gradients, which cost nothing unless they are asked for.
        lazy = cache(lambda: vjp_of(in_mlx, len(arrays) - 1)(*arrays))
        found = (gradients[key] if key in gradients else lazy()[i] for i, key in enumerate(keys, 1))
        return [x_gradient, *found]

    arguments = [x, *[weights[index][name] for index, name in keys]]
    return substitute(forward, in_mlx, arguments, backward, needs_values=True)[0]


def _worth_it(layers: Sequence[nn.Module], x: mx.array) -> bool:
    return (
        KERNEL_LAYERS.issuperset(map(type, layers))
        and x.size * layers[0]["weight"].shape[-2] * len(layers) >= FEWEST_PRODUCTS
        and mx.default_device() == mx.cpu
        and os.environ.get("BLOCKFORGE_KERNELS") != "0"
    )


@cache
def _kernels() -> Any:
    """Imported on first use, as numba takes a while. On macOS, MLX's CPU matmul is Apple's."""
    available = sys.platform == "linux" and find_spec("numba") is not None
    return import_module("blockforge.nn.kernel_call") if available else None
