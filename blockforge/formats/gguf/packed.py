"""GGUF's blocks in MLX's packing, code for code, for the types whose codes fit it.

Each function takes blocks as rows of bytes. Where a block's fields lie is in llama.cpp's
ggml/src/ggml-common.h.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import Q4_K
from numpy.typing import NDArray

from blockforge.spec import Packing

Array = NDArray[Any]
BlockDecoder = Callable[[Array], Array]


class PackedType(NamedTuple):
    packing: Packing
    weight: BlockDecoder  # the bytes of MLX's words
    scales: BlockDecoder  # one for each group: float32, or the bytes of a mode that is not affine
    biases: BlockDecoder | None = None


def float16_at(blocks: Array, start: int) -> Array:
    """One field of each block, as a column of float32."""
    return blocks[:, start : start + 2].view("<f2").astype(np.float32)


def codes_in(packed: Array, bits: int, run: int) -> Array:
    """One byte for each code, in order. A run of bytes has codes in its lowest bits, then above."""
    runs = np.ascontiguousarray(packed).reshape(-1, run)
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.concatenate(fields, axis=1).reshape(len(packed), -1)


def _packed(codes: Array, bits: int) -> Array:
    """Codes of one byte each as one stream of bits, the first lowest. `codes` is overwritten."""
    words = codes.reshape(-1, 8).view("<u8")
    # Each step closes the gap within pairs of neighbours: of 1 code, then of 2, then of 4.
    for count, low in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
        later = words & ~np.uint64(low)
        words ^= later
        later >>= count * (8 - bits)
        words |= later
    return np.ascontiguousarray(words.view(np.uint8)[:, :bits].view(f"V{bits}")).view(np.uint8)


def _four_bits(start: int, run: int) -> BlockDecoder:
    def weight(blocks: Array) -> Array:
        pairs = codes_in(blocks[:, start:], 4, run).view("<u2")
        return np.asarray(pairs | pairs >> 4).astype(np.uint8)

    return weight


def _five_bits(blocks: Array) -> Array:
    """Q5_0 and Q5_1 end in 32 fifth bits, and then the other four of each code."""
    fifth = np.unpackbits(np.ascontiguousarray(blocks[:, -20:-16]), bitorder="little")
    return _packed(codes_in(blocks[:, -16:], 4, 16) | fifth.reshape(-1, 32) * 16, 5)


def _five_bits_k(blocks: Array) -> Array:
    return _packed(codes_in(blocks[:, 48:], 4, 32) | codes_in(blocks[:, 16:48], 1, 32) * 16, 5)


def _base_three(blocks: Array) -> Array:
    """TQ1_0's bytes are fractions of 256, whose digits in base 3 are the codes."""
    runs = ((blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4))
    rests = np.concatenate([run * 3**n for run, digits in runs for n in range(digits)], axis=1)
    return _packed((rests > 85).view(np.uint8) + (rests > 170), 2)


def _k_scales(blocks: Array) -> Array:
    return np.asarray(float16_at(blocks, 0) * Q4_K.get_scale_min(blocks[:, 4:16])[0])


def _k_biases(blocks: Array) -> Array:
    return np.asarray(-float16_at(blocks, 2) * Q4_K.get_scale_min(blocks[:, 4:16])[1])


def _field(start: int, times: int = 1) -> BlockDecoder:
    return lambda blocks: float16_at(blocks, start) * times


def _ternary(weight: BlockDecoder, scale_at: int) -> PackedType:
    def scales(blocks: Array) -> Array:
        return float16_at(blocks, scale_at).repeat(2)  # a block is two of MLX's largest groups

    return PackedType(_affine(2, 128), weight, scales, lambda blocks: -scales(blocks))


def _nvfp4_scales(blocks: Array) -> Array:
    """ggml ignores the sign, and takes the byte that stands for NaN as 0."""
    return np.where(blocks[:, :4] == 0x7F, 0, blocks[:, :4] & 0x7F)


def _affine(bits: int, group_size: int = 32) -> Packing:
    return Packing(group_size, bits, "affine")


PACKED_TYPES = {
    Type.Q4_0: PackedType(_affine(4), _four_bits(2, 16), _field(0), _field(0, -8)),
    Type.Q4_1: PackedType(_affine(4), _four_bits(4, 16), _field(0), _field(2)),
    Type.Q5_0: PackedType(_affine(5), _five_bits, _field(0), _field(0, -16)),
    Type.Q5_1: PackedType(_affine(5), _five_bits, _field(0), _field(2)),
    Type.Q8_0: PackedType(_affine(8), lambda b: b[:, 2:] ^ 0x80, _field(0), _field(0, -128)),
    Type.Q4_K: PackedType(_affine(4), _four_bits(16, 32), _k_scales, _k_biases),
    Type.Q5_K: PackedType(_affine(5), _five_bits_k, _k_scales, _k_biases),
    Type.Q1_0: PackedType(_affine(1, 128), lambda b: b[:, 2:].copy(), _field(0, 2), _field(0, -1)),
    Type.TQ1_0: _ternary(_base_three, 52),
    Type.TQ2_0: _ternary(lambda b: _packed(codes_in(b[:, :64], 2, 32), 2), 64),
    Type.MXFP4: PackedType(Packing(32, 4, "mxfp4"), _four_bits(1, 16), lambda b: b[:, 0].copy()),
    Type.NVFP4: PackedType(Packing(16, 4, "nvfp4"), _four_bits(4, 8), _nvfp4_scales),
}
