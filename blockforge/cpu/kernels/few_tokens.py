"""`x @ weight.T + bias` for a few tokens, which are stored as rows of float32.

Each weight goes from memory straight into a sum. A task computes `per_task` of the outputs.
"""

import json
from collections.abc import Sequence
from functools import cache
from itertools import cycle, product
from typing import Any, NamedTuple, Self

from llvmlite import ir
from numba import types

from blockforge.cpu.kernels.compiler import HALF_WIDTH, WIDTH, compiled
from blockforge.cpu.kernels.planes import Arrangement
from blockforge.cpu.kernels.vectors import (
    CONSTANT,
    F32,
    FLOAT32,
    INT,
    add_product,
    halves_of,
    instruction,
    load_from,
    loop,
    moved,
    prefetch,
    read,
    scratch,
    smaller,
    store_to,
    total,
    write,
)
from blockforge.cpu.kernels.weights import ARRAYS, Format, Stored

_SUMS = ir.VectorType(F32, HALF_WIDTH)
_BYTES_AHEAD = 512
_THREE = types.UniTuple(INT, 3)


class DotTile(NamedTuple):
    """How many rows of weights meet how many tokens at a time. Their sums stay in registers."""

    rows: int
    tokens: int

    @classmethod
    def of(cls, tokens: int) -> Self:
        return cls(4, 1) if tokens == 1 else cls(2, 2) if tokens == 2 else cls(2, 4)


