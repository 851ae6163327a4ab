"""Calling a formula on the CPU kernels: on MLX's own memory, a chunk of tokens at a time."""

import ctypes
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from blockforge.backend import dtype_name, mx
from blockforge.cpu.kernels.compiler import HAS_FLOAT16, WIDTH
from blockforge.cpu.kernels.matmul import Format
from blockforge.cpu.kernels.operands import Layer, Matrix
from blockforge.cpu.kernels.program import GradientProgram, Program, address_of, buffer, chunks
from blockforge.cpu.kernels.vectors import BFLOAT16, FLOAT16, FLOAT32
from blockforge.errors import BlockforgeError
from blockforge.plain_mlx.assumptions import assumption
from blockforge.plain_mlx.tracing import evaluate_keeping_graph, in_transform

_DTYPES = {mx.float32: FLOAT32, mx.bfloat16: BFLOAT16} | (
    {mx.float16: FLOAT16} if HAS_FLOAT16 else {}
)
_ROW_NUMBERS, _INPUT, _OUTPUT, _COTANGENT, _FIRST_WEIGHT = range(5)

Key = tuple[int, str]  # a layer's position, and the name of one of its arrays
Packing = tuple[int, int, str]


class Signature(NamedTuple):
    """All that a recorded program depends on, apart from the number of tokens."""

    formula: Any
    weights: tuple[tuple[Key, tuple[int, ...], mx.Dtype], ...]
    packings: tuple[Packing | None, ...]
    has_experts: bool
    width: int
    dtype: mx.Dtype


_MISFIT = "a layer's arrays don't have the shapes or dtypes that belong together"


@lru_cache(256)
def call_for(*fields: Any) -> "KernelCall | str":
    """The call for a signature, or why there is none. The kernels trust the shapes checked here."""
    signature = Signature(*fields)
    arrays = {key: (shape, dtype) for key, shape, dtype in signature.weights}
    for index, packing in enumerate(signature.packings):
        shape, dtype = arrays[index, "weight"]
        bias_shape, bias_dtype = arrays.get((index, "bias"), (shape[:-1], mx.float32))
        if packing:
            group_size, bits, mode = packing
            scales = arrays[index, "scales"]
            groups = (*shape[:-1], shape[-1] * 32 / bits / group_size)
            if mode != "affine":
                return f"the kernels don't read {mode} weights"
            if group_size % WIDTH:
                return f"the kernels don't read groups of {group_size} weights"
            if (dtype, scales[0], arrays.get((index, "biases"))) != (mx.uint32, groups, scales):
                return _MISFIT
            dtype = scales[1]
        for needed in (signature.dtype, dtype, bias_dtype):
            if needed not in _DTYPES:
                return f"the kernels have no {dtype_name(needed)} on this CPU"
        if not (
            bias_shape == shape[:-1]
            and len(shape) == 2 + signature.has_experts
            and shape[:-2] == arrays[0, "weight"][0][:-2]
        ):
            return _MISFIT
    return KernelCall(signature)


