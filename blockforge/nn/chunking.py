"""Running a long sequence in plain MLX a part at a time, so that the hidden values stay small."""

from collections.abc import Callable
from typing import Any, TypeVar

from blockforge.backend import mx, nn, parameters_of, tree_unflatten
from blockforge.nn.copies import with_parameters

M = TypeVar("M", bound=nn.Module)

FEWEST_HIDDEN_BYTES = 64 * 2**20
# More parts save little more memory, and smaller ones make for slower matmuls.
MOST_PARTS, FEWEST_ROWS = 32, 128


def part_size(rows: int, bytes_per_row: int) -> int | None:
    """Rows in each part, or None where the whole is small enough."""
    if rows * bytes_per_row < FEWEST_HIDDEN_BYTES or rows < 2 * FEWEST_ROWS:
        return None
    return -(-rows // (MOST_PARTS * FEWEST_ROWS)) * FEWEST_ROWS


def in_parts(
    function: Callable[..., mx.array], module: M, size: int, recompute: bool, *arrays: mx.array
) -> mx.array:
    """`function(module, *arrays)`, on `size` rows of the arrays at a time.

    With `recompute`, a gradient computes each part's hidden values again instead of keeping them.
    """
    floats = {
        key: array
        for key, array in parameters_of(module).items()
        if mx.issubdtype(array.dtype, mx.floating)
    }

    def one_part(x: mx.array, *others: mx.array) -> mx.array:
        if not recompute:
            return function(module, x, *others)

        def pure(weights: dict[str, mx.array], x: mx.array) -> mx.array:
            return function(with_parameters(module, tree_unflatten(weights)), x, *others)

        result: mx.array = mx.checkpoint(pure)(floats, x)
        return result

    cuts = list(range(size, len(arrays[0]), size))
    results: list[mx.array] = []
    for x, *others in zip(*(mx.split(array, cuts) for array in arrays), strict=True):
        # Left to itself, the lazy graph would run all the parts side by side.
        waiting: Any = _after(x, results[-1]) if results else x
        results.append(one_part(waiting, *others))
    return mx.concatenate(results)


@mx.custom_function
def _after(x: mx.array, earlier: mx.array) -> Any:
    """x, once `earlier` is computed. `mx.depends` alone has no rules for jvp and vmap."""
    return mx.depends(x, earlier)


@_after.vjp
def _(primals: Any, cotangent: mx.array, _output: mx.array) -> Any:
    return cotangent, mx.zeros_like(primals[1])


@_after.jvp
def _(primals: Any, tangents: Any) -> Any:
    return mx.zeros_like(primals[0]) if tangents[0] is None else tangents[0]


@_after.vmap
def _(inputs: Any, axes: Any) -> Any:
    return _after(*inputs), axes[0]
