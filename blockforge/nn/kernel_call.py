"""One call of a formula on the CPU kernels: MLX's own memory, a chunk of tokens at a time."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from blockforge.backend import mx, nn
from blockforge.errors import BlockforgeError
from blockforge.kernels.arrays import Matrix, address_of, read_tokens, write_tokens
from blockforge.kernels.compiler import HAS_FLOAT16, WIDTH
from blockforge.kernels.matmul import Format
from blockforge.kernels.primitives import FORWARD, Layer, Recording, chunks, lanes_for
from blockforge.kernels.vectors import BFLOAT16, FLOAT16, FLOAT32

_FORMATS = {mx.float32: Format(FLOAT32), mx.bfloat16: Format(BFLOAT16)}
if HAS_FLOAT16:
    _FORMATS[mx.float16] = Format(FLOAT16)

Weights = dict[str, mx.array]


def supports(
    layers: Sequence[nn.Module], weights: Sequence[Weights], x: mx.array, experts: mx.array | None
) -> bool:
    """The kernels check no bounds, so arrays that don't fit together are left to MLX."""
    axes = 2 if experts is None else 3
    return x.dtype in _FORMATS and all(
        own["weight"].ndim == axes and _is_readable(layer, own)
        for layer, own in zip(layers, weights, strict=True)
    )


def _is_readable(layer: nn.Module, own: Weights) -> bool:
    weight, bias, scales = own["weight"], own.get("bias"), own.get("scales")
    if bias is not None and (bias.shape != weight.shape[:-1] or bias.dtype not in _FORMATS):
        return False
    if scales is None:
        return weight.dtype in _FORMATS
    groups = (*weight.shape[:-1], weight.shape[-1] * 32 / layer.bits / layer.group_size)
    return (
        layer.mode == "affine"
        and weight.dtype == mx.uint32
        and scales.shape == own["biases"].shape == groups
        and scales.dtype == own["biases"].dtype in _FORMATS
    )


class KernelCall:
    def __init__(
        self,
        formula: Callable[..., Any],
        modules: Sequence[nn.Module],
        weights: Sequence[Weights],
        x: mx.array,
        experts: mx.array | None,
    ) -> None:
        self.formula, self.modules, self.weights, self.x = formula, modules, weights, x
        mx.eval(x, weights, experts)
        self.borrowed: list[Any] = []  # keeps alive what the kernels hold addresses of
        self.widths = [own["weight"].shape[-2] for own in weights]
        self.layers = list(map(self._layer, modules, weights))
        # For each expert in use: its number, and its run of the rows once they are sorted.
        self.runs = [(0, 0, x.size // x.shape[-1])]
        self.row_numbers = 0
        if experts is not None:
            self._sort_rows(np.asarray(experts))

    def forward(self, dtype: mx.Dtype | None) -> mx.array:
        if dtype is None:
            found = {array.dtype for own in self.weights for array in own.values()} - {mx.uint32}
            dtype = self.x.dtype if found == {self.x.dtype} else mx.float32
        result = _allocate((*self.x.shape[:-1], self.widths[-1]), dtype)
        inputs, outputs = self._rows(self.x), self._rows(result)
        for layers, first, count in self._chunks():
            x = read_tokens(inputs, lanes_for(count), first, count)
            write_tokens(self.formula(FORWARD, layers, x), outputs, first)
        return result

    def backward(self, cotangent: mx.array) -> tuple[mx.array, dict[tuple[int, str], mx.array]]:
        """The gradients of x and, by (layer, name), of the weights that are being trained."""
        sums = {
            (index, name): mx.zeros(self.weights[index][name].shape)
            for index, module in enumerate(self.modules)
            for name in module.trainable_parameters()
            if name == "bias" or (name == "weight" and "scales" not in module)
        }
        mx.eval(sums)
        for (index, name), array in sums.items():
            gradient = self._matrix(array, 1 if name == "bias" else array.shape[-1])
            self.layers[index] = self.layers[index]._replace(**{f"{name}_gradient": gradient})
        x_gradient = _allocate(self.x.shape, self.x.dtype)
        inputs, cotangents, outputs = map(self._rows, (self.x, cotangent, x_gradient))
        for layers, first, count in self._chunks():
            # Recomputing the hidden values of one chunk is what keeps the memory low.
            recording, x = Recording(), read_tokens(inputs, WIDTH, first, count)
            y = self.formula(recording, layers, x)
            found = recording.backward(y, read_tokens(cotangents, WIDTH, first, count), x)
            write_tokens(found, outputs, first)
        return x_gradient, {
            (index, name): array.astype(self.weights[index][name].dtype)
            for (index, name), array in sums.items()
        }

    def _chunks(self) -> Iterator[tuple[list[Layer], int, int]]:
        for expert, start, rows in self.runs:
            layers = self.layers
            if self.row_numbers:
                layers = [
                    la.row_range(expert * n, n) for la, n in zip(layers, self.widths, strict=True)
                ]
            for first, count in chunks(start, rows, self.x.shape[-1] + sum(self.widths)):
                yield layers, first, count

    def _sort_rows(self, experts: Any) -> None:
        stacked = min(len(own["weight"]) for own in self.weights)
        order = np.argsort(experts, kind="stable")
        if not 0 <= experts[order[0]] <= experts[order[-1]] < stacked:
            raise BlockforgeError(f"an expert index is out of range: there are {stacked} experts")
        self.row_numbers = self._address(order)
        self.runs, start = [], 0
        for expert, count in enumerate(np.bincount(experts.astype(np.intp)).tolist()):
            if count:
                self.runs.append((expert, start, count))
                start += count

    def _layer(self, module: nn.Module, own: Weights) -> Layer:
        weight = own["weight"]
        bias = self._matrix(own["bias"], 1) if "bias" in own else None
        if "scales" not in own:
            return Layer(self._matrix(weight, weight.shape[-1]), bias)
        words = weight.shape[-1]
        format = Format(_FORMATS[own["scales"].dtype].dtype, module.bits, module.group_size)
        address, scales, biases = (self._address(own[n]) for n in ("weight", "scales", "biases"))
        shape = (weight.size // words, words * 32 // module.bits)
        return Layer(Matrix(address, *shape, format, scales, biases), bias)

    def _rows(self, array: mx.array) -> Matrix:
        return self._matrix(array, array.shape[-1], self.row_numbers)

    def _matrix(self, array: mx.array, columns: int, row_numbers: int = 0) -> Matrix:
        shape = (array.size // columns, columns)
        return Matrix(self._address(array), *shape, _FORMATS[array.dtype], 0, 0, False, row_numbers)

    def _address(self, array: Any) -> int:
        try:
            address = address_of(array)
        except (BufferError, TypeError):  # not row-contiguous
            array = mx.contiguous(array)
            address = address_of(array)
        self.borrowed.append(array)
        return address


def _allocate(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """An array for the kernels to fill."""
    if prod(shape) <= 2**14:  # a small copy is quicker than waiting for MLX's own thread
        return mx.array(np.zeros(shape, np.float32), dtype)
    array = mx.zeros(shape, dtype)
    mx.eval(array)
    return array
