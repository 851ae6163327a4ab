"""`x @ weight.T + bias` for many tokens, which are stored as panels, and summed in float32.

Each weight is multiplied with a panel's tokens at once. The result is in panels too, so nothing is
rearranged between two projections. A task computes `per_task` of the outputs.

The kernel works on units of 32 bits. A unit is one float32 or, for the CPU's bfloat16 instruction,
two bfloat16 that follow one another along the depth.
"""

import json
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from blockforge.cpu.kernels.compiler import WIDTH, compiled
from blockforge.cpu.kernels.pairs import add_pair_products, paired
from blockforge.cpu.kernels.vectors import (
    BFLOAT16,
    CONSTANT,
    F32,
    FLOAT32,
    I16,
    INT,
    add_product,
    instruction,
    load_from,
    loop,
    moved,
    narrowed,
    prefetch,
    read,
    scratch,
    spread,
    store_to,
    write,
)
from blockforge.cpu.kernels.weights import ARRAYS, Format, Stored

LARGEST_TILE = 12
BLOCK_OUTPUTS, BLOCK_UNITS = 96, 256  # the weights that are unpacked at a time, sized for caches


class Tiling(NamedTuple):
    """What a panel kernel is compiled for, beside the weights' format."""

    lanes: int  # tokens in a panel: WIDTH, or half as many
    in_pairs: bool  # a unit is two bfloat16
    transposed: bool  # the weights are stored (depth, outputs)

    @property
    def tile(self) -> int:
        """The outputs whose sums stay in registers. The bfloat16 instruction needs more."""
        return LARGEST_TILE if self.in_pairs or self.lanes < WIDTH else LARGEST_TILE // 2

    @property
    def pitch(self) -> int:
        """The units in a row of the block, which is padded against cache conflicts."""
        return BLOCK_OUTPUTS if self.transposed else BLOCK_UNITS + WIDTH

    def run(self, format: Format) -> int:
        """The weights that are unpacked in one step, so that a group's scale is read once."""
        return WIDTH if self.transposed else max(format.group_size, WIDTH)


@instruction(types.void, CONSTANT, CONSTANT, INT, ARRAYS, INT, INT)
def _unpack(b: Any, text: str, tiling_text: str, to: Any, arrays: Any, at: Any, row: Any) -> None:
    """A run of weights in a stored row. Transposed pairs take the next row's too, `row` further."""
    stored, tiling = Stored.of(text, arrays), Tiling(*json.loads(tiling_text))
    vectors = stored.in_order(b, at, tiling.run(stored.format))
    if stored.format.bits and not tiling.transposed:
        prefetch(b, stored.address(b, moved(b, at, BLOCK_UNITS * (1 + tiling.in_pairs))))
    if tiling.in_pairs and tiling.transposed:
        vectors = [paired(b, vectors[0], stored.in_order(b, b.add(at, row))[0])]
    elif tiling.in_pairs and stored.format == Format(BFLOAT16):
        vectors = [load_from(b, stored.address(b, at), ir.VectorType(I16, WIDTH))]
    elif tiling.in_pairs:
        vectors = [narrowed(b, vector, BFLOAT16) for vector in vectors]
    for index, vector in enumerate(vectors):
        store_to(b, moved(b, to, index * WIDTH * (2 if tiling.in_pairs else 4)), vector)