class KernelCall:
    """`weights` are the arrays that the signature describes, in its order."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.arrays = {key: (shape, dtype) for key, shape, dtype in signature.weights}
        widths = [shape[-2] for (_, name), (shape, _) in self.arrays.items() if name == "weight"]
        self.result_width, self.total_width = widths[-1], signature.width + sum(widths)
        dtypes = {signature.dtype, *(dtype for _, dtype in self.arrays.values())} - {mx.uint32}
        self.result_dtype = (
            mx.float32 if signature.formula.float32_result else mx.result_type(*dtypes)
        )
        self._program = lru_cache(512)(self._record)

    def forward(
        self, x: mx.array, weights: Sequence[mx.array], experts: mx.array | None
    ) -> mx.array:
        result = _allocate((*x.shape[:-1], self.result_width), self.result_dtype)
        self._run(None, [x, result, result], weights, experts)
        return result

    def backward(
        self,
        x: mx.array,
        weights: Sequence[mx.array],
        experts: mx.array | None,
        cotangent: mx.array,
        trained: tuple[Key, ...],
    ) -> list[mx.array]:
        """The gradients of x and of the `trained` weights. The hidden values are computed again."""
        sums = {key: _allocate(self.arrays[key][0], mx.float32) for key in trained}
        x_gradient = _allocate(x.shape, x.dtype)
        rows = [x, x_gradient, cotangent.astype(self.result_dtype)]
        self._run(trained, rows, [*weights, *sums.values()], experts)
        return [x_gradient, *(total.astype(self.arrays[key][1]) for key, total in sums.items())]

    def _run(
        self,
        trained: tuple[Key, ...] | None,
        by_row: list[mx.array],
        by_expert: Sequence[mx.array],
        experts: mx.array | None,
    ) -> None:
        """`by_row` is x, the output and any cotangent. `by_expert` is weights and gradient sums."""
        arrays, rows = [*by_row, *by_expert], by_row[0].size // self.signature.width
        mx.eval(arrays)
        try:
            addresses = list(map(address_of, arrays))
        except (BufferError, TypeError):  # some are not row-contiguous
            arrays = list(map(_contiguous, arrays))
            evaluate_keeping_graph(arrays)  # a plain evaluation could cut x from its gradient
            addresses = list(map(address_of, arrays))
        tokens, stacks = addresses[:3], addresses[3:]
        if experts is None:
            for first, count in chunks(rows, self.total_width):
                if first:
                    pairs = zip(addresses, by_row, strict=False)
                    tokens = [at + first * array.nbytes // rows for at, array in pairs]
                self._program(count, trained).run([0, *tokens, *stacks])
            return
        numbers = np.asarray(experts)
        order, strides = np.argsort(numbers, kind="stable"), [a.nbytes // len(a) for a in by_expert]
        for expert, start, run_rows in _runs(numbers, len(by_expert[0])):
            own = [at + expert * stride for at, stride in zip(stacks, strides, strict=True)]
            for first, count in chunks(run_rows, self.total_width):
                row_numbers = address_of(order) + 8 * (start + first)
                self._program(count, trained).run([row_numbers, *tokens, *own])

    def _record(self, count: int, trained: tuple[Key, ...] | None) -> Program:
        signature = self.signature
        program = Program() if trained is None else GradientProgram()
        layers = [self._layer(index, trained or ()) for index in range(len(signature.packings))]

        def rows(index: int, width: int, dtype: mx.Dtype) -> Matrix:
            numbers = buffer(_ROW_NUMBERS) if signature.has_experts else 0
            return Matrix(buffer(index), count, width, Format(_DTYPES[dtype]), row_numbers=numbers)

        like_x = (signature.width, signature.dtype)
        like_result = (self.result_width, self.result_dtype)
        x = program.read(rows(_INPUT, *like_x), count)
        y = signature.formula(program, layers, x)
        if isinstance(program, GradientProgram):
            cotangent = program.read(rows(_COTANGENT, *like_result), count)
            program.write(program.backward(y, cotangent, x), rows(_OUTPUT, *like_x))
        else:
            program.write(y, rows(_OUTPUT, *like_result))
        return program

    def _layer(self, index: int, trained: tuple[Key, ...]) -> Layer:
        keys = [*self.arrays, *((i, f"{name}_gradient") for i, name in trained)]
        at = {name: buffer(_FIRST_WEIGHT + n) for n, (i, name) in enumerate(keys) if i == index}
        outputs, inputs = self.arrays[index, "weight"][0][-2:]

        def floats(name: str, columns: int) -> Matrix | None:
            _, dtype = self.arrays.get((index, name), ((), mx.float32))
            return (
                Matrix(at[name], outputs, columns, Format(_DTYPES[dtype])) if name in at else None
            )

        if packing := self.signature.packings[index]:
            group_size, bits, _ = packing
            format = Format(_DTYPES[self.arrays[index, "scales"][1]], bits, group_size)
            inputs = inputs * 32 // bits
        else:
            format = Format(_DTYPES[self.arrays[index, "weight"][1]])
        weight = Matrix(
            at["weight"], outputs, inputs, format, at.get("scales", 0), at.get("biases", 0)
        )
        return Layer(
            weight, floats("bias", 1), floats("weight_gradient", inputs), floats("bias_gradient", 1)
        )


def _runs(numbers: Any, experts: int) -> Iterator[tuple[int, int, int]]:
    """Each expert in use, with the start and length of its rows once they are sorted."""
    if numbers.min() < 0 or numbers.max() >= experts:
        raise BlockforgeError(f"an expert's index is out of range: there are {experts} experts")
    start = 0
    for expert, count in enumerate(np.bincount(numbers.astype(np.intp)).tolist()):
        if count:
            yield expert, start, count
            start += count


def _contiguous(array: Any) -> Any:
    return array if memoryview(array).c_contiguous else mx.contiguous(array)


def _allocate(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Zeros for the kernels to write over."""
    # For a small array, NumPy is quicker than a round trip to MLX's worker thread. In a transform,
    # MLX remembers that an array came from `mx.zeros`, and `mx.compile` would zero it again.
    if prod(shape) <= 2**15 or in_transform():
        return _zeros_from_numpy(shape, dtype)
    return _zeros_from_mlx(shape, dtype)


def _zeros_from_numpy(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    # Given the NumPy array itself, MLX can swallow a Ctrl-C.
    return mx.array(np.zeros(shape, np.uint8).data, dtype)  # type: ignore[arg-type]


def _zeros_from_mlx(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    zeros = mx.zeros(shape, dtype)
    mx.eval(zeros)  # alone: evaluating it with x would cut x from another thread's gradient
    return zeros


@assumption("blocks run in plain MLX, which is far slower")
def arrays_can_be_written() -> bool:
    """Whether what is written at a fresh array's address becomes its value, and no other's."""
    values = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    for zeros in (_zeros_from_numpy, _zeros_from_mlx):
        written, other = zeros(values.shape, mx.float32), zeros(values.shape, mx.float32)
        ctypes.memmove(address_of(written), values.tobytes(), values.nbytes)
        if (written - other).tolist() != values.tolist():
            return False
    return True
