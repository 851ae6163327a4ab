"""How weights are stored, and the instructions that turn each kind into float32.

A new packing is a case in `_codes`, `_scales` and `Stored.in_planes`. Both matmuls then read it.
"""

import json
from typing import Any, NamedTuple, Self

from llvmlite import ir
from numba import types

from blockforge.cpu.kernels.compiler import WIDTH
from blockforge.cpu.kernels.vectors import (
    BFLOAT16,
    F32,
    FLOAT32,
    FLOATS,
    I8,
    I16,
    I32,
    INT,
    INTS,
    add_product,
    like,
    load_floats,
    load_from,
    moved,
    spread,
)

ARRAYS = types.UniTuple(INT, 3)  # the addresses of the weights, the scales and the offsets

_SHORTS = ir.VectorType(I16, WIDTH)
# The exponent bits of a code, in the modes whose codes are small floats.
_EXPONENT_BITS = {"mxfp4": 2, "nvfp4": 2, "mxfp8": 4}


class Format(NamedTuple):
    """`dtype` is that of float weights, or of affine scales. The other modes' scales are bytes."""

    dtype: int
    bits: int = 0
    group_size: int = 0
    mode: str = "affine"

    @property
    def scale_bytes(self) -> int:
        return 1 if self.mode != "affine" else 4 if self.dtype == FLOAT32 else 2

    @property
    def weight_bits(self) -> int:
        return self.bits or 8 * self.scale_bytes

    @property
    def planes(self) -> int:
        """How many codes one lane's word holds, or 0 if they don't fill one evenly."""
        word = 32 if self.mode == "affine" else 16
        return word // self.bits if self.bits in (1, 2, 4, 8) else 0

    @property
    def factor(self) -> float:
        """How many times too small a small float comes out, when read as a float16."""
        return 2.0 ** (16 - 2 ** (_EXPONENT_BITS[self.mode] - 1)) if self.mode != "affine" else 1


