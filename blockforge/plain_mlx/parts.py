"""Running a long sequence in plain MLX a part at a time, so that the hidden values stay small."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from blockforge.backend import mx, nn, parameters_of, tree_flatten, tree_unflatten
from blockforge.plain_mlx.copies import with_parameters
from blockforge.plain_mlx.derivatives import gradients_of, with_plain_derivatives
from blockforge.plain_mlx.random_state import current_key, draws_replace_the_key
from blockforge.plain_mlx.tracing import in_shapeless_trace, in_transform

# These packages' layers depend on nothing but their input and their parameters. Another layer may
# use an array from elsewhere, whose gradient would be lost if the layer were run a second time.
_SELF_CONTAINED = ("blockforge.", "mlx.", "mlx_lm.")

# From some layers, the rows of one part and their place in the whole, to that part's result.
PartFunction = Callable[[Sequence[nn.Module], mx.array, slice], mx.array]


class Policy(NamedTuple):
    """When to split a sequence, and how finely."""

    fewest_hidden_bytes: int
    fewest_rows: int  # in a part
    most_parts: int


ON_CPU = Policy(64 * 2**20, 128, 16)
ON_GPU = Policy(64 * 2**20, 1024, 8)  # smaller parts leave it partly idle
# During a transform MLX queues gigabytes of work on a GPU at once, so smaller parts save nothing.
TRANSFORMED_ON_GPU = Policy(2 * 2**30, 4096, 8)


def parts_of(x: mx.array, hidden_bytes_per_row: int, spread: int = 1) -> list[slice] | None:
    """The rows of each part of x, or None where the whole is small enough.

    In a mixture, each expert gets one row in `spread`, so the parts are that many times longer.
    """
    rows = x.size // x.shape[-1]
    hidden_bytes = rows * hidden_bytes_per_row
    if hidden_bytes < ON_CPU.fewest_hidden_bytes:
        return None
    if mx.default_device() == mx.cpu:
        policy = ON_CPU
    else:
        policy = TRANSFORMED_ON_GPU if in_transform() else ON_GPU
    count = min(policy.most_parts, rows // (spread * policy.fewest_rows))
    if count < 2 or hidden_bytes < policy.fewest_hidden_bytes or in_shapeless_trace():
        return None
    return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]


def in_parts(
    function: Callable[[mx.array, slice], mx.array], x: mx.array, parts: list[slice]
) -> mx.array:
    """`function(rows[part], part)` for each part of the rows of x, joined."""
    return _joined(function, x.reshape(-1, x.shape[-1]), parts).reshape(*x.shape[:-1], -1)


def rows_for(part: slice, array: mx.array, shape: tuple[int, ...]) -> mx.array:
    """What one part of an x of this shape meets of an array that broadcasts against x."""
    if array.shape == shape:
        return array.reshape(-1, shape[-1])[part]
    # Picked by index: to broadcast the array and then flatten it would copy it at x's size.
    places = np.unravel_index(np.arange(part.start, part.stop), shape[:-1])
    pairs = zip(reversed(array.shape[:-1]), reversed(places), strict=False)
    return array[tuple(0 if size == 1 else mx.array(at) for size, at in pairs)[::-1]]


def in_recomputed_parts(
    function: PartFunction, layers: Sequence[nn.Module], x: mx.array, parts: list[slice]
) -> mx.array:
    """As `in_parts`, but where it is safe, a gradient computes the hidden values again."""
    holder = nn.Sequential(*layers)
    is_known = all(type(m).__module__.startswith(_SELF_CONTAINED) for m in holder.modules())
    if in_transform() and is_known and draws_replace_the_key():
        key = current_key()
        y = _recomputing(function, holder, x.reshape(-1, x.shape[-1]), parts)
        if current_key() is key:  # or else a second run would draw another dropout mask
            return y.reshape(*x.shape[:-1], -1)
    # On the layers themselves, not copies: they may keep statistics of what they see.
    return in_parts(partial(function, layers), x, parts)


def recomputed(function: Callable[..., mx.array], *arrays: mx.array) -> mx.array:
    """`function(*arrays)`, which a gradient computes again. It must read no other arrays.

    That is `mx.checkpoint`, which has no rules for jvp and vmap of a gradient.
    """

    def forward(*arrays: mx.array) -> list[mx.array]:
        return [function(*arrays)]

    def backward(x: mx.array, *others: mx.array) -> list[mx.array]:
        # Made to wait for the cotangent, or MLX might compute all layers again at once.
        return gradients_of(forward, len(arrays), positions)(_after(x, others[-1]), *others)

    positions = range(len(arrays))
    return with_plain_derivatives(forward, forward, arrays, positions, backward)[0]


def _joined(
    function: Callable[[mx.array, slice], mx.array], x: mx.array, parts: list[slice]
) -> mx.array:
    result = _Rows(len(x))
    for part in parts:
        result.place(part, function(result.after_last(x[part]), part))
    return result.whole


def _recomputing(
    function: PartFunction, module: nn.Sequential, x: mx.array, parts: list[slice]
) -> mx.array:
    # The gradient is computed later, and must not see a later mode or LoRA scale.
    module = with_parameters(module, {})
    floats = {
        key: array
        for key, array in parameters_of(module).items()
        if mx.issubdtype(array.dtype, mx.floating)
    }
    trained = dict(tree_flatten(module.trainable_parameters()))
    positions = [0, *(index for index, key in enumerate(floats, 1) if key in trained)]

    def using(weights: Sequence[mx.array]) -> Callable[[mx.array, slice], mx.array]:
        tree = tree_unflatten(list(zip(floats, weights, strict=True)))
        return partial(function, with_parameters(module, tree).layers)

    def on(part: slice) -> Callable[..., list[mx.array]]:
        return lambda x, *weights: [using(weights)(x, part)]

    def forward(x: mx.array, *weights: mx.array) -> list[mx.array]:
        return [_joined(using(weights), x, parts)]

    def backward(x: mx.array, *arrays: mx.array) -> list[mx.array]:
        *weights, cotangent = arrays
        x_gradient = _Rows(len(x))
        sums: list[mx.array] = []
        for part in parts:
            rows = x_gradient.after_last(x[part], *sums)
            gradients = gradients_of(on(part), len(arrays), positions)
            found, *terms = gradients(rows, *weights, cotangent[part])
            x_gradient.place(part, found)
            sums = [a + b for a, b in zip(sums, terms, strict=True)] if sums else terms
        return [x_gradient.whole, *sums]

    arguments = [x, *floats.values()]
    return with_plain_derivatives(forward, on(slice(None)), arguments, positions, backward)[0]


class _Rows:
    """An array that is filled in part by part. Concatenating at the end would hold it twice."""

    whole: mx.array

    def __init__(self, count: int) -> None:
        self.count = count
        self.last: mx.array | None = None

    def place(self, part: slice, values: mx.array) -> None:
        if self.last is None:
            self.whole = mx.zeros((self.count, values.shape[-1]), values.dtype)
        self.whole[part] = self.last = values

    def after_last(self, x: mx.array, *others: mx.array) -> Any:
        """x, made to wait for the last part and `others`, or MLX would run all parts at once."""
        if self.last is None:
            return x
        if in_transform():
            return _after(x, self.last, *others)
        mx.eval(self.whole, others)  # waiting is leanest: MLX allocates for queued work too
        return x


@mx.custom_function
def _after(x: mx.array, *earlier: mx.array) -> Any:
    """`mx.depends`, which by itself has no rules for jvp and vmap."""
    return mx.depends(x, list(earlier))


@_after.vjp
def _(primals: Any, cotangent: mx.array, _output: mx.array) -> Any:
    return cotangent, *map(mx.zeros_like, primals[1:])


@_after.jvp
def _(primals: Any, tangents: Any) -> Any:
    return mx.zeros_like(primals[0]) if tangents[0] is None else tangents[0]


@_after.vmap
def _(inputs: Any, axes: Any) -> Any:
    x, *earlier = inputs
    if axes[0] is not None:
        return _after(x, *earlier), axes[0]
    # Some of MLX's rules go wrong when none of their operands has the mapped axis.
    size = next(a.shape[axis] for a, axis in zip(inputs, axes, strict=True) if axis is not None)
    return _after(mx.broadcast_to(x, (size, *x.shape)), *earlier), 0
