"""A formula's primitives, which record kernel jobs, and the jobs that give its gradients.

A program names memory by buffer and offset, so it is recorded once and then run on any buffers.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from blockforge.cpu.kernels import pool
from blockforge.cpu.kernels.compiler import WIDTH
from blockforge.cpu.kernels.elementwise import TASK_FLOATS, backward_kernel, forward_kernel
from blockforge.cpu.kernels.matmul import BLOCK_OUTPUTS, TILE, Format, dot_kernel, panel_kernel
from blockforge.cpu.kernels.operands import ADD, READ, WRITE, Layer, Matrix, Tokens, copy_kernel
from blockforge.cpu.kernels.vectors import FLOAT32
from blockforge.errors import BlockforgeError

_DOT_TASK_WEIGHTS = 2**18
_CHUNK_FLOATS = 6 * 2**20


def address_of(memory: Any) -> int:
    """Where a writable, row-contiguous buffer starts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def buffer(index: int) -> int:
    """Stands for the address of one of the buffers that a program will be given."""
    return (index + 2) << pool.BUFFER_SHIFT


_WORKSPACE = buffer(-1)


@lru_cache(256)
def chunks(rows: int, width: int) -> Sequence[tuple[int, int]]:
    """Even runs of rows, as (first, count), small enough for `width` working floats each."""
    most = min(max(_CHUNK_FLOATS // width, 64), 256)
    size = -(-rows // (-(-rows // most) * WIDTH)) * WIDTH
    return [(first, min(size, rows - first)) for first in range(0, rows, size)]


class Program:
    """For inference: `elementwise` overwrites its first argument."""

    most_tokens_as_rows = 8

    def __init__(self) -> None:
        self.jobs = b""
        self.workspace_bytes = self._used = 0

    def run(self, buffers: list[int]) -> None:
        workspace = np.empty(self.workspace_bytes + 64, np.uint8)
        pool.run(self.jobs, [-(-address_of(workspace) // 64) * 64, *buffers])

    def read(self, matrix: Matrix, count: int, first: int = 0) -> Tokens:
        lanes = 1 if count <= self.most_tokens_as_rows else WIDTH
        tokens = self._allocate(count, matrix.columns, lanes)
        self._copy(READ, tokens, matrix, first)
        return tokens

    def write(self, tokens: Tokens, matrix: Matrix) -> None:
        self._copy(WRITE, tokens, matrix, 0)

    def project(self, layer: Layer, x: Tokens) -> Tokens:
        weight, bias = layer.weight, layer.bias
        _require_same_width(x.width, weight.columns)
        y = self._allocate(x.rows, weight.rows, x.lanes)
        if x.lanes == 1:
            kernel = dot_kernel(weight.format, x.rows > 1)
            per_task = _even_share(weight.rows, max(_DOT_TASK_WEIGHTS // x.width, 2), 2)
        else:
            kernel = panel_kernel(weight.format, weight.transposed)
            unit = BLOCK_OUTPUTS if weight.transposed else TILE  # whole vectors of a stored row
            per_task = _even_share(weight.rows, BLOCK_OUTPUTS, unit)
        self._add_job(
            kernel,
            -(-weight.rows // per_task),
            *(x.address, x.padded_width, x.rows, y.address, y.padded_width),
            *(weight.address, weight.scales, weight.biases, weight.rows, x.width),
            *((bias.address, bias.format.dtype) if bias else (0, 0)),
            per_task,
        )
        return y

    def project_halves(self, layer: Layer, x: Tokens) -> list[Tokens]:
        _require_same_width(layer.weight.rows, layer.weight.rows // 2 * 2)
        return [self.project(layer.half(index), x) for index in range(2)]

    def elementwise(self, function: Callable[..., Any], *arrays: Tokens) -> Tokens:
        self._apply(forward_kernel(function, len(arrays)), *arrays, arrays[0])
        return arrays[0]

    def to_float32(self, x: Tokens) -> Tokens:
        return x  # tokens always are

    def _allocate(self, rows: int, width: int, lanes: int) -> Tokens:
        tokens = Tokens(_WORKSPACE + self._used, rows, width, lanes)
        self._used += 4 * -(-tokens.size // WIDTH) * WIDTH
        self.workspace_bytes = max(self.workspace_bytes, self._used)
        return tokens

    def _add_job(self, kernel: Any, tasks: int, *arguments: int) -> None:
        job = struct.pack(f"{len(arguments) + 2}q", kernel.address, tasks, *arguments)
        self.jobs += job.ljust(8 * pool.JOB_WORDS, b"\0")

    def _apply(self, kernel: Any, *operands: Tokens) -> None:
        for tokens in operands:
            _require_same_width(operands[0].width, tokens.width)
        size = operands[0].size
        self._add_job(kernel, -(-size // TASK_FLOATS), size, *(one.address for one in operands))

    def _copy(self, direction: int, tokens: Tokens, matrix: Matrix, first: int) -> None:
        _require_same_width(tokens.width, matrix.columns)
        strides = (1, matrix.rows) if matrix.transposed else (matrix.columns, 1)
        place = (matrix.address, matrix.format.dtype, *strides, matrix.row_numbers, first)
        self._add_job(copy_kernel(), tokens.panels, direction, *tokens, tokens.padded_width, *place)


class GradientProgram(Program):
    """Keeps every value, and remembers the steps so that `backward` can retrace them."""

    most_tokens_as_rows = 0  # only the panel kernel reads transposed weights

    def __init__(self) -> None:
        super().__init__()
        # (inputs, output, from the output's cotangent to the inputs')
        self._steps: list[tuple[tuple[Tokens, ...], Tokens, Callable[[Tokens], list[Tokens]]]] = []

    def project(self, layer: Layer, x: Tokens) -> Tokens:
        y = super().project(layer, x)
        self._steps.append(((x,), y, partial(self._project_back, layer, x)))
        return y

    def elementwise(self, function: Callable[..., Any], *arrays: Tokens) -> Tokens:
        def pull(cotangent: Tokens) -> list[Tokens]:
            self._apply(backward_kernel(function, len(arrays)), *arrays, cotangent, *arrays)
            return list(arrays)

        y = self._allocate(*arrays[0][1:])
        self._apply(forward_kernel(function, len(arrays)), *arrays, y)
        self._steps.append((arrays, y, pull))
        return y

    def backward(self, output: Tokens, cotangent: Tokens, variable: Tokens) -> Tokens:
        """Add to the layers' gradients, and return the cotangent of `variable`."""
        cotangents = {output: cotangent}
        for inputs, result, pull in reversed(self._steps):
            for x, found in zip(inputs, pull(cotangents[result]), strict=True):
                if x in cotangents:
                    super().elementwise(_sum, found, cotangents[x])
                cotangents[x] = found
        return cotangents[variable]

    def _project_back(self, layer: Layer, x: Tokens, cotangent: Tokens) -> list[Tokens]:
        if layer.weight_gradient or layer.bias_gradient:
            self._add_layer_gradients(layer, x, cotangent)
        return [super().project(Layer(layer.weight.T), cotangent)]

    def _add_layer_gradients(self, layer: Layer, x: Tokens, cotangent: Tokens) -> None:
        """`cotangent.T @ x` is a projection too, in which the tokens are the depth."""
        used_before = self._used
        ones = super().elementwise(_one, self._allocate(x.rows, 1, x.lanes))
        inputs, errors, constants = map(self._as_matrix, (x, cotangent, ones))
        used = self._used
        for first, count in chunks(cotangent.width, x.width):
            columns = self.read(errors.T, count, first)
            for total, factor in (layer.weight_gradient, inputs), (layer.bias_gradient, constants):
                if total:
                    self._copy(ADD, super().project(Layer(factor.T), columns), total, first)
            self._used = used
        self._used = used_before

    def _as_matrix(self, tokens: Tokens) -> Matrix:
        address = self._allocate(tokens.rows, tokens.width, 1).address
        matrix = Matrix(address, tokens.rows, tokens.width, Format(FLOAT32))
        self.write(tokens, matrix)
        return matrix


def _even_share(count: int, most: int, unit: int) -> int:
    """About `most` items at most, in whole units, such that each thread gets as many tasks."""
    tasks = -(-count // (most * pool.thread_count())) * pool.thread_count()
    return -(-count // (tasks * unit)) * unit


def _sum(_functions: Any, a: Any, b: Any) -> Any:
    return a + b


def _one(_functions: Any, _x: Any) -> float:
    return 1.0


def _require_same_width(given: int, needed: int) -> None:
    if given != needed:
        raise BlockforgeError(f"the layers' shapes don't fit: a width of {given} meets {needed}")