@instruction(types.void, CONSTANT, CONSTANT, *[INT] * 6)
def _add_tile(
    b: Any, text: str, bits: int, out: Any, x: Any, block: Any, units: Any, ahead: Any, row: Any
) -> None:
    """Add to the sums of one tile of outputs, for one panel of tokens.

    Meanwhile the next block is fetched from `ahead`, unless that is 0. Its stored rows are `row`
    bytes apart, with `bits` for each weight. Packed rows are so short that `_unpack` fetches them.
    """
    tiling = Tiling(*json.loads(text))
    vector, vector_bytes = ir.VectorType(F32, tiling.lanes), 4 * tiling.lanes
    per_output, per_unit = (4, 4 * tiling.pitch) if tiling.transposed else (4 * tiling.pitch, 4)
    rows = BLOCK_UNITS if tiling.transposed else 2 ** tiling.tile.bit_length()
    piece = rows * (1 + tiling.in_pairs) * bits // 8
    add = add_pair_products if tiling.in_pairs else add_product

    def add_unit(k: Any, sums: list[Any]) -> list[Any]:
        if bits > 8 or tiling.transposed:
            with b.if_then(b.icmp_unsigned("!=", ahead, ahead.type(0))):
                start = b.add(ahead, b.mul(b.urem(k, k.type(rows)), row))
                prefetch(b, b.add(start, b.mul(b.udiv(k, k.type(rows)), k.type(piece))))
        tokens = load_from(b, b.add(x, b.mul(k, k.type(vector_bytes))), vector)
        first, unit = b.add(block, b.mul(k, k.type(per_unit))), ir.VectorType(F32, 1)
        weights = (load_from(b, moved(b, first, n * per_output), unit) for n in range(tiling.tile))
        return [
            add(b, old, spread(b, weight, tiling.lanes), tokens)
            for old, weight in zip(sums, weights, strict=True)
        ]

    for n, new in enumerate(loop(b, units, add_unit, [vector(0.0)] * tiling.tile)):
        at = moved(b, out, n * vector_bytes)
        store_to(b, at, b.fadd(load_from(b, at, vector), new))


@cache
def panel_kernel(format: Format, tiling: Tiling) -> Any:
    text, tiling_text = json.dumps(format), json.dumps(tiling)  # a constant can't be a tuple
    dtype, bits = format.dtype, format.weight_bits
    (lanes, in_pairs, transposed), tile, pitch = tiling, tiling.tile, tiling.pitch
    per_unit, unit_dtype = (2, BFLOAT16) if in_pairs else (1, FLOAT32)
    block_depth = BLOCK_UNITS * per_unit
    block_units = pitch * (BLOCK_UNITS if transposed else BLOCK_OUTPUTS)
    run = tiling.run(format)

    def panel(job: Any, task: int) -> None:
        x, x_width, tokens, out, out_width = job[0], job[1], job[2], job[3], job[4]
        weight, scales, offsets, outputs, depth = job[5], job[6], job[7], job[8], job[9]
        bias, bias_dtype, per_task = job[10], job[11], job[12]
        block, first = scratch(block_units), task * per_task
        count, panels = min(per_task, outputs - first), (tokens + lanes - 1) // lanes
        for n in range(first, first + count):
            initial = read(bias_dtype, bias, n) if bias else 0
            for p in range(panels):
                for lane in range(lanes):
                    write(FLOAT32, out, (p * out_width + n) * lanes + lane, initial)
        for k0 in range(0, depth, block_depth):
            deep = min(block_depth, depth - k0)
            # Unpack this block of weights once for all the tokens. It keeps their orientation.
            if transposed:
                rows, length, origin, stride = deep, count, k0 * outputs + first, outputs
            else:
                rows, length, origin, stride = count, deep, first * depth + k0, depth
            across, along = (per_unit, 1) if transposed else (1, per_unit)  # weights in a unit
            for r in range(rows // across):
                start, whole = origin + r * across * stride, length // WIDTH * WIDTH
                for c in range(0, whole, run):
                    to = block + 4 * (r * pitch + c // along)
                    _unpack(text, tiling_text, to, (weight, scales, offsets), start + c, stride)
                for c in range(whole, length):  # only float weights have these
                    for half in range(across):
                        value = read(dtype, weight, start + half * stride + c)
                        write(unit_dtype, block, r * pitch * per_unit + c * across + half, value)
            for p in range(panels):
                xs = x + 4 * lanes * (p * x_width + k0 // per_unit)
                for n in range(0, count, tile):
                    if transposed:  # tiles take turns at the two rows of a pair
                        ahead = origin + (block_depth + n // tile % per_unit) * stride + n
                    else:
                        ahead = origin + block_depth + n * stride
                    _add_tile(
                        tiling_text,
                        bits,
                        out + 4 * lanes * (p * out_width + first + n),
                        xs,
                        block + 4 * n * (1 if transposed else pitch),
                        deep // per_unit,
                        weight + ahead * bits // 8 if p == 0 else 0,
                        across * stride * bits // 8,
                    )

    return compiled(panel, (format, tiling))
