"""`x @ weight.T + bias` in float32, for weights of any dtype or packing, read where they lie.

Both kernels take the same arguments, and each task computes `per_task` of the outputs. The widths
of x and out are the padded ones. A quantized weight is `scale * code + offset`.
"""

from functools import cache
from typing import Any, NamedTuple

from blockforge.cpu.kernels.compiler import WIDTH, compiled
from blockforge.cpu.kernels.vectors import (
    FLOAT32,
    load,
    load_splat,
    load_weights,
    multiply_add,
    prefetch,
    read,
    scratch,
    splat,
    store,
    total,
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
def dot_kernel(format: Format, in_pairs: bool) -> Any:
    """For a few tokens, stored as rows: each weight goes from memory straight into a sum.

    It takes two outputs at a time and, `in_pairs`, two tokens.
    """
    dtype, quantized, bits = format.dtype, format.bits > 0, format.weight_bits
    step = format.group_size or WIDTH
    step_bytes, together = step * bits // 8, 1 + in_pairs

    def dot(job: Any, task: int) -> None:
        x, x_width, tokens, out, out_width = job[0], job[1], job[2], job[3], job[4]
        weight, scales, offsets, outputs, depth = job[5], job[6], job[7], job[8], job[9]
        bias, bias_dtype, per_task = job[10], job[11], job[12]
        groups, row_bytes = depth // step, depth * bits // 8

        def add_group(sums: Any, n: int, group: int, x0: int, x1: int) -> Any:
            first, second = sums
            scale = offset = total(splat(0))
            if quantized:
                scale = read(dtype, scales, n * groups + group)
                offset = read(dtype, offsets, n * groups + group)
            for part in range(step // WIDTH):
                at = weight + n * row_bytes + group * step_bytes + part * (WIDTH * bits // 8)
                w = load_weights(dtype, bits, at, scale, offset)
                k = 4 * (group * step + part * WIDTH)
                first = multiply_add(w, load(x0 + k), first)
                if in_pairs:
                    second = multiply_add(w, load(x1 + k), second)
            return first, second

        def finish(sums: Any, n: int, token: int) -> None:
            value = total(sums)
            for k in range(groups * step, depth):
                value += read(dtype, weight, n * depth + k) * read(FLOAT32, x, token * x_width + k)
            if bias:
                value += read(bias_dtype, bias, n)
            write(FLOAT32, out, token * out_width + n, value)

        # One row from each half of the task, so that memory is read in two unbroken streams.
        start, stop = task * per_task, min((task + 1) * per_task, outputs)
        half = (stop - start + 1) // 2
        for n0 in range(start, start + half):
            n1 = min(n0 + half, stop - 1)
            for t0 in range(0, tokens, together):
                t1 = min(t0 + 1, tokens - 1)
                x0, x1 = x + 4 * t0 * x_width, x + 4 * t1 * x_width
                a = b = (splat(0), splat(0))
                for group in range(groups):
                    a, b = add_group(a, n0, group, x0, x1), add_group(b, n1, group, x0, x1)
                for n, sums in ((n0, a), (n1, b)):
                    for index in range(together):
                        finish(sums[index], n, t1 if index else t0)

    return compiled(dot, (format, in_pairs))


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
        weight, scales, offsets, outputs, depth = job[5], job[6], job[7], job[8], job[9]
        bias, bias_dtype, per_task = job[10], job[11], job[12]
        block, first = scratch(block_floats), task * per_task
        count, panels = min(per_task, outputs - first), (tokens + WIDTH - 1) // WIDTH
        for n in range(first, first + count):
            initial = splat(read(bias_dtype, bias, n)) if bias else splat(0)
            for p in range(panels):
                store(out + _BYTES * (p * out_width + n), initial)
        for k0 in range(0, depth, BLOCK_DEPTH):
            deep = min(BLOCK_DEPTH, depth - k0)
            # Widen this block of weights to float32, once for all the tokens.
            if transposed:
                rows, length, origin, stride = deep, count, k0 * outputs + first, outputs
            else:
                rows, length, origin, stride = count, deep, first * depth + k0, depth
            for r in range(rows):
                start, whole = origin + r * stride, length // WIDTH * WIDTH
                scale = offset = total(splat(0))
                for c in range(0, whole, WIDTH):
                    if quantized:
                        scale = read(dtype, scales, (start + c) // group_size)
                        offset = read(dtype, offsets, (start + c) // group_size)
                    at = weight + (start + c) * bits // 8
                    store(block + 4 * (r * pitch + c), load_weights(dtype, bits, at, scale, offset))
                for c in range(whole, length):
                    write(FLOAT32, block, r * pitch + c, read(dtype, weight, start + c))
            # Add its products to the result, TILE outputs by WIDTH tokens at a time.
            for p in range(panels):
                xs = x + _BYTES * (p * x_width + k0)
                for n in range(0, count, TILE):
                    ws = block + n * per_output
                    a0 = a1 = a2 = a3 = a4 = a5 = splat(0)
                    ahead = weight + (origin + BLOCK_DEPTH + n * stride) * bits // 8
                    for k in range(deep):
                        if p == 0 and not transposed:  # these rows of the next block
                            prefetch(ahead + (k & 7) * (stride * bits // 8) + (k >> 3) * bits)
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
