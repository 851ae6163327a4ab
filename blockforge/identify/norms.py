"""Which norm, if any, turns some rows into others."""

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockforge.backend import mx
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.nn.norm import Norm
from blockforge.spec import NormSpec

Rows = NDArray[np.float64]
TOLERANCE = 1e-5


class FoundNorm(NamedTuple):
    spec: NormSpec
    names: dict[str, str]  # the module's parameters that are its `weight` and its `bias`
    module: Norm  # with the values that those have in the trials
    gain: float  # what its result is multiplied by

    def __call__(self, x: Rows) -> Rows:
        return as_float64(self.module(mx.array(x.astype(np.float32))))

    def magnified(self, factor: float) -> "FoundNorm":
        """With its weight and bias so many times as large."""
        arrays = self.module.parameters()
        module = copy.copy(self.module)
        module.update({key: factor * array for key, array in arrays.items()})
        return self._replace(module=module)

    def vectors(self) -> dict[str, mx.array]:
        """Its weight and bias, under the module's own names."""
        return {name: self.module[key] for key, name in self.names.items()}

    def tensors(self, path: str) -> dict[str, StoredTensor]:
        return {f"{path}.{key}": StoredTensor((name,)) for key, name in self.names.items()}


def as_float64(array: mx.array) -> Rows:
    return np.asarray(array.astype(mx.float32), np.float64)


def rows_agree(ours: Rows, theirs: Rows, tolerance: float = TOLERANCE) -> bool:
    """Whether each row is the same, relative to its largest value."""
    sizes = np.abs(theirs).max(axis=-1, keepdims=True)
    return ours.shape == theirs.shape and bool((np.abs(ours - theirs) <= tolerance * sizes).all())


def shortest(number: float, fits: Callable[[float], bool]) -> float | None:
    """The number with the fewest digits that fits: people write 0.5, and we measure 0.4999999."""
    rounded = dict.fromkeys(float(f"{number:.{digits}g}") for digits in range(1, 9))
    return next(filter(fits, rounded), None) if np.isfinite(number) else None


def find_norm(
    x: Rows, y: Rows, vectors: Mapping[str, mx.array], may_have_gain: bool = False
) -> FoundNorm | None:
    """The norm that gives y from x, with any of these vectors as its weight and bias.

    The rows must range from tiny to huge, and the last one be the largest.
    """
    if x.shape != y.shape:
        return None
    with np.errstate(all="ignore"):
        for fields, names in _forms(vectors):
            found = _fitted(x, y, fields, names, vectors)
            if found and (may_have_gain or found.gain == 1):
                return found
    return None


def _forms(vectors: Mapping[str, mx.array]) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    for count, kind in product(range(3), ("rms", "layer")):
        for names, offset in product(permutations(vectors, count), (0, 1) if count else (0,)):
            fields = {"type": kind, "affine": count > 0, "bias": count > 1, "offset": offset}
            yield fields, dict(zip(("weight", "bias"), names, strict=False))


def _fitted(
    x: Rows, y: Rows, fields: dict[str, Any], names: dict[str, str], vectors: Mapping[str, mx.array]
) -> FoundNorm | None:
    arrays = {key: vectors[name] for key, name in names.items()}
    weight = as_float64(arrays["weight"]) + fields["offset"] if arrays else 1.0
    bias = as_float64(arrays["bias"]) if "bias" in arrays else 0.0

    def centred(rows: Rows) -> tuple[Rows, Rows]:
        rows = rows - rows.mean(axis=-1, keepdims=True) if fields["type"] == "layer" else rows
        return rows, np.square(rows).mean(axis=-1, keepdims=True)

    # In the largest row, eps counts for nothing.
    top, variance = centred(x[-1:])
    unit = top / np.sqrt(variance) * weight + bias
    measured = float((y[-1] * unit).sum() / (unit * unit).sum())
    gain = shortest(measured, lambda gain: rows_agree(gain * unit, y[-1:], TOLERANCE / 3))
    if not gain:
        return None
    # A row's result falls short by sqrt(variance / (variance + eps)), best seen near a half.
    rows, variances = centred(x)
    normed = (y / gain - bias) / weight
    shares = (normed * rows).mean(axis=-1) / np.sqrt(variances[:, 0])
    row = np.argmin(np.nan_to_num(np.abs(shares - 0.5), nan=np.inf))

    def with_eps(eps: float) -> FoundNorm:
        module = Norm(spec := NormSpec.checked(fields | {"eps": eps}), x.shape[-1])
        module.update(arrays)
        return FoundNorm(spec, names, module, gain)

    def fits(eps: float) -> bool:
        return 0 < eps < 1e38 and rows_agree(gain * with_eps(eps)(x), y)

    eps = shortest(float(variances[row, 0] * (shares[row] ** -2 - 1)), fits)
    return None if eps is None else with_eps(eps)
