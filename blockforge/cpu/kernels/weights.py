"""How weights are stored, and the instructions that turn each kind into float32.

A new packing is a case in `_codes`, `_scales` and `Stored.in_planes`. Both matmuls then read it.
"""

import json
from math import gcd
from typing import Any, NamedTuple, Self

from llvmlite import ir
from numba import types

from blockforge.cpu.kernels.compiler import HALF_WIDTH, WIDTH
from blockforge.cpu.kernels.vectors import (
    BFLOAT16,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    INT,
    INTS,
    add_product,
    fenced,
    like,
    load_floats,
    load_from,
    look_up,
    moved,
    prefetch,
    size_of,
    spread,
)

ARRAYS = types.UniTuple(INT, 3)  # the addresses of the weights, the scales and the offsets

_WORDS = ir.VectorType(I32, HALF_WIDTH)
# Twice the value of each 4-bit float, which makes it a whole number.
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_FP4_FACTOR = 2.0**-25  # those numbers are read from the top byte of 32 bits
_FP8_FACTOR = 2.0**8  # an E4M3 is read as a float16


class Format(NamedTuple):
    """`dtype` is that of float weights, or of affine scales. The other modes' scales are bytes."""

    dtype: int
    bits: int = 0
    group_size: int = 0
    mode: str = "affine"

    @property
    def scale_bytes(self) -> int:
        return 1 if self.mode != "affine" else size_of(self.dtype)

    @property
    def weight_bits(self) -> int:
        return self.bits or 8 * self.scale_bytes

    @property
    def planes(self) -> int:
        """How many codes one lane's word holds, or 0 if they don't fill one evenly."""
        word = 16 if self.mode == "mxfp8" else 32
        return word // self.bits if self.bits in (1, 2, 4, 8) else 0

    @property
    def run(self) -> int:
        """The weights to read in order in one step, so that a group's scale is read once."""
        return max(self.group_size, WIDTH)

    @property
    def factor(self) -> float:
        """What a code has to be multiplied by, beside its scale."""
        return 1 if self.mode == "affine" else _FP8_FACTOR if self.bits == 8 else _FP4_FACTOR


