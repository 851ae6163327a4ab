"""Calling a formula on the CPU kernels: on MLX's own memory, a chunk of tokens at a time."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from blockforge.backend import dtype_name, mx
from blockforge.cpu.kernels.compiler import HAS_BFLOAT16, HAS_FLOAT16, WIDTH
from blockforge.cpu.kernels.operands import Linear, MatrixView
from blockforge.cpu.kernels.program import GradientProgram, Program, address_of, buffer, chunks
from blockforge.cpu.kernels.vectors import BFLOAT16
from blockforge.cpu.kernels.weights import Format
from blockforge.cpu.layers import LORA_ARRAYS
from blockforge.cpu.memory import DTYPES, addresses_of, allocate
from blockforge.errors import BlockforgeError

_ROW_NUMBERS, _INPUT, _OUTPUT, _COTANGENT, _FIRST_WEIGHT = range(5)

Key = tuple[int, str]  # a layer's position, and the name of one of its arrays
Sums = tuple[
    tuple[Key, mx.Dtype], ...
]  # the arrays that get gradients, and those gradients' dtypes
Packing = tuple[int, int, str]
Shape = tuple[Any, ...]
Array = tuple[Shape, mx.Dtype]


class Signature(NamedTuple):
    """All that a recorded program depends on, apart from the number of tokens."""

    formula: Any
    weights: tuple[tuple[Key, tuple[int, ...], mx.Dtype], ...]
    packings: tuple[Packing | None, ...]
    lora_scales: tuple[float | None, ...]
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
        own = {name: array for (at, name), array in arrays.items() if at == index}
        if reason := _misfit(signature, own, packing, stack=arrays[0, "weight"][0][:-2]):
            return reason
    call = KernelCall(signature)
    is_fused = len(call.shapes) == 2 and call.shapes[0][0] == 2 * call.shapes[1][1]
    if is_fused and signature.lora_scales[0] is not None:
        return "the kernels can't split a LoRA into gate and up"
    return call


def _misfit(
    signature: Signature, arrays: Mapping[str, Array], packing: Packing | None, stack: Shape
) -> str | None:
    """Why the kernels can't take one layer."""
    shape, dtype = arrays["weight"]
    if len(shape) != 2 + signature.has_experts or shape[:-2] != stack:
        return _MISFIT
    if any(0 in one for one, _ in arrays.values()):
        return "one of a layer's arrays is empty"
    outputs, inputs = _matrix_shape(shape, packing)
    floats = {"bias": shape[:-1]} if packing else {"weight": shape, "bias": shape[:-1]}
    if "lora_a" in arrays:
        rank = arrays["lora_b"][0][:1]
        floats |= {"lora_a": (inputs, *rank), "lora_b": (*rank, outputs)}
    if packing:
        group_size, bits, mode = packing
        groups = (*shape[:-1], shape[-1] * 32 / bits / group_size)
        if dtype != mx.uint32 or ("biases" in arrays) != (mode == "affine"):
            return _MISFIT
        if arrays["scales"] != arrays.get("biases", (groups, mx.uint8)):
            return _MISFIT
        if mode == "affine":
            floats["scales"] = groups
        elif not HAS_FLOAT16:
            return f"the kernels read {mode} through float16, which this CPU lacks"
        if inputs % WIDTH or group_size not in ((32, 64, 128) if mode == "affine" else (16, 32)):
            return f"the kernels don't read {inputs} weights in groups of {group_size}"
    for needed in (signature.dtype, *(arrays[name][1] for name in floats if name in arrays)):
        if needed not in DTYPES:
            return f"the kernels have no {dtype_name(needed)} on this CPU"
    fits = all(arrays[name][0] == floats[name] for name in floats if name in arrays)
    return None if fits else _MISFIT


def _matrix_shape(stored: Shape, packing: Packing | None) -> tuple[int, int]:
    return stored[-2], stored[-1] * 32 // packing[1] if packing else stored[-1]


