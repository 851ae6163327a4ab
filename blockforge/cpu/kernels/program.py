"""A formula's primitives, which record kernel jobs, and the jobs that give its gradients.

A program names memory by buffer and offset, so it is recorded once and then run on any buffers.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from blockforge.cpu.kernels import pool
from blockforge.cpu.kernels.compiler import WIDTH
from blockforge.cpu.kernels.elementwise import (
    backward_kernel,
    elementwise_job,
    forward_kernel,
    scaled_sum_kernel,
)
from blockforge.cpu.kernels.few_tokens import DotTile, dot_kernel, transposed_kernel
from blockforge.cpu.kernels.many_tokens import Tiling, panel_kernel
from blockforge.cpu.kernels.operands import (
    ADD,
    READ,
    WRITE,
    Linear,
    MatrixView,
    Tokens,
    copy_kernel,
)
from blockforge.cpu.kernels.pairs import pairing_kernel
from blockforge.cpu.kernels.planes import Arrangement, arrange_kernel
from blockforge.cpu.kernels.vectors import BFLOAT16, FLOAT32, to_bits
from blockforge.cpu.kernels.weights import Format
from blockforge.errors import BlockforgeError

_DOT_TASK_BITS = 2**22  # of weights
_PANEL_TASK_OUTPUTS = 192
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

    most_tokens_as_rows = 12

    def __init__(self, in_bfloat16: bool = False) -> None:
        """With `in_bfloat16`, panels of tokens are rounded to bfloat16 for bfloat16 weights."""
        self.in_bfloat16 = in_bfloat16
        self.jobs = b""
        self.workspace_bytes = self._used = 0

    def run(self, buffers: list[int]) -> None:
        workspace = np.empty(self.workspace_bytes + 64, np.uint8)
        pool.run(self.jobs, [-(-address_of(workspace) // 64) * 64, *buffers])

    def read(self, matrix: MatrixView, count: int, first: int = 0) -> Tokens:
        lanes = WIDTH if count > WIDTH // 2 else WIDTH // 2
        # The bfloat16 instruction makes a panel worth while sooner.
        lanes = 1 if count * (1 + self.in_bfloat16) <= self.most_tokens_as_rows else lanes
        tokens = self._allocate(count, matrix.columns, lanes)
        self._copy(READ, tokens, matrix, first)
        return tokens

    def write(self, tokens: Tokens, matrix: MatrixView) -> None:
        self._copy(WRITE, tokens, matrix, 0)

    def project(self, layer: Linear, x: Tokens) -> Tokens:
        y = self._linear(layer, x)
        if layer.lora is None:
            return y
        first, second, scale = layer.lora
        return self._add(y, self._linear(second, self._linear(first, x)), scale)

    def project_halves(self, layer: Linear, x: Tokens) -> list[Tokens]:
        _require_same_width(layer.weight.rows, layer.weight.rows // 2 * 2)
        return [self.project(layer.half(index), x) for index in range(2)]

    def elementwise(self, function: Callable[..., Any], *arrays: Tokens) -> Tokens:
        self._apply(forward_kernel(function, len(arrays), FLOAT32), *arrays, arrays[0])
        return arrays[0]

    def to_float32(self, x: Tokens) -> Tokens:
        return x  # tokens always are

    def _linear(self, layer: Linear, x: Tokens) -> Tokens:
        weight, bias = layer.weight, layer.bias
        _require_same_width(x.width, weight.columns)
        y, arranged = self._allocate(x.rows, weight.rows, x.lanes), (0, 0)
        if x.lanes > 1:
            in_pairs = self.in_bfloat16 and weight.format.dtype == BFLOAT16 and x.width % 2 == 0
            tiling = Tiling(x.lanes, in_pairs, weight.transposed)
            kernel, x = panel_kernel(weight.format, tiling), self._paired(x) if in_pairs else x
            per_task = _even_share(weight.rows, _PANEL_TASK_OUTPUTS, tiling.block[0])
        elif weight.transposed:
            kernel, per_task = transposed_kernel(weight.format.dtype), weight.rows
        else:
            tile = DotTile.of(x.rows)
            kernel, arranged = dot_kernel(weight.format, tile), self._arranged(x, weight.format)
            most = max(_DOT_TASK_BITS // (x.width * weight.format.weight_bits), 1)
            per_task = _even_share(weight.rows, most, tile.rows)
        self._add_job(
            kernel,
            -(-weight.rows // per_task),
            *(x.address, x.padded_width, x.rows, y.address, y.padded_width),
            *(weight.address, weight.scales, weight.biases, weight.rows, weight.columns),
            *((bias.address, bias.format.dtype) if bias else (0, 0)),
            *(per_task, *arranged),
        )
        return y

    def _paired(self, x: Tokens) -> Tokens:
        pairs = self._allocate(x.rows, x.width // 2, x.lanes)
        places = (x.address, x.padded_width, pairs.address, pairs.padded_width)
        self._add_job(pairing_kernel(x.lanes), x.panels, *places, pairs.width)
        return pairs

    def _arranged(self, x: Tokens, format: Format) -> tuple[int, int]:
        """The address and width of the tokens as packed weights need them, if these do."""
        arrangement = Arrangement.of(format)
        if not (arrangement and (width := arrangement.floats(x.width))):
            return 0, 0
        address = self._allocate(x.rows, width, 1).address
        bits = format.bits if format.mode == "affine" else 0  # small floats are shifted into place
        sizes = (x.width, arrangement.stretch, format.planes, bits)
        self._add_job(arrange_kernel(), x.rows, x.address, x.padded_width, address, *sizes)
        return address, width

    def _add(self, first: Tokens, second: Tokens, scale: float) -> Tokens:
        return self._scaled_sum(first, second, scale, out=first)

    def _scaled_sum(
        self, first: Tokens | None, second: Tokens, scale: float, out: Tokens
    ) -> Tokens:
        _require_same_width(second.width, out.width)
        places = (first.address if first else 0, second.address, out.address)
        self.jobs += elementwise_job(scaled_sum_kernel(), out.size, *places, to_bits(scale))
        return out

    def _allocate(self, rows: int, width: int, lanes: int) -> Tokens:
        tokens = Tokens(_WORKSPACE + self._used, rows, width, lanes)
        self._used += 4 * -(-tokens.size // WIDTH) * WIDTH
        self.workspace_bytes = max(self.workspace_bytes, self._used)
        return tokens

    def _add_job(self, kernel: Any, tasks: int, *arguments: int) -> None:
        self.jobs += pool.new_job(kernel, tasks, *arguments)

    def _apply(self, kernel: Any, *operands: Tokens) -> None:
        for tokens in operands:
            _require_same_width(operands[0].width, tokens.width)
        self.jobs += elementwise_job(kernel, operands[0].size, *(one.address for one in operands))

    def _copy(self, direction: int, tokens: Tokens, matrix: MatrixView, first: int) -> None:
        _require_same_width(tokens.width, matrix.columns)
        strides = (1, matrix.rows) if matrix.transposed else (matrix.columns, 1)
        place = (matrix.address, matrix.format.dtype, *strides, matrix.row_numbers, first)
        self._add_job(copy_kernel(), tokens.panels, direction, *tokens, tokens.padded_width, *place)


class _Step(NamedTuple):
    inputs: tuple[Tokens, ...]
    result: Tokens
    pull: Callable[[Tokens], list[Tokens]]  # from the result's cotangent to the inputs'


class GradientProgram(Program):
    """Remembers the steps so that `backward` can retrace them, and runs those that it needs."""

    most_tokens_as_rows = 0  # only the panel kernel reads any weights transposed

    def __init__(self, in_bfloat16: bool = False) -> None:
        super().__init__(in_bfloat16)
        self._steps: list[_Step] = []
        self._postponed: dict[Tokens, tuple[tuple[Tokens, ...], bytes]] = {}  # inputs and jobs

    def elementwise(self, function: Callable[..., Any], *arrays: Tokens) -> Tokens:
        def forward() -> Tokens:
            y = self._allocate(*arrays[0][1:])
            self._apply(forward_kernel(function, len(arrays), FLOAT32), *arrays, y)
            return y

        def pull(cotangent: Tokens) -> list[Tokens]:
            self._compute(*arrays)
            self._apply(
                backward_kernel(function, len(arrays), FLOAT32), *arrays, cotangent, *arrays
            )
            return list(arrays)

        return self._add_step(arrays, forward, pull)

    def backward(self, output: Tokens, cotangent: Tokens, variable: Tokens) -> Tokens:
        """Add to the layers' gradients, and return the cotangent of `variable`."""
        cotangents = {output: cotangent}
        for inputs, result, pull in reversed(self._steps):
            for x, found in zip(inputs, pull(cotangents[result]), strict=True):
                cotangents[x] = super()._add(found, cotangents[x], 1) if x in cotangents else found
        return cotangents[variable]

    def _linear(self, layer: Linear, x: Tokens) -> Tokens:
        linear = super()._linear

        def pull(cotangent: Tokens) -> list[Tokens]:
            if layer.weight_gradient or layer.bias_gradient:
                self._compute(x)
                self._add_layer_gradients(layer, x, cotangent)
            return [linear(Linear(layer.weight.T), cotangent)]

        return self._add_step((x,), lambda: linear(layer, x), pull)

    def _add(self, first: Tokens, second: Tokens, scale: float) -> Tokens:
        def forward() -> Tokens:
            return self._scaled_sum(first, second, scale, out=self._allocate(*first[1:]))

        def pull(cotangent: Tokens) -> list[Tokens]:
            return [cotangent, self._scaled_sum(None, cotangent, scale, out=second)]

        return self._add_step((first, second), forward, pull)

    def _add_step(
        self,
        inputs: tuple[Tokens, ...],
        forward: Callable[[], Tokens],
        pull: Callable[[Tokens], list[Tokens]],
    ) -> Tokens:
        """Record `forward`, but hold its jobs back until its result is needed."""
        start = len(self.jobs)
        result = forward()
        self._postponed[result], self.jobs = (inputs, self.jobs[start:]), self.jobs[:start]
        self._steps.append(_Step(inputs, result, pull))
        return result

    def _compute(self, *values: Tokens) -> None:
        for value in values:
            inputs, jobs = self._postponed.pop(value, ((), b""))
            self._compute(*inputs)
            self.jobs += jobs

    def _add_layer_gradients(self, layer: Linear, x: Tokens, cotangent: Tokens) -> None:
        """`cotangent.T @ x` is a projection too, in which the tokens are the depth."""
        used_before = self._used
        ones = super().elementwise(_one, self._allocate(x.rows, 1, x.lanes))
        # A LoRA's float32 weights get their gradient in float32, also in a 16-bit block.
        dtype = BFLOAT16 if self.in_bfloat16 and layer.weight.format.dtype == BFLOAT16 else FLOAT32
        inputs, constants = (self._as_matrix(one, dtype) for one in (x, ones))
        errors = self._as_matrix(cotangent, FLOAT32)
        used = self._used
        for first, count in chunks(cotangent.width, x.width):
            columns = self.read(errors.T, count, first)
            for total, factor in (layer.weight_gradient, inputs), (layer.bias_gradient, constants):
                if total:
                    self._copy(ADD, super()._linear(Linear(factor.T), columns), total, first)
            self._used = used
        self._used = used_before

    def _as_matrix(self, tokens: Tokens, dtype: int) -> MatrixView:
        address = self._allocate(tokens.rows, tokens.width, 1).address
        matrix = MatrixView(address, tokens.rows, tokens.width, Format(dtype))
        self.write(tokens, matrix)
        return matrix


def _even_share(count: int, most: int, unit: int) -> int:
    """About `most` items at most, in whole units, such that each thread gets as many tasks."""
    tasks = -(-count // (most * pool.thread_count())) * pool.thread_count()
    return -(-count // (tasks * unit)) * unit


def _one(_functions: Any, _x: Any) -> float:
    return 1.0


def _require_same_width(given: int, needed: int) -> None:
    if given != needed:
        raise BlockforgeError(f"the layers' shapes don't fit: a width of {given} meets {needed}")
