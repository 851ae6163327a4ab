"""GGUF's blocks as float32, with the very values that `gguf.dequantize` gives.

It takes up to two seconds over a LLaMA-7B FFN, so the types that a block always holds as floats
are decoded here, with gguf's own tables.
"""

from functools import cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from blockforge.formats.gguf.packed import Array, BlockDecoder, codes_in, float16_at

# For each byte, the signs of eight values. The types that store seven signs imply the eighth.
_SIGNS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, -1, 1).astype(np.float32)
_SEVEN_SIGNS = _SIGNS[np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)]
_IQ4_VALUES = np.array(quants.IQ4_NL.kvalues, np.float32)


def to_floats(blocks: Array, kind: Type) -> Array:
    if kind in _DECODERS:
        return _DECODERS[kind](blocks)
    return quants.dequantize(blocks.reshape(-1), kind)


@cache
def _grid(kind: Type) -> Array:
    quant: Any = getattr(quants, kind.name)
    quant.init_grid()
    return np.array(quant.grid.reshape(quant.grid_shape))


def _scaled(codes: Array, scales: Array) -> Array:
    """A row for each scale."""
    values = codes.astype(np.float32, copy=False).reshape(scales.size, -1)
    values *= scales.reshape(-1, 1)
    return values


def _on_grid(kind: Type, points: Array, signs: Array, scales: Array) -> Array:
    values = _grid(kind).take(points, axis=0)
    values *= signs.reshape(values.shape)
    return _scaled(values, scales)


def _fields(packed: Array, bits: int, count: int) -> Array:
    """The lowest `count` fields of each number, each of so many bits, in a row for each block."""
    shifts = np.arange(0, bits * count, bits, dtype=packed.dtype)
    return np.asarray(packed[..., None] >> shifts & (1 << bits) - 1).reshape(len(packed), -1)


def _odd_multiples(blocks: Array, numbers: Array, unit: float) -> Array:
    return np.asarray(float16_at(blocks, 0) * (2 * numbers + 1).astype(np.float32) * unit)


def _with_signs_and_scale(blocks: Array, words: Array, unit: float) -> tuple[Array, Array]:
    """Each word has four times seven signs, and then the scale of those 32 values."""
    signs = _SEVEN_SIGNS.take(_fields(words, 7, 4), axis=0)
    return signs, _odd_multiples(blocks, words >> 28, unit)


def _q2_k(blocks: Array) -> Array:
    values = _scaled(
        codes_in(blocks[:, 16:80], 2, 32), float16_at(blocks, 80) * (blocks[:, :16] & 15)
    )
    values -= (float16_at(blocks, 82) * (blocks[:, :16] >> 4)).reshape(-1, 1)
    return values


def _q3_k(blocks: Array) -> Array:
    codes = codes_in(blocks[:, 32:96], 2, 32) | codes_in(blocks[:, :32], 1, 32) * 4
    scales = codes_in(blocks[:, 96:104], 4, 8) | codes_in(blocks[:, 104:108], 2, 4) * 16
    return _scaled(codes.view(np.int8) - 4, float16_at(blocks, 108) * (scales.view(np.int8) - 32))


def _q6_k(blocks: Array) -> Array:
    codes = codes_in(blocks[:, :128], 4, 64) | codes_in(blocks[:, 128:192], 2, 32) * 16
    scales = float16_at(blocks, 208) * blocks[:, 192:208].view(np.int8)
    return _scaled(codes.view(np.int8) - 32, scales)


@cache
def _iq1_grid() -> Array:
    """The grid shifted up, and then shifted down."""
    return np.concatenate([_grid(Type.IQ1_S) + sign * quants.IQ1_S.delta for sign in (1, -1)])


def _iq1_s(blocks: Array) -> Array:
    words = blocks[:, 34:].view("<u2")
    points = blocks[:, 2:34] | _fields(words, 3, 4) << 8 | (words >> 15 << 11).repeat(4, axis=1)
    return _scaled(_iq1_grid().take(points, axis=0), _odd_multiples(blocks, words >> 12 & 7, 1))


def _iq1_m(blocks: Array) -> Array:
    """The block's float16 scale is spread over the top bits of its last four words."""
    points = blocks[:, :32] | _fields(blocks[:, 32:48], 4, 2).astype(np.uint16) << 8
    words = blocks[:, 48:].view("<u2")
    scale = (words >> 12) @ np.array([[1], [16], [256], [4096]], np.uint16)
    scales = _odd_multiples(scale.view(np.uint8), _fields(words, 3, 4), 1)
    return _scaled(_iq1_grid().take(points, axis=0), scales)


def _iq2_xxs(blocks: Array) -> Array:
    groups = blocks[:, 2:].reshape(-1, 8, 8)
    words = groups[..., 4:].view("<u4")[..., 0]
    return _on_grid(Type.IQ2_XXS, groups[..., :4], *_with_signs_and_scale(blocks, words, 1 / 8))


def _iq3_xxs(blocks: Array) -> Array:
    words = blocks[:, 66:].view("<u4")
    return _on_grid(Type.IQ3_XXS, blocks[:, 2:66], *_with_signs_and_scale(blocks, words, 1 / 4))


def _iq2_xs(blocks: Array) -> Array:
    codes = blocks[:, 2:66].view("<u2")
    scales = _odd_multiples(blocks, _fields(blocks[:, 66:], 4, 2), 1 / 8)
    return _on_grid(Type.IQ2_XS, codes & 511, _SEVEN_SIGNS.take(codes >> 9, axis=0), scales)


def _iq2_s(blocks: Array) -> Array:
    points = blocks[:, 2:34] | _fields(blocks[:, 66:74], 2, 4).astype(np.uint16) << 8
    scales = _odd_multiples(blocks, _fields(blocks[:, 74:], 4, 2), 1 / 8)
    return _on_grid(Type.IQ2_S, points, _SIGNS.take(blocks[:, 34:66], axis=0), scales)


def _iq3_s(blocks: Array) -> Array:
    points = blocks[:, 2:66] | _fields(blocks[:, 66:74], 1, 8).astype(np.uint16) << 8
    scales = _odd_multiples(blocks, _fields(blocks[:, 106:], 4, 2), 1)
    return _on_grid(Type.IQ3_S, points, _SIGNS.take(blocks[:, 74:106], axis=0), scales)


def _iq4_nl(blocks: Array) -> Array:
    return _scaled(_IQ4_VALUES.take(codes_in(blocks[:, 2:], 4, 16)), float16_at(blocks, 0))


def _iq4_xs(blocks: Array) -> Array:
    six_bits = _fields(blocks[:, 4:8], 4, 2) | _fields(blocks[:, 2:4], 2, 4) << 4
    scales = float16_at(blocks, 0) * (six_bits.astype(np.float32) - 32)
    return _scaled(_IQ4_VALUES.take(codes_in(blocks[:, 8:], 4, 16)), scales)


def _q1_0(blocks: Array) -> Array:
    """gguf has no decoder for this one. A set bit is the scale, and a clear one its negative."""
    return _scaled(_SIGNS.take(blocks[:, 2:], axis=0), -float16_at(blocks, 0))


_DECODERS: dict[Type, BlockDecoder] = {
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q6_K: _q6_k,
    Type.IQ1_S: _iq1_s,
    Type.IQ1_M: _iq1_m,
    Type.IQ2_XXS: _iq2_xxs,
    Type.IQ2_XS: _iq2_xs,
    Type.IQ2_S: _iq2_s,
    Type.IQ3_XXS: _iq3_xxs,
    Type.IQ3_S: _iq3_s,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.Q1_0: _q1_0,
}