class Stored(NamedTuple):
    """A matrix, inside an instruction: its format, and the addresses of its arrays."""

    format: Format
    weight: Any
    scales: Any
    offsets: Any

    @classmethod
    def of(cls, format_as_json: str, arrays: list[Any]) -> Self:
        return cls(Format(*json.loads(format_as_json)), *arrays)

    def address(self, b: Any, index: Any) -> Any:
        eights = b.udiv(index, index.type(8)) if self.format.bits else index
        return b.add(
            self.weight, b.mul(eights, index.type(self.format.bits or self.format.scale_bytes))
        )

    def in_order(self, b: Any, index: Any, count: int = WIDTH) -> list[Any]:
        """Consecutive weights, as vectors. More than one vector's must lie in one group."""
        format = self.format
        first = self.address(b, index)
        addresses = [moved(b, first, at * format.weight_bits // 8) for at in range(0, count, WIDTH)]
        if not format.bits:
            return [load_floats(b, at, format.dtype) for at in addresses]
        scales, offsets = self.scales_for(b, index, 1)
        scales = b.fmul(scales, FLOATS(format.factor))
        return [add_product(b, offsets, _codes(b, format, at), scales) for at in addresses]

    def in_planes(self, b: Any, index: Any) -> list[Any]:
        """The codes of WIDTH words, as one vector for each place in a word.

        That needs no shuffling. An affine code is not even shifted: unless it is the last, it
        comes `2 ** (bits * place)` times too large.
        """
        format, address = self.format, self.address(b, index)
        bits, places = format.bits, range(format.planes)
        if format.mode != "affine":
            words = load_from(b, address, _SHORTS)
            tops = (b.shl(words, _SHORTS(16 - bits * (place + 1))) for place in places)
            return [_small_floats(b, top, bits, _EXPONENT_BITS[format.mode]) for top in tops]
        words = load_from(b, address, INTS)
        codes = [b.and_(words, INTS(2**bits - 1 << bits * place)) for place in places[:-1]]
        return [b.sitofp(one, FLOATS) for one in (*codes, b.lshr(words, INTS(32 - bits)))]

    def scales_for(self, b: Any, index: Any, per_lane: int) -> tuple[Any, Any]:
        """Each lane's scale and any offset, where a lane covers `per_lane` weights."""
        format = self.format
        count = max(WIDTH * per_lane // format.group_size, 1)
        first = b.mul(b.udiv(index, index.type(format.group_size)), index.type(format.scale_bytes))
        scales = _scales(b, format, b.add(self.scales, first), count)
        is_affine = format.mode == "affine"
        return scales, _scales(b, format, b.add(self.offsets, first), count) if is_affine else None


def _codes(b: Any, format: Format, address: Any) -> Any:
    """WIDTH consecutive codes, which are packed from the low bit up."""
    bits = format.bits
    if format.mode != "affine":
        stored = load_from(b, address, ir.VectorType(I8, WIDTH * bits // 8))
        shifts = _SHORTS([2 ** (16 - bits - lane * bits % 8) for lane in range(WIDTH)])
        tops = b.mul(b.zext(spread(b, stored), _SHORTS), shifts)
        return _small_floats(b, tops, bits, _EXPONENT_BITS[format.mode])
    if bits == 8:
        return b.sitofp(b.zext(load_from(b, address, ir.VectorType(I8, WIDTH)), INTS), FLOATS)
    # Eight codes fill `bits` bytes. Each lane shifts its own out of a copy of them.
    words = _words(b, address, WIDTH * bits // 8, bits, ir.IntType(32 if bits <= 4 else 64))
    codes = b.lshr(words, words.type([lane % 8 * bits for lane in range(WIDTH)]))
    return b.sitofp(b.and_(b.trunc(codes, INTS), INTS(2**bits - 1)), FLOATS)


def _scales(b: Any, format: Format, address: Any, count: int) -> Any:
    """`count` scales in float32, each in an equal run of lanes."""
    if format.mode == "affine" and format.dtype != BFLOAT16:
        return spread(b, load_floats(b, address, format.dtype, count))
    if format.mode == "nvfp4":  # E4M3
        stored = load_from(b, address, ir.VectorType(I8, count))
        tops = b.shl(b.zext(stored, like(stored, I16)), like(stored, I16)(8))
        return spread(b, b.fmul(_small_floats(b, tops, 8, 4), like(stored, F32)(2.0**8)))
    # A bfloat16 is the top of a float32, and the other modes' scale is its exponent.
    bits = 8 * format.scale_bytes
    words = _words(b, address, count * format.scale_bytes, min(count * format.scale_bytes, 4), I32)
    shifts = [32 - bits - lane * count // WIDTH * bits % 32 for lane in range(WIDTH)]
    tops = b.and_(b.shl(words, INTS(shifts)), INTS(2**bits - 1 << 32 - bits))
    return b.bitcast(tops if format.mode == "affine" else b.lshr(tops, INTS(1)), FLOATS)


def _words(b: Any, address: Any, size: int, word_size: int, word: Any) -> Any:
    """`size` bytes as words of `word_size` bytes, each in an equal run of lanes."""
    words = ir.VectorType(word, size // word_size)(None)
    for index in range(size // word_size):
        stored = load_from(b, moved(b, address, index * word_size), ir.IntType(8 * word_size))
        words = b.insert_element(words, b.zext(stored, word), I32(index))
    return spread(b, words)


def _small_floats(b: Any, tops: Any, bits: int, exponent_bits: int) -> Any:
    """The small floats in the top bits of 16, divided by `Format.factor`.

    With its exponent at the low end of a float16's, even a subnormal one converts rightly.
    """
    gap = 5 - exponent_bits
    mask = 0x8000 | 2 ** (bits - 1) - 1 << 16 - bits - gap
    halves = b.and_(b.ashr(tops, tops.type(gap)), tops.type(mask))
    return b.fpext(b.bitcast(halves, like(tops, ir.HalfType())), like(tops, F32))
