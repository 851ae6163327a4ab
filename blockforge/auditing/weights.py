"""A weight that may be packed, and whether two are equal but for rounding."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, prod, sqrt
from typing import NamedTuple, Self

import numpy as np

from blockforge.backend import mx
from blockforge.spec import Packing
from blockforge.verification.capture import Floats

_CHUNK_WEIGHTS = 2**20
_ROUNDINGS = {mx.bfloat16: 2**-8, mx.float16: 2**-11}
_FLOAT32_ROUNDING = 2**-23
# Other quantizers and devices round a little differently, and one row varies more than all do.
_SLACK, _SLACK_OF_ROW = 1.5, 2.0
_MOST_GAIN_FROM_ROUNDING = 0.02


class HeldWeight(NamedTuple):
    """A vector, a matrix or a stack of them, in the dtype or packing that a model holds it in."""

    arrays: tuple[mx.array, ...]  # the values or, with a packing, the codes, scales and any biases
    packing: Packing | None = None

    @classmethod
    def of(cls, layer: Mapping[str, mx.array], packing: Packing | None) -> Self:
        names = ("weight", "scales", "biases") if packing else ("weight",)
        return cls(tuple(layer[name] for name in names if name in layer), packing)

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, width = self.arrays[0].shape
        return (*rows, width * 32 // self.packing.bits if self.packing else width)

    def rows(self, index: int | slice | mx.array) -> Self:
        """A part, along the first axis."""
        return self._replace(arrays=tuple(array[index] for array in self.arrays))

    def unpacked(self) -> mx.array:
        return _unpacked(self.arrays, self.packing) if self.packing else self.arrays[0]


class Gap(NamedTuple):
    """How far the port's weight is from upstream's, relative to the size of upstream's."""

    size: float
    rounding: float  # the size that the two precisions explain
    gain: float | None  # the port's is upstream's times this, if that is all


def gap_between(port: HeldWeight, upstream: HeldWeight) -> Gap | None:
    """None if two vectors or matrices of one shape differ by no more than their rounding.

    That is measured, by rounding each in the way that the other is stored.
    """
    if port.packing == upstream.packing and all(map(mx.array_equal, port.arrays, upstream.arrays)):
        return None
    with np.errstate(all="ignore"):
        parts = [_row_sums(*pair) for pair in zip(_chunks(port), _chunks(upstream), strict=True)]
        squares, errors, noises, overlaps, drifts = np.concatenate(parts, 1, dtype=np.float64)
        total = squares.sum() or 1.0
        size, rounding = sqrt(errors.sum() / total), sqrt(noises.sum() / total)
        if not np.isfinite(size):
            return Gap(inf, rounding, None)
        # Noise averages out over a whole tensor, so a common factor shows far below its level.
        chance = 5 * rounding / sqrt(squares.size * port.shape[-1]) * _peak(squares)
        allowed = chance + min(rounding**2, _MOST_GAIN_FROM_ROUNDING) + _scale_rounding(port)
        drift = drifts.sum() / total
        if (
            size <= _SLACK * rounding
            and (errors <= _SLACK_OF_ROW**2 * (noises + noises.mean())).all()
            and abs(drift) <= allowed + 2 * _FLOAT32_ROUNDING
        ):
            return None
        excess = float(overlaps.sum() / total)
        gain = (1 + excess) / (1 + excess - drift)  # rounding alone has a small gain too
        rest = sqrt(max(size**2 - excess**2, 0))
        is_scaled = squares.any() and rest <= _SLACK * abs(gain) * rounding + 1e-3 * size
        return Gap(size, rounding, float(gain) if is_scaled else None)


def _peak(squares: Floats) -> float:
    """How much the largest row stands out, as a few rows average out less than all."""
    return sqrt(squares.max() / squares.mean()) if squares.any() else 1.0


def _chunks(weight: HeldWeight) -> Iterator[HeldWeight]:
    if len(weight.shape) == 1:
        weight = HeldWeight((weight.arrays[0][None],))
    step = max(1, _CHUNK_WEIGHTS // prod(weight.shape[1:]))
    for start in range(0, weight.shape[0], step):
        yield weight.rows(slice(start, start + step))


def _row_sums(port: HeldWeight, upstream: HeldWeight) -> Floats:
    ours, theirs = (one.unpacked().astype(mx.float32) for one in (port, upstream))
    noise = np.asarray(_rounded_like(port, theirs) - theirs)
    other_noise = np.asarray(_rounded_like(upstream, ours) - ours)
    exact, error = np.asarray(theirs), np.asarray(ours - theirs)
    floor = _FLOAT32_ROUNDING + 2 * (_scale_rounding(port) + _scale_rounding(upstream))
    squares = np.vecdot(exact, exact)
    noises = np.vecdot(noise, noise) + np.vecdot(other_noise, other_noise) + floor**2 * squares
    drifts = np.vecdot(error - noise + other_noise, exact)
    noises[~np.isfinite(noises)] = 0  # or a cast that overflows would excuse anything
    return np.stack([squares, np.vecdot(error, error), noises, np.vecdot(error, exact), drifts])


def _rounded_like(stored: HeldWeight, values: mx.array) -> mx.array:
    if stored.packing:
        return _unpacked(mx.quantize(values, *stored.packing), stored.packing)
    for dtype in _narrow_holders(stored.arrays[0]):
        values = values.astype(dtype).astype(mx.float32)
    return values


def _scale_rounding(weight: HeldWeight) -> float:
    """The rounding of an affine packing's scales, and of the floats that were packed."""
    if not weight.packing:
        return 0
    if weight.packing.mode != "affine":
        return _ROUNDINGS[mx.bfloat16]  # nothing shows what the floats were
    return max((_ROUNDINGS[dtype] for dtype in _narrow_holders(weight.arrays[1])), default=0)


def _narrow_holders(array: mx.array) -> list[mx.Dtype]:
    """The 16-bit dtypes that an array has been through, whatever its dtype is now."""
    return [
        dtype
        for dtype in _ROUNDINGS
        if array.dtype == dtype or mx.array_equal(array.astype(dtype).astype(array.dtype), array)
    ]


def _unpacked(arrays: Sequence[mx.array], packing: Packing) -> mx.array:
    codes, scales, *rest = (a.astype(mx.float32) if a.dtype in _ROUNDINGS else a for a in arrays)
    biases = rest[0] if rest else None
    return mx.dequantize(codes, scales, biases, **packing._asdict(), dtype=mx.float32)
