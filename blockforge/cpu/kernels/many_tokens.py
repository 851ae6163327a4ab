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
    larger,
    load_from,
    loop,
    moved,
    narrowed,
    prefetch,
    read,
    scratch,
    smaller,
    spread,
    store_to,
    write,
)
from blockforge.cpu.kernels.weights import ARRAYS, Format, Stored

LARGEST_TILE = 12
_FETCH_BYTES = 128  # at a time
_TILES_AHEAD = 2
_UNROLLED = 4  # units in a step, which spreads the loop's own work thin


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
    def block(self) -> tuple[int, int]:
        """The most outputs and units that are unpacked at a time, for all the tokens.

        One tile's stay close to the core. But a transposed row has to be read in whole vectors.
        """
        return (96, 256) if self.transposed else (self.tile, 1024)

    @property
    def pitch(self) -> int:
        """The units in a row of the block, which is padded against cache conflicts."""
        return self.block[0] if self.transposed else self.block[1] + WIDTH

    @property
    def row_length(self) -> int:
        """The weights in a stored row of the block."""
        return self.block[0] if self.transposed else self.block[1] * (1 + self.in_pairs)

    def run(self, format: Format) -> int:
        """The weights that are unpacked in one step. A transposed block cuts through groups."""
        return WIDTH if self.transposed else format.run


@instruction(types.void, CONSTANT, CONSTANT, INT, ARRAYS, INT, INT, INT)
def _unpack(
    b: Any, text: str, tiling_text: str, to: Any, arrays: Any, at: Any, runs: Any, row: Any
) -> None:
    """Runs of weights in a stored row. Transposed pairs take the next row's too, `row` further."""
    matrix, tiling = Stored.of(text, arrays), Tiling(*json.loads(tiling_text))
    first, run = matrix.after(b, at, 1), tiling.run(matrix.format)
    vector_bytes = WIDTH * (2 if tiling.in_pairs and not tiling.transposed else 4)

    def unpack_run(index: Any, _: list[Any]) -> list[Any]:
        if tiling.transposed:  # `first` may lie within a group, so count from the matrix's start
            stored = matrix.after(b, b.add(at, b.mul(index, index.type(run))), 1)
        else:
            stored = first.after(b, index, run)
        vectors = [stored.in_order(b, skipped) for skipped in range(0, run, WIDTH)]
        if tiling.in_pairs and tiling.transposed:
            vectors = [paired(b, vectors[0], stored.after(b, row, 1).in_order(b))]
        elif tiling.in_pairs and stored.format == Format(BFLOAT16):
            vectors = [load_from(b, stored.weight, ir.VectorType(I16, WIDTH))]
        elif tiling.in_pairs:
            vectors = [narrowed(b, vector, BFLOAT16) for vector in vectors]
        start = b.add(to, b.mul(index, index.type(len(vectors) * vector_bytes)))
        for place, vector in enumerate(vectors):
            store_to(b, moved(b, start, place * vector_bytes), vector)
        return []

    loop(b, runs, unpack_run, [])


