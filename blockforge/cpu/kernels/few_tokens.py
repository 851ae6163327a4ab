"""`x @ weight.T + bias` for a few tokens, which are stored as rows of float32.

Each weight goes from memory straight into a sum. A task computes `per_task` of the outputs.
"""

import json
from functools import cache
from itertools import product
from typing import Any

from numba import types

from blockforge.cpu.kernels.compiler import WIDTH, compiled
from blockforge.cpu.kernels.vectors import (
    CONSTANT,
    FLOAT32,
    FLOATS,
    INT,
    add_product,
    instruction,
    load_from,
    loop,
    moved,
    prefetch,
    read,
    scratch,
    store_to,
    total,
    write,
)
from blockforge.cpu.kernels.weights import ARRAYS, Format, Stored

_BYTES = 4 * WIDTH
_BYTES_AHEAD = 512
_TWO = types.UniTuple(INT, 2)


def arranged_width(format: Format, depth: int) -> int:
    """The floats that `arrange_kernel` writes for each token."""
    return format.planes and depth // (format.planes * WIDTH) * (format.planes + 1) * WIDTH


@cache
def arrange_kernel() -> Any:
    """Puts a token in the order and scale of `Stored.in_planes`, and adds each lane's sum."""

    def arrange(job: Any, token: int) -> None:
        depth, planes, bits = job[3], job[4], job[5]
        steps = depth // (planes * WIDTH)
        x, arranged = job[0] + 4 * token * job[1], job[2] + token * steps * (planes + 1) * _BYTES
        for step in range(steps):
            to = arranged + step * (planes + 1) * _BYTES
            for lane in range(WIDTH):
                write(FLOAT32, to, planes * WIDTH + lane, 0)
            for place in range(planes):
                factor = 1 / (1 << bits * place) if place < planes - 1 else 1
                for lane in range(WIDTH):
                    value = read(FLOAT32, x, (step * WIDTH + lane) * planes + place)
                    write(FLOAT32, to, place * WIDTH + lane, value * factor)
                    value += read(FLOAT32, to, planes * WIDTH + lane)
                    write(FLOAT32, to, planes * WIDTH + lane, value)

    return compiled(arrange)


