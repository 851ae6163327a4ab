"""GGUF's blocks as float32, with the very values that `gguf.dequantize` gives.

For the types that look their values up in a table, it takes up to two seconds over a LLaMA-7B
FFN. Those are decoded here, from gguf's own tables.
"""

from functools import cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from blockforge.formats.gguf.packed import Array, Decoder, float16_at, nibbles

# For each byte, the signs of eight values. The types that store seven signs imply the eighth.
_SIGNS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, -1, 1).astype(np.float32)
_SEVEN_SIGNS = _SIGNS[np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)]
_IQ4_VALUES = np.array(quants.IQ4_NL.kvalues, np.float32)


def to_floats(blocks: Array, kind: Type) -> Array:
    """Raises NotImplementedError for a type that gguf cannot decode."""
    if kind in _DECODERS:
        return _DECODERS[kind](blocks)
    return quants.dequantize(blocks.reshape(-1), kind)


@cache
def _grid(kind: Type) -> Array:
    quant: Any = getattr(quants, kind.name)
    quant.init_grid()
    return np.array(quant.grid.reshape(quant.grid_shape))


def _on_grid(kind: Type, points: Array, signs: Array, scales: Array) -> Array:
    values = _grid(kind).take(points, axis=0).reshape(scales.size, -1)
    values *= signs.reshape(values.shape)
    values *= scales.reshape(-1, 1)
    return values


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
    return np.asarray(float16_at(blocks, 0) * _IQ4_VALUES.take(nibbles(blocks[:, 2:], 16)))


def _iq4_xs(blocks: Array) -> Array:
    six_bits = _fields(blocks[:, 4:8], 4, 2) | _fields(blocks[:, 2:4], 2, 4) << 4
    scales = float16_at(blocks, 0) * (six_bits.astype(np.float32) - 32)
    values = _IQ4_VALUES.take(nibbles(blocks[:, 8:], 16))
    return np.asarray(scales.reshape(-1, 1) * values.reshape(-1, 32))


def _q1_0(blocks: Array) -> Array:
    """gguf has no decoder for this one. A set bit is the scale, and a clear one its negative."""
    return np.asarray(-float16_at(blocks, 0) * _SIGNS.take(blocks[:, 2:], axis=0).reshape(-1, 128))


_DECODERS: dict[Type, Decoder] = {
    Type.IQ2_XXS: _iq2_xxs,
    Type.IQ2_XS: _iq2_xs,
    Type.IQ2_S: _iq2_s,
    Type.IQ3_XXS: _iq3_xxs,
    Type.IQ3_S: _iq3_s,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.Q1_0: _q1_0,
}