class KernelCall:
    """`weights` are the arrays that the signature describes, in its order."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.arrays = {key: (shape, dtype) for key, shape, dtype in signature.weights}
        self.shapes = [
            _matrix_shape(self.arrays[index, "weight"][0], packing)
            for index, packing in enumerate(signature.packings)
        ]
        layers = zip(self.shapes, signature.lora_scales, strict=True)
        # A LoRA adds two arrays of its layer's width: the update, and the sum.
        widths = [outputs * (1 if scale is None else 3) for (outputs, _), scale in layers]
        self.result_width, self.total_width = self.shapes[-1][0], signature.width + sum(widths)
        # A LoRA's update is cast to the input's dtype.
        dtypes = {kind for (_, name), (_, kind) in self.arrays.items() if name not in LORA_ARRAYS}
        self.result_dtype = (
            mx.float32
            if signature.formula.float32_result
            else mx.result_type(signature.dtype, *dtypes - {mx.uint32, mx.uint8})
        )
        self._program = lru_cache(512)(self._record)

    def forward(
        self, x: mx.array, weights: Sequence[mx.array], experts: mx.array | None
    ) -> mx.array:
        result = allocate((*x.shape[:-1], self.result_width), self.result_dtype)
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
        # Chunks of tokens add to the sums one after another, which 16 bits would round each time.
        is_one_chunk = len(chunks(x.size // self.signature.width, self.total_width)) == 1
        dtypes = {key: self.arrays[key][1] if is_one_chunk else mx.float32 for key in trained}
        sums = [allocate(self.arrays[key][0], dtype) for key, dtype in dtypes.items()]
        x_gradient = allocate(x.shape, x.dtype)
        rows = [x, x_gradient, cotangent.astype(self.result_dtype)]
        self._run(tuple(dtypes.items()), rows, [*weights, *sums], experts)
        for index, key in enumerate(trained):
            if sums[index].dtype != (dtype := self.arrays[key][1]):
                # A copy, as MLX's cast would hold the float32 sums of all of a model's layers.
                sums[index] = mx.array(np.asarray(sums[index]).data, dtype)  # type: ignore[arg-type]
        return [x_gradient, *sums]

    def _run(
        self,
        trained: Sums | None,
        by_row: list[mx.array],
        by_expert: Sequence[mx.array],
        experts: mx.array | None,
    ) -> None:
        """`by_row` is x, the output and any cotangent. `by_expert` is weights and gradient sums."""
        arrays, rows = [*by_row, *by_expert], by_row[0].size // self.signature.width
        addresses = addresses_of(arrays)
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

    def _record(self, count: int, trained: Sums | None) -> Program:
        signature = self.signature
        in_bfloat16 = HAS_BFLOAT16 and self.result_dtype == mx.bfloat16
        program = Program(in_bfloat16) if trained is None else GradientProgram(in_bfloat16)
        layers = [self._layer(index, trained or ()) for index in range(len(signature.packings))]

        def rows(index: int, width: int, dtype: mx.Dtype) -> MatrixView:
            numbers = buffer(_ROW_NUMBERS) if signature.has_experts else 0
            return MatrixView(
                buffer(index), count, width, Format(DTYPES[dtype]), row_numbers=numbers
            )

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

    def _layer(self, index: int, trained: Sums) -> Linear:
        dtypes = {key: dtype for key, (_, dtype) in self.arrays.items()}
        dtypes |= {(i, f"{name}_gradient"): dtype for (i, name), dtype in trained}
        at = {name: buffer(_FIRST_WEIGHT + n) for n, (i, name) in enumerate(dtypes) if i == index}
        outputs, inputs = self.shapes[index]

        def floats(name: str, rows: int, columns: int) -> MatrixView | None:
            if name not in at:
                return None
            return MatrixView(at[name], rows, columns, Format(DTYPES[dtypes[index, name]]))

        def lora_layer(name: str) -> Linear:
            """mlx-lm stores it with the inputs first."""
            shape = self.arrays[index, name][0]
            weight, gradient = floats(name, *shape), floats(f"{name}_gradient", *shape)
            assert weight
            return Linear(weight.T, weight_gradient=gradient and gradient.T)

        if packing := self.signature.packings[index]:
            group_size, bits, mode = packing
            # bfloat16 holds each value of the other modes exactly.
            dtype = DTYPES[self.arrays[index, "scales"][1]] if mode == "affine" else BFLOAT16
            format = Format(dtype, bits, group_size, mode)
        else:
            format = Format(DTYPES[self.arrays[index, "weight"][1]])
        scale = self.signature.lora_scales[index]
        return Linear(
            MatrixView(
                at["weight"], outputs, inputs, format, at.get("scales", 0), at.get("biases", 0)
            ),
            floats("bias", outputs, 1),
            floats("weight_gradient", outputs, inputs),
            floats("bias_gradient", outputs, 1),
            None if scale is None else (lora_layer("lora_a"), lora_layer("lora_b"), scale),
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