class Stored(NamedTuple):
    """A place in a matrix, inside an instruction: the format, and the addresses in each array."""

    format: Format
    weight: Any
    scales: Any
    offsets: Any

    @classmethod
    def of(cls, format_as_json: str, arrays: list[Any]) -> Self:
        return cls(Format(*json.loads(format_as_json)), *arrays)

    def after(self, b: Any, count: Any, unit: int) -> Self:
        """The place `count * unit` weights on. With a large unit, a loop needs no divisions.

        From within a group, it finds the right scale only after whole groups, or in the same one.
        """
        format = self.format

        def of_every(weights: int, size: int) -> Any:
            common = gcd(unit, weights)
            whole = b.mul(count, count.type(unit // common))
            return b.mul(b.udiv(whole, count.type(weights // common)), count.type(size))

        step = of_every(8, format.bits) if format.bits else of_every(1, format.scale_bytes)
        groups = of_every(format.group_size or 1, format.scale_bytes)
        return self._replace(
            weight=b.add(self.weight, step),
            scales=b.add(self.scales, groups),
            offsets=b.add(self.offsets, groups),
        )

    def in_order(self, b: Any, skipped: int = 0) -> Any:
        """A vector of consecutive weights. Any that are skipped must lie in the same group."""
        format, address = self.format, self._address(b, skipped)
        if not format.bits:
            return load_floats(b, address, format.dtype)
        scales = b.fmul(self.scales_for(b, 1, WIDTH), FLOATS(format.factor))
        offsets = self.offsets_for(b, 1, WIDTH) if format.mode == "affine" else None
        return add_product(b, offsets, _codes(b, format, address), scales)

    def in_planes(self, b: Any, skipped: int) -> list[Any]:
        """The codes of HALF_WIDTH words, as one vector for each place in a word.

        That needs little shuffling. An affine code is not even shifted: unless it is the last, it
        comes `2 ** (bits * place)` times too large.
        """
        bits, places = self.format.bits, range(self.format.planes)
        if self.format.mode == "mxfp8":
            pairs = load_from(b, self._address(b, skipped), ir.VectorType(I16, HALF_WIDTH))
            return [_fp8(b, b.shl(pairs, pairs.type(8))), _fp8(b, pairs)]
        words = load_from(b, self._address(b, skipped), _WORDS)
        if self.format.mode == "affine":
            codes = [b.and_(words, _WORDS(2**bits - 1 << bits * place)) for place in places[:-1]]
            codes.append(b.lshr(words, _WORDS(32 - bits)))
        else:
            values = [_fp4(b, one) for one in (words, b.lshr(words, _WORDS(4)))]
            tops = (b.shl(values[place % 2], _WORDS(24 - place // 2 * 8)) for place in places)
            codes = [b.and_(top, _WORDS(0xFF << 24)) for top in tops]
        return [b.sitofp(one, like(one, F32)) for one in codes]

    def scales_for(self, b: Any, per_lane: int, lanes: int) -> Any:
        """Each lane's scale, where a lane covers `per_lane` weights."""
        return _scales(b, self.format, self.scales, per_lane, lanes)

    def offsets_for(self, b: Any, per_lane: int, lanes: int) -> Any:
        return _scales(b, self.format, self.offsets, per_lane, lanes)

    def fetch(self, b: Any, count: int) -> None:
        """Ask memory for this many weights, and for their first scales."""
        for line in range(0, count * self.format.weight_bits // 8, 64):
            prefetch(b, moved(b, self.weight, line))
        if self.format.bits:
            prefetch(b, self.scales)
        if self.format.bits and self.format.mode == "affine":
            prefetch(b, self.offsets)

    def _address(self, b: Any, skipped: int) -> Any:
        return moved(b, self.weight, skipped * self.format.weight_bits // 8)


def _codes(b: Any, format: Format, address: Any) -> Any:
    """WIDTH consecutive codes, which are packed from the low bit up."""
    bits = format.bits
    if bits == 8:
        stored = load_from(b, address, ir.VectorType(I8, WIDTH))
        if format.mode == "affine":
            return b.sitofp(b.zext(stored, INTS), FLOATS)
        return _fp8(b, _in_top_bytes(b, stored))
    # Eight codes fill `bits` bytes. Each lane shifts its own out of a copy of them.
    word = ir.IntType(32 if bits <= 4 else 64)
    words = _words(b, address, WIDTH * bits // 8, bits, word)
    codes = b.lshr(words, words.type([lane % 8 * bits for lane in range(WIDTH)]))
    if format.mode != "affine":
        return b.sitofp(b.shl(_fp4(b, fenced(b, codes)), INTS(24)), FLOATS)
    return b.sitofp(b.and_(b.trunc(codes, INTS), INTS(2**bits - 1)), FLOATS)


def _scales(b: Any, format: Format, address: Any, per_lane: int, lanes: int) -> Any:
    count = max(lanes * per_lane // format.group_size, 1)
    if format.mode == "affine" and format.dtype != BFLOAT16:
        return spread(b, load_floats(b, address, format.dtype, count), lanes)
    if format.mode == "nvfp4":
        stored = load_from(b, address, ir.VectorType(I8, count))
        scales = b.fmul(_fp8(b, _in_top_bytes(b, stored)), like(stored, F32)(_FP8_FACTOR))
        return spread(b, scales, lanes)
    # A bfloat16 is the top of a float32, and the other modes' scale is its exponent.
    stored = load_from(b, address, ir.VectorType(ir.IntType(8 * format.scale_bytes), count))
    copies = fenced(b, spread(b, stored, lanes * 4 // format.scale_bytes))
    words = b.bitcast(copies, ir.VectorType(I32, lanes))
    if format.mode == "affine":
        return b.bitcast(b.and_(words, words.type(0xFFFF << 16)), like(words, F32))
    return b.bitcast(b.and_(b.lshr(words, words.type(1)), words.type(0xFF << 23)), like(words, F32))


def _words(b: Any, address: Any, size: int, word_size: int, word: Any) -> Any:
    """`size` bytes as words of `word_size` bytes, each in an equal run of lanes."""
    words = ir.VectorType(word, size // word_size)(None)
    for index in range(size // word_size):
        stored = load_from(b, moved(b, address, index * word_size), ir.IntType(8 * word_size))
        words = b.insert_element(words, b.zext(stored, word), I32(index))
    return spread(b, words)


def _fp4(b: Any, words: Any) -> Any:
    """Each byte replaced by twice the float in its low four bits."""
    as_bytes = b.bitcast(words, ir.VectorType(I8, 4 * words.type.count))
    return b.bitcast(look_up(b, _FP4, as_bytes), words.type)


def _in_top_bytes(b: Any, values: Any) -> Any:
    return b.shl(b.zext(values, like(values, I16)), like(values, I16)(8))


def _fp8(b: Any, tops: Any) -> Any:
    """The E4M3 floats in the top bytes of 16 bits, divided by `_FP8_FACTOR`.

    With its exponent at the low end of a float16's, even a subnormal one converts rightly.
    """
    halves = b.and_(b.ashr(tops, tops.type(1)), tops.type(0xBF80))
    return b.fpext(b.bitcast(halves, like(tops, ir.HalfType())), like(tops, F32))
