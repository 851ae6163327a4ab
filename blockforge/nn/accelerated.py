"""When a call goes to the CPU kernels, and how it stays a differentiable MLX function."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from blockforge.backend import mx, nn
from blockforge.nn.copies import with_parameters
from blockforge.nn.layers import ExpertLinear, Router
from blockforge.nn.substitution import substitute, vjp_of
from blockforge.nn.tracing import have_values, in_transform

# Exact types, known to compute `x @ weight.T + bias`. A subclass may compute anything.
KERNEL_LAYERS = frozenset({nn.Linear, nn.QuantizedLinear, ExpertLinear, Router})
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
    weights = {
        (index, name): layer[name]
        for index, layer in enumerate(layers)
        for name in _ARRAY_NAMES
        if name in layer
    }
    shapes = tuple([(key, array.shape, array.dtype) for key, array in weights.items()])
    packings = tuple(
        [(la.group_size, la.bits, la.mode) if "scales" in la else None for la in layers]
    )
    call = kernels.call_for(
        formula, shapes, packings, experts is not None, x.shape[-1], x.dtype, dtype
    )
    if call is None:
        return None
    if not in_transform():
        result: mx.array = call.forward(x, list(weights.values()), experts)
        return result
    if not have_values([x, list(weights.values()), experts]):
        return None
    return _differentiable(call, plain, layers, weights, x, experts)


def _differentiable(
    call: Any,
    plain: Callable[[Sequence[nn.Module], mx.array], mx.array],
    layers: Sequence[nn.Module],
    weights: dict[tuple[int, str], mx.array],
    x: mx.array,
    experts: mx.array | None,
) -> mx.array:
    keys = [key for key, array in weights.items() if array.dtype != mx.uint32]
    trained = tuple(
        (index, name)
        for index, name in keys
        if name in ("weight", "bias") and name in layers[index].trainable_parameters()
    )

    def forward(x: mx.array, *_floats: mx.array) -> list[mx.array]:
        return [call.forward(x, list(weights.values()), experts)]

    def in_mlx(x: mx.array, *floats: mx.array) -> list[mx.array]:
        own: list[dict[str, mx.array]] = [{} for _ in layers]
        for (index, name), array in (weights | dict(zip(keys, floats, strict=True))).items():
            own[index][name] = array
        return [plain(list(map(with_parameters, layers, own)), x)]

    def backward(*arrays: mx.array) -> list[mx.array]:
        x, *floats, cotangent = arrays
        current = list((weights | dict(zip(keys, floats, strict=True))).values())
        x_gradient, gradients = call.backward(x, current, experts, cotangent, trained)
        # Frozen weights get MLX's lazy gradients, which cost nothing unless they are asked for.
        lazy = cache(lambda: vjp_of(in_mlx, len(arrays) - 1)(*arrays))
        found = (gradients[key] if key in trained else lazy()[i] for i, key in enumerate(keys, 1))
        return [x_gradient, *found]

    arguments = [x, *(weights[key] for key in keys)]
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
    if sys.platform != "linux" or find_spec("numba") is None:
        return None
    try:
        numba = import_module("numba")
    except (ImportError, OSError) as error:  # as it does beside a NumPy that is too new for it
        message = f"numba did not import ({error}), so blocks run in plain MLX, which is far slower"
        warnings.warn(message, stacklevel=1)
        return None
    return None if numba.config.DISABLE_JIT else import_module("blockforge.nn.kernel_call")
