"""Running a formula in plain MLX, which works on every device and under every transform."""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from blockforge.backend import mx
from blockforge.plain_mlx.tracing import in_shapeless_trace, in_transform

# Below this many rows, sorting them by expert costs more than it saves.
_SORT_FROM_ROWS = 64
_PRIMITIVES = sys.modules[__name__]  # the public functions after `run_formula`


def run_formula(
    formula: Callable[..., mx.array],
    layers: Sequence[Any],
    x: mx.array,
    experts: mx.array | None,
    ops: Any = _PRIMITIVES,
) -> mx.array:
    """The formula's result. With `experts`, the layers are stacks, and x has a row for each."""
    if experts is None:
        y = formula(ops, layers, x)
    elif len(experts) < _SORT_FROM_ROWS:
        y = formula(ops, [partial(la, indices=experts) for la in layers], x[:, None])[:, 0]
    else:
        order = mx.argsort(experts)
        layers = [partial(la, indices=experts[order], sorted_indices=True) for la in layers]
        y = formula(ops, layers, x[order][:, None])[:, 0][mx.argsort(order)]
    if x.size or in_shapeless_trace():
        return y
    # With no tokens, MLX's matmuls can crash and their gradients raise. So y is never evaluated.
    return mx.zeros(y.shape, y.dtype)


project: Callable[..., mx.array] = operator.call  # `layer(x)`, with no Python in between


def project_halves(layer: Callable[[mx.array], mx.array], x: mx.array) -> Sequence[mx.array]:
    return list(mx.split(layer(x), 2, axis=-1))


def to_float32(x: mx.array) -> mx.array:
    return x.astype(mx.float32)


def elementwise(function: Any, *arrays: mx.array) -> mx.array:
    # MLX can't differentiate a compiled kernel, and after a nested `grad` it would make one even
    # so. Nothing is lost inside `mx.compile`, which fuses the steps itself.
    if not function.is_worth_fusing or in_transform():
        result: mx.array = function(mx, *arrays)
        return result
    return _fused(function, len(arrays), arrays[0].dtype, mx.default_device() == mx.cpu)(*arrays)


@cache
def _fused(function: Any, arity: int, dtype: mx.Dtype, on_cpu: bool) -> Callable[..., mx.array]:
    plain = partial(function, mx)
    fused = mx.compile(plain, shapeless=True)
    if on_cpu:
        # MLX uses the machine's C++ compiler, and a broken one fails only when a result is
        # evaluated. So try it now. That wastes nothing, as later calls reuse what it compiles.
        sample = mx.array([[0.0, 1.0], [2.0, 3.0]], dtype)
        try:
            mx.eval(fused(*(mx.array(sample) for _ in range(arity))))
        except RuntimeError:
            return plain
    return fused