@instruction(types.void, CONSTANT, CONSTANT, *[INT] * 5, ARRAYS, types.UniTuple(INT, 3))
def _add_tile(
    b: Any,
    text: str,
    tiling_text: str,
    out: Any,
    x: Any,
    block: Any,
    units: Any,
    summed: Any,
    arrays: Any,
    upcoming: Any,
) -> None:
    """Add to the sums of one tile of outputs, for one panel of tokens. Or begin them, if none of
    the depth is `summed` yet.

    Meanwhile it fetches stored rows of a later block: `upcoming` is the first weight, the step to
    the next row, and the number of rows. All at once, they would hold up the other loads.
    """
    stored, tiling = Stored.of(text, arrays), Tiling(*json.loads(tiling_text))
    vector, vector_bytes = ir.VectorType(F32, tiling.lanes), 4 * tiling.lanes
    per_output, per_unit = (4, 4 * tiling.pitch) if tiling.transposed else (4 * tiling.pitch, 4)
    add = add_pair_products if tiling.in_pairs else add_product
    piece = min(8 * _FETCH_BYTES // stored.format.weight_bits, tiling.row_length)
    pieces, (ahead, stride, rows) = units.type(-(-tiling.row_length // piece)), upcoming
    turns = larger(b, b.mul(rows, pieces), units.type(1))
    steps = b.udiv(units, units.type(_UNROLLED))
    per_turn = b.udiv(b.add(steps, moved(b, turns, -1)), turns)

    def take_turn(turn: Any, sums: list[Any]) -> list[Any]:
        row = stored.after(b, b.add(ahead, b.mul(b.udiv(turn, pieces), stride)), 1)
        row.after(b, b.urem(turn, pieces), piece).fetch(b, piece)
        start = b.mul(turn, per_turn)

        def add_step(step: Any, sums: list[Any]) -> list[Any]:
            first = b.mul(b.add(start, step), step.type(_UNROLLED))
            for k in range(_UNROLLED):
                sums = add_unit(moved(b, first, k), sums)
            return sums

        return loop(b, smaller(b, per_turn, b.sub(steps, start)), add_step, sums)

    def add_unit(k: Any, sums: list[Any]) -> list[Any]:
        tokens = load_from(b, b.add(x, b.mul(k, k.type(vector_bytes))), vector)
        first, unit = b.add(block, b.mul(k, k.type(per_unit))), ir.VectorType(F32, 1)
        weights = (load_from(b, moved(b, first, n * per_output), unit) for n in range(tiling.tile))
        return [
            add(b, old, spread(b, weight, tiling.lanes), tokens)
            for old, weight in zip(sums, weights, strict=True)
        ]

    places = [moved(b, out, n * vector_bytes) for n in range(tiling.tile)]
    for at in places:  # another core may hold them
        prefetch(b, at, to_write=True)
    sums = loop(b, turns, take_turn, [vector(0.0)] * tiling.tile)
    done = b.mul(steps, steps.type(_UNROLLED))
    sums = loop(b, b.sub(units, done), lambda k, sums: add_unit(b.add(done, k), sums), sums)
    is_first = b.icmp_signed("==", summed, summed.type(0))
    for at, new in zip(places, sums, strict=True):
        store_to(b, at, b.select(is_first, new, b.fadd(load_from(b, at, vector), new)))


@cache
def panel_kernel(format: Format, tiling: Tiling) -> Any:
    text, tiling_text = json.dumps(format), json.dumps(tiling)  # a constant can't be a tuple
    (lanes, in_pairs, transposed), tile, pitch = tiling, tiling.tile, tiling.pitch
    per_unit, unit_dtype = (2, BFLOAT16) if in_pairs else (1, FLOAT32)
    dtype, run, is_float = format.dtype, tiling.run(format), not format.bits
    band, most_depth = tiling.block[0], tiling.block[1] * per_unit
    block_units = pitch * tiling.block[transposed]
    across = per_unit if transposed else 1  # the stored rows that a unit takes

    def panel(job: Any, task: int) -> None:
        x, x_width, tokens, out, out_width = job[0], job[1], job[2], job[3], job[4]
        weight, arrays, outputs, depth = job[5], (job[5], job[6], job[7]), job[8], job[9]
        bias, bias_dtype, per_task = job[10], job[11], job[12]
        block, first = scratch(block_units), task * per_task
        stop, panels = min(first + per_task, outputs), (tokens + lanes - 1) // lanes
        # Every tile reads this much of all the tokens, which should stay in the second cache.
        block_depth = most_depth if transposed or tokens <= 128 else most_depth // 2
        for k0 in range(0, depth, block_depth):
            deep = min(block_depth, depth - k0)
            for n0 in range(first, stop, band):
                count = min(band, stop - n0)
                # Unpack a block of weights once for all the tokens. It keeps their orientation.
                if transposed:
                    rows, length, origin, stride = deep, count, k0 * outputs + n0, outputs
                else:
                    rows, length, origin, stride = count, deep, n0 * depth + k0, depth
                for r in range(rows // across):
                    start, runs = origin + r * across * stride, length // run
                    _unpack(text, tiling_text, block + 4 * r * pitch, arrays, start, runs, stride)
                    # Only float weights can end within a vector.
                    for c in range(runs * run, length if is_float else 0):
                        for half in range(across):
                            value = read(dtype, weight, start + half * stride + c)
                            at = r * pitch * per_unit + c * across + half
                            write(unit_dtype, block, at, value)
                # Each tile fetches its share of a later block's rows. After the task's last
                # outputs come its first again, further along the depth.
                later = n0 + _TILES_AHEAD * tile
                wraps = later >= stop
                share, ahead = tile, (later - wraps * per_task) * depth + k0 + wraps * block_depth
                if transposed:
                    share, ahead = -(-rows // -(-count // tile)), origin + block_depth * stride
                for p in range(panels):
                    xs = x + 4 * lanes * (p * x_width + k0 // per_unit)
                    for n in range(0, count, tile):
                        _add_tile(
                            text,
                            tiling_text,
                            out + 4 * lanes * (p * out_width + n0 + n),
                            xs,
                            block + 4 * n * (1 if transposed else pitch),
                            deep // per_unit,
                            k0,
                            arrays,
                            (ahead + n // tile * share * stride, stride, 0 if p else share),
                        )
        for n in range(first, stop if bias else 0):
            value = read(bias_dtype, bias, n)
            for p in range(panels):
                sums = out + 4 * lanes * (p * out_width + n)
                for lane in range(lanes):
                    write(FLOAT32, sums, lane, read(FLOAT32, sums, lane) + value)

    return compiled(panel, (format, tiling))
