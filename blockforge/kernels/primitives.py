"""Project, halve and apply a function: the steps that a formula is made of, and their gradients."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from blockforge.errors import BlockforgeError
from blockforge.kernels import pool
from blockforge.kernels.arrays import Matrix, Tokens, address_of, read_tokens, write_tokens
from blockforge.kernels.compiler import WIDTH
from blockforge.kernels.elementwise import TASK_FLOATS, backward_kernel, forward_kernel
from blockforge.kernels.matmul import BLOCK_OUTPUTS, Format, dot_kernel, panel_kernel
from blockforge.kernels.vectors import FLOAT32

_MOST_TOKENS_AS_ROWS = 6
_DOT_TASK_WEIGHTS = 2**16
_CHUNK_FLOATS = 6 * 2**20


class Layer(NamedTuple):
    """A weight (outputs, inputs) and a bias (outputs, 1), and where their gradients add up."""

    weight: Matrix
    bias: Matrix | None = None
    weight_gradient: Matrix | None = None
    bias_gradient: Matrix | None = None

    def row_range(self, start: int, count: int) -> "Layer":
        return Layer(*(part and part.row_range(start, count) for part in self))  # type: ignore


def lanes_for(count: int) -> int:
    return 1 if count <= _MOST_TOKENS_AS_ROWS else WIDTH


def chunks(start: int, count: int, width: int) -> Iterator[tuple[int, int]]:
    """Even runs of rows, as (first, count), small enough for `width` working floats each."""
    most = min(max(_CHUNK_FLOATS // width, 64), 256)
    size = -(-count // (-(-count // most) * WIDTH)) * WIDTH
    for first in range(start, start + count, size):
        yield first, min(size, start + count - first)


class Forward:
    """The primitives for inference. A value is used up by `halves` and `elementwise`."""

    def project(self, layer: Layer, x: Tokens) -> Tokens:
        weight, bias = layer.weight, layer.bias
        _require_same_width(x.width, weight.columns)
        y = x.like(weight.rows)
        if x.lanes == 1:
            kernel = dot_kernel(weight.format)
            per_task = -(-_DOT_TASK_WEIGHTS // (4 * x.width)) * 4
        else:
            kernel, per_task = panel_kernel(weight.format, weight.transposed), BLOCK_OUTPUTS
        pool.run(
            kernel,
            -(-weight.rows // per_task),
            *(x.address, x.padded_width, x.count, y.address, y.padded_width),
            *(weight.address, weight.scales, weight.biases, weight.rows, x.width),
            *((bias.address, bias.format.dtype) if bias else (0, 0)),
            per_task,
        )
        return y

    def halves(self, x: Tokens) -> list[Tokens]:
        parts = [x.like(x.width // 2), x.like(x.width // 2)]
        for part, half in zip(parts, np.split(x.features(), 2, axis=1), strict=True):
            part.features()[:] = half
        return parts

    def elementwise(self, function: Callable[..., Any], *arrays: Tokens) -> Tokens:
        _apply(forward_kernel(function, len(arrays)), *arrays, arrays[0])
        return arrays[0]


def _apply(kernel: Any, *operands: Tokens) -> None:
    size = operands[0].size
    for tokens in operands:
        _require_same_width(operands[0].width, tokens.width)
    pool.run(kernel, -(-size // TASK_FLOATS), size, *[tokens.address for tokens in operands])


def _require_same_width(given: int, needed: int) -> None:
    if given != needed:
        raise BlockforgeError(f"the layers' shapes don't fit: a width of {given} meets {needed}")


FORWARD = Forward()


class Recording:
    """The same primitives, remembered so that `backward` can retrace them."""

    def __init__(self) -> None:
        # (inputs, outputs, from the outputs' cotangents to the inputs')
        self._steps: list[tuple[tuple[Tokens, ...], list[Tokens], Callable[..., list[Tokens]]]] = []

    def project(self, layer: Layer, x: Tokens) -> Tokens:
        def pull(cotangent: Tokens) -> list[Tokens]:
            _add_layer_gradients(layer, x, cotangent)
            return [FORWARD.project(Layer(layer.weight.T), cotangent)]

        y = FORWARD.project(layer, x)
        self._steps.append(((x,), [y], pull))
        return y

    def halves(self, x: Tokens) -> list[Tokens]:
        def pull(*cotangents: Tokens) -> list[Tokens]:
            joined = x.like(x.width)
            np.concatenate([half.features() for half in cotangents], axis=1, out=joined.features())
            return [joined]

        parts = FORWARD.halves(x)
        self._steps.append(((x,), parts, pull))
        return parts

    def elementwise(self, function: Callable[..., Any], *arrays: Tokens) -> Tokens:
        def pull(cotangent: Tokens) -> list[Tokens]:
            _apply(backward_kernel(function, len(arrays)), *arrays, cotangent, *arrays)
            return list(arrays)

        y = arrays[0].like(arrays[0].width)
        _apply(forward_kernel(function, len(arrays)), *arrays, y)
        self._steps.append((arrays, [y], pull))
        return y

    def backward(self, output: Tokens, cotangent: Tokens, variable: Tokens) -> Tokens:
        """Add to the layers' gradients, and return the cotangent of `variable`."""
        cotangents = {output: cotangent}
        while self._steps:
            inputs, outputs, pull = self._steps.pop()
            for x, found in zip(inputs, pull(*map(cotangents.pop, outputs)), strict=True):
                if x in cotangents:
                    _apply(forward_kernel(_sum, 2), cotangents[x], found, found)
                cotangents[x] = found
        return cotangents[variable]


def _sum(_functions: Any, a: Any, b: Any) -> Any:
    return a + b


def _add_layer_gradients(layer: Layer, x: Tokens, cotangent: Tokens) -> None:
    """`cotangent.T @ x` is a projection too, in which the tokens are the depth."""
    if not (layer.weight_gradient or layer.bias_gradient):
        return
    memory = [np.empty((x.count, width), np.float32) for width in (x.width, cotangent.width)]
    memory.append(np.ones((x.count, 1), np.float32))
    inputs, errors, ones = (Matrix(address_of(m), *m.shape, Format(FLOAT32)) for m in memory)
    write_tokens(x, inputs, 0)
    write_tokens(cotangent, errors, 0)
    for first, count in chunks(0, cotangent.width, x.width):
        columns = read_tokens(errors.T, WIDTH, first, count)
        for gradient, factor in ((layer.weight_gradient, inputs), (layer.bias_gradient, ones)):
            if gradient:
                write_tokens(FORWARD.project(Layer(factor.T), columns), gradient, first, add=True)
