"""`x @ weight.T + bias` in float32, for weights of any dtype or packing, read where they lie.

Both kernels take (x, x's padded width, tokens, out, out's padded width, weight, scales, biases,
outputs, depth, bias, the bias's dtype, outputs for each task).
"""

from functools import cache
from typing import Any, NamedTuple

from blockforge.kernels.compiler import WIDTH, compiled
from blockforge.kernels.vectors import (
    FLOAT32,
    load,
    load_splat,
    multiply_add,
    prefetch,
    read,
    scratch,
    splat,
    store,
    total,
    load_weights,
    write,
)

TILE = 6  # outputs whose sums stay in registers
BLOCK_OUTPUTS, BLOCK_DEPTH = 96, 256  # weights widened at a time, sized for the caches
_BYTES = 4 * WIDTH


class Format(NamedTuple):
    """How weights are stored. If they are quantized, `dtype` is that of the scales."""

    dtype: int
    bits: int = 0
    group_size: int = 0

    @property
    def float_bytes(self) -> int:
        return 4 if self.dtype == FLOAT32 else 2

    @property
    def weight_bits(self) -> int:
        return self.bits or 8 * self.float_bytes


@cache
def dot_kernel(format: Format) -> Any:
    """For a few tokens, stored as rows: each weight goes from memory straight into a sum."""
    dtype, quantized, bits = format.dtype, format.bits > 0, format.weight_bits
    step = format.group_size or WIDTH

    def dot(job: Any, task: int) -> None:
        x, x_width, tokens, out, out_width = job[0], job[1], job[2], job[3], job[4]
        weight, scales, biases, outputs, depth = job[5], job[6], job[7], job[8], job[9]
        groups, row_bytes = depth // step, depth * bits // 8
        for n0 in range(task * job[12], min((task + 1) * job[12], outputs), 4):
            n1, n2, n3 = (
                min(n0 + 1, outputs - 1),
                min(n0 + 2, outputs - 1),
                min(n0 + 3, outputs - 1),
            )
            for token in range(tokens):
                row = x + 4 * token * x_width
                a0 = a1 = a2 = a3 = splat(0)
                s0 = s1 = s2 = s3 = b0 = b1 = b2 = b3 = total(a0)
                for group in range(groups):
                    if quantized:
                        s0 = read(dtype, scales, n0 * groups + group)
                        s1 = read(dtype, scales, n1 * groups + group)
                        s2 = read(dtype, scales, n2 * groups + group)
                        s3 = read(dtype, scales, n3 * groups + group)
                        b0 = read(dtype, biases, n0 * groups + group)
                        b1 = read(dtype, biases, n1 * groups + group)
                        b2 = read(dtype, biases, n2 * groups + group)
                        b3 = read(dtype, biases, n3 * groups + group)
                    for part in range(step // WIDTH):
                        vector = group * (step // WIDTH) + part
                        v, at = load(row + _BYTES * vector), weight + vector * (WIDTH * bits // 8)
                        a0 = multiply_add(
                            load_weights(dtype, bits, at + n0 * row_bytes, s0, b0), v, a0
                        )
                        a1 = multiply_add(
                            load_weights(dtype, bits, at + n1 * row_bytes, s1, b1), v, a1
                        )
                        a2 = multiply_add(
                            load_weights(dtype, bits, at + n2 * row_bytes, s2, b2), v, a2
                        )
                        a3 = multiply_add(
                            load_weights(dtype, bits, at + n3 * row_bytes, s3, b3), v, a3
                        )
                for n, value in (
                    (n0, total(a0)),
                    (n1, total(a1)),
                    (n2, total(a2)),
                    (n3, total(a3)),
                ):
                    for k in range(groups * step, depth):
                        value += read(dtype, weight, n * depth + k) * read(FLOAT32, row, k)
                    if job[10]:
                        value += read(job[11], job[10], n)
                    write(FLOAT32, out, token * out_width + n, value)

    return compiled(dot, format)


@cache
def panel_kernel(format: Format, transposed: bool) -> Any:
    """For many tokens, stored as panels: each weight is multiplied with WIDTH tokens at once.

    The result is in panels too, so nothing is rearranged between two projections.
    `transposed` weights are stored (depth, outputs).
    """
    dtype, quantized, bits = format.dtype, format.bits > 0, format.weight_bits
    group_size = format.group_size or 1
    # The block keeps the weights' own orientation. Its rows are padded against cache conflicts.
    pitch = BLOCK_OUTPUTS if transposed else BLOCK_DEPTH + WIDTH
    block_floats = pitch * (BLOCK_DEPTH if transposed else BLOCK_OUTPUTS)
    per_output, per_depth = (4, 4 * pitch) if transposed else (4 * pitch, 4)

    def panel(job: Any, task: int) -> None:
        x, x_width, tokens, out, out_width = job[0], job[1], job[2], job[3], job[4]
        weight, scales, biases, outputs, depth = job[5], job[6], job[7], job[8], job[9]
        block, first = scratch(block_floats), task * job[12]
        count, panels = min(job[12], outputs - first), (tokens + WIDTH - 1) // WIDTH
        for n in range(first, first + count):
            bias = splat(read(job[11], job[10], n)) if job[10] else splat(0)
            for p in range(panels):
                store(out + _BYTES * (p * out_width + n), bias)
        for k0 in range(0, depth, BLOCK_DEPTH):
            deep = min(BLOCK_DEPTH, depth - k0)
            if transposed:
                rows, length, origin, stride = deep, count, k0 * outputs + first, outputs
            else:
                rows, length, origin, stride = count, deep, first * depth + k0, depth
            for r in range(rows):
                start, whole = origin + r * stride, length // WIDTH * WIDTH
                scale = bias_ = total(splat(0))
                for c in range(0, whole, WIDTH):
                    if quantized:
                        scale = read(dtype, scales, (start + c) // group_size)
                        bias_ = read(dtype, biases, (start + c) // group_size)
                    at = weight + (start + c) * bits // 8
                    prefetch(at + 2 * stride * bits // 8)
                    store(block + 4 * (r * pitch + c), load_weights(dtype, bits, at, scale, bias_))
                for c in range(whole, length):
                    write(FLOAT32, block, r * pitch + c, read(dtype, weight, start + c))
            for p in range(panels):
                xs = x + _BYTES * (p * x_width + k0)
                for n in range(0, count, TILE):
                    ws = block + n * per_output
                    a0 = a1 = a2 = a3 = a4 = a5 = splat(0)
                    for k in range(deep):
                        v, w = load(xs + _BYTES * k), ws + k * per_depth
                        a0 = multiply_add(load_splat(w), v, a0)
                        a1 = multiply_add(load_splat(w + per_output), v, a1)
                        a2 = multiply_add(load_splat(w + 2 * per_output), v, a2)
                        a3 = multiply_add(load_splat(w + 3 * per_output), v, a3)
                        a4 = multiply_add(load_splat(w + 4 * per_output), v, a4)
                        a5 = multiply_add(load_splat(w + 5 * per_output), v, a5)
                    sums = out + _BYTES * (p * out_width + first + n)
                    for a in (a0, a1, a2, a3, a4, a5):
                        store(sums, multiply_add(a, splat(1), load(sums)))
                        sums += _BYTES

    return compiled(panel, (format, transposed))