@instruction(types.void, CONSTANT, CONSTANT, INT, ARRAYS, _TWO, INT, _TWO, _TWO)
def _dot(
    b: Any,
    text: str,
    together: int,
    results: Any,
    arrays: Any,
    rows: Any,
    depth: Any,
    in_order: Any,
    in_planes: Any,
) -> None:
    """The products of two rows of weights with one or two tokens, as far as whole vectors go.

    The tokens come in two arrangements, each as an address and the step to the second token.
    """
    stored, (x, x_step), (arranged, arranged_step) = Stored.of(text, arrays), in_order, in_planes
    format, sums = stored.format, [FLOATS(0.0)] * (2 * together)

    def tokens_at(address: Any, step: Any) -> list[Any]:
        return [load_from(b, at, FLOATS) for at in (address, b.add(address, step))[:together]]

    def fetch_after(starts: list[Any], count: int) -> None:
        """The CPU's own prefetching stops at the end of each page."""
        for start, line in product(starts, range(0, count * format.weight_bits // 8, 64)):
            prefetch(b, moved(b, stored.address(b, start), _BYTES_AHEAD + line))

    def add_planes(step: Any, sums: list[Any]) -> list[Any]:
        at = b.add(arranged, b.mul(step, step.type((format.planes + 1) * _BYTES)))
        starts = [b.add(row, b.mul(step, step.type(format.planes * WIDTH))) for row in rows]
        fetch_after(starts, format.planes * WIDTH)
        parts: list[Any] = [None] * len(sums)
        for place, codes in enumerate(zip(*(stored.in_planes(b, i) for i in starts), strict=True)):
            tokens = tokens_at(moved(b, at, place * _BYTES), arranged_step)
            pairs = [(one, token) for one in codes for token in tokens]
            parts = [add_product(b, part, *pair) for part, pair in zip(parts, pairs, strict=True)]
        new: list[Any] = []
        for start in starts:
            scale, offset = stored.scales_for(b, start, format.planes)
            for lane_sums in tokens_at(moved(b, at, format.planes * _BYTES), arranged_step):
                one = add_product(b, sums[len(new)], parts[len(new)], scale)
                new.append(one if offset is None else add_product(b, one, offset, lane_sums))
        return new

    def add_in_order(vector: Any, sums: list[Any]) -> list[Any]:
        column = b.add(done, b.mul(vector, vector.type(WIDTH)))
        tokens = tokens_at(b.add(x, b.mul(column, column.type(4))), x_step)
        starts = [b.add(row, column) for row in rows]
        fetch_after(starts, WIDTH)
        weights = [stored.in_order(b, start)[0] for start in starts]
        pairs = [(one, token) for one in weights for token in tokens]
        return [add_product(b, old, *pair) for old, pair in zip(sums, pairs, strict=True)]

    done = depth.type(0)
    if step_width := format.planes * WIDTH:
        steps = b.udiv(depth, depth.type(step_width))
        sums = [b.fmul(one, FLOATS(format.factor)) for one in loop(b, steps, add_planes, sums)]
        done = b.mul(steps, steps.type(step_width))
    sums = loop(b, b.udiv(b.sub(depth, done), depth.type(WIDTH)), add_in_order, sums)
    for index, one in enumerate(sums):
        store_to(b, moved(b, results, 4 * index), total(b, one))


@cache
def dot_kernel(format: Format, together: int) -> Any:
    """It takes two outputs at a time, and one token or two `together`."""
    text, dtype, planes = json.dumps(format), format.dtype, format.planes

    def dot(job: Any, task: int) -> None:
        x, x_width, tokens, out, out_width = job[0], job[1], job[2], job[3], job[4]
        weight, scales, offsets, outputs, depth = job[5], job[6], job[7], job[8], job[9]
        bias, bias_dtype, per_task, arranged = job[10], job[11], job[12], job[13]
        results = scratch(WIDTH)
        arranged_bytes = depth // (max(planes, 1) * WIDTH) * (planes + 1) * _BYTES
        # One row from each half of the task, so that memory is read in two unbroken streams.
        start, stop = task * per_task, min((task + 1) * per_task, outputs)
        half = (stop - start + 1) // 2
        for n0 in range(start, start + half):
            n1 = min(n0 + half, stop - 1)
            for first in range(0, tokens, together):
                more = min(together, tokens - first) - 1
                _dot(
                    text,
                    together,
                    results,
                    (weight, scales, offsets),
                    (n0 * depth, n1 * depth),
                    depth,
                    (x + 4 * first * x_width, 4 * more * x_width),
                    (arranged + first * arranged_bytes, more * arranged_bytes),
                )
                for index in range(2 * together):
                    n, token = n1 if index >= together else n0, first + index % together * more
                    value = read(FLOAT32, results, index)
                    for k in range(depth // WIDTH * WIDTH, depth):  # only float weights have these
                        factor = read(FLOAT32, x, token * x_width + k)
                        value += read(dtype, weight, n * depth + k) * factor
                    if bias:
                        value += read(bias_dtype, bias, n)
                    write(FLOAT32, out, token * out_width + n, value)

    return compiled(dot, (format, together))


@cache
def transposed_kernel(dtype: int) -> Any:
    """In one task, for the small float matrices of a LoRA, which are stored (depth, outputs)."""

    def transposed(job: Any, _task: int) -> None:
        weight, outputs, depth = job[5], job[8], job[9]
        for token in range(job[2]):
            x, out = job[0] + 4 * token * job[1], job[3] + 4 * token * job[4]
            for n in range(outputs):
                write(FLOAT32, out, n, 0)
            for k in range(depth):
                factor = read(FLOAT32, x, k)
                for n in range(outputs):
                    product = read(dtype, weight, k * outputs + n) * factor
                    write(FLOAT32, out, n, read(FLOAT32, out, n) + product)

    return compiled(transposed, dtype)