class _Products:
    """Writes the loops of one tile. The sums are listed token by token, and within that by row."""

    def __init__(self, b: Any, rows: list[Stored]) -> None:
        self.b, self.rows, self.format = b, rows, rows[0].format

    def in_planes(self, tokens: list[Any], stretches: Any, sums: list[Any]) -> list[Any]:
        """Whole stretches of arranged tokens."""
        b, format, arrangement = self.b, self.format, Arrangement.of(self.format)
        assert arrangement
        step, stretch = arrangement

        def add_stretch(index: Any, sums: list[Any]) -> list[Any]:
            rows = [row.after(b, index, stretch) for row in self.rows]
            xs = self._after(tokens, index, arrangement.floats(stretch))
            if format.mode == "affine":
                offsets = [row.offsets_for(b, stretch // HALF_WIDTH, HALF_WIDTH) for row in rows]
                sums = self._add(sums, offsets, xs, stretch)

            def add_step(index: Any, sums: list[Any]) -> list[Any]:
                places = [row.after(b, index, step) for row in rows]
                return self._add_planes(sums, places, self._after(xs, index, step), step)

            return loop(b, index.type(stretch // step), add_step, sums)

        sums = loop(b, stretches, add_stretch, sums)
        return [b.fmul(one, _SUMS(format.factor)) for one in sums]

    def in_order(self, tokens: list[Any], start: Any, stop: Any, sums: list[Any]) -> list[Any]:
        """Whole runs of the tokens as they lie, from `start` to `stop` along the depth."""
        b, run = self.b, self.format.run

        def add_run(index: Any, sums: list[Any]) -> list[Any]:
            index = b.add(b.udiv(start, start.type(run)), index)
            rows = [row.after(b, index, run) for row in self.rows]
            xs = self._after(tokens, index, run)
            self._fetch_ahead(rows, run)
            for skipped in range(0, run, WIDTH):
                halves = zip(*(halves_of(b, row.in_order(b, skipped)) for row in rows), strict=True)
                for half, weights in enumerate(halves):
                    sums = self._add(sums, weights, xs, skipped + half * HALF_WIDTH)
            return sums

        return loop(b, b.udiv(b.sub(stop, start), stop.type(run)), add_run, sums)

    def _add_planes(
        self, sums: list[Any], rows: list[Stored], xs: list[Any], step: int
    ) -> list[Any]:
        """The scales multiply the codes or, with so few tokens that it is less work, their sums."""
        b, planes = self.b, self.format.planes
        self._fetch_ahead(rows, step)
        scales = [row.scales_for(b, planes, HALF_WIDTH) for row in rows]
        by_row = [
            [plane for at in range(0, step, planes * HALF_WIDTH) for plane in row.in_planes(b, at)]
            for row in rows
        ]
        parts: list[Any] = [None] * len(rows) * len(xs)
        for vector, codes in enumerate(zip(*by_row, strict=True)):
            if len(xs) > 2:
                sums = self._add(sums, list(map(b.fmul, codes, scales)), xs, vector * HALF_WIDTH)
            else:
                parts = self._add(parts, codes, xs, vector * HALF_WIDTH)
        if len(xs) > 2:
            return sums
        return [add_product(b, *terms) for terms in zip(sums, parts, cycle(scales))]

    def _add(self, sums: list[Any], weights: Sequence[Any], xs: list[Any], at: int) -> list[Any]:
        """Add the products of a vector from each row with one from each token, `at` floats on."""
        b = self.b
        pairs = product([load_from(b, moved(b, x, 4 * at), _SUMS) for x in xs], weights)
        return [add_product(b, old, *pair) for old, pair in zip(sums, pairs, strict=True)]

    def _after(self, xs: list[Any], count: Any, floats: int) -> list[Any]:
        return [self.b.add(x, self.b.mul(count, count.type(4 * floats))) for x in xs]

    def _fetch_ahead(self, rows: list[Stored], count: int) -> None:
        """The CPU's own prefetching stops at the end of each page."""
        for row, line in product(rows, range(0, count * self.format.weight_bits // 8, 64)):
            prefetch(self.b, moved(self.b, row.weight, _BYTES_AHEAD + line))


@instruction(types.void, CONSTANT, CONSTANT, INT, ARRAYS, INT, _THREE, _THREE, _THREE)
def _dot(
    b: Any,
    text: str,
    tile_text: str,
    results: Any,
    arrays: Any,
    depth: Any,
    rows: Any,
    in_order: Any,
    in_planes: Any,
) -> None:
    """The products of a tile's rows with its tokens, as far as whole vectors go.

    The rows, and the tokens in two arrangements, are each given as the first, the step to the next
    and their number. A tile that has room for more repeats the last.
    """
    stored, tile = Stored.of(text, arrays), DotTile(*json.loads(tile_text))

    def each(given: list[Any], room: int) -> list[Any]:
        first, step, count = given
        places = (smaller(b, count.type(index), moved(b, count, -1)) for index in range(1, room))
        return [first, *(b.add(first, b.mul(place, step)) for place in places)]

    products = _Products(b, [stored.after(b, at, 1) for at in each(rows, tile.rows)])
    done, sums = depth.type(0), [_SUMS(0.0)] * (tile.rows * tile.tokens)
    if arrangement := Arrangement.of(stored.format):
        stretches = b.udiv(depth, depth.type(arrangement.stretch))
        sums = products.in_planes(each(in_planes, tile.tokens), stretches, sums)
        done = b.mul(stretches, depth.type(arrangement.stretch))
    sums = products.in_order(each(in_order, tile.tokens), done, depth, sums)
    for index, one in enumerate(sums):
        store_to(b, moved(b, results, 4 * index), total(b, one))


@cache
def dot_kernel(format: Format, tile: DotTile) -> Any:
    text, tile_text, dtype = json.dumps(format), json.dumps(tile), format.dtype
    (rows, together), is_float = tile, not format.bits

    def dot(job: Any, task: int) -> None:
        x, x_width, tokens, out, out_width = job[0], job[1], job[2], job[3], job[4]
        weight, arrays, outputs, depth = job[5], (job[5], job[6], job[7]), job[8], job[9]
        bias, bias_dtype, per_task = job[10], job[11], job[12]
        arranged, arranged_width = job[13], job[14]
        results, start, stop = scratch(WIDTH), task * per_task, min((task + 1) * per_task, outputs)
        # A row from each part of the task, so that memory is read in a few unbroken streams.
        part = -(-(stop - start) // rows)
        for first_row in range(start, start + part):
            count = (stop - 1 - first_row) // part + 1
            for first in range(0, tokens, together):
                left = tokens - first
                _dot(
                    text,
                    tile_text,
                    results,
                    arrays,
                    depth,
                    (first_row * depth, part * depth, count),
                    (x + 4 * first * x_width, 4 * x_width, left),
                    (arranged + 4 * first * arranged_width, 4 * arranged_width, left),
                )
                for index in range(together * rows):
                    if index % rows >= count or index // rows >= left:
                        continue
                    n, token = first_row + index % rows * part, first + index // rows
                    value = read(FLOAT32, results, index)
                    # Only float weights can end within a vector.
                    for k in range(depth // WIDTH * WIDTH, depth if is_float else 0):
                        factor = read(FLOAT32, x, token * x_width + k)
                        value += read(dtype, weight, n * depth + k) * factor
                    if bias:
                        value += read(bias_dtype, bias, n)
                    write(FLOAT32, out, token * out_width + n, value)

    return compiled(dot, (format, tile))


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
