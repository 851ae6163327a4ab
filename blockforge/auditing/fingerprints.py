"""Small samples of matrices, which stay alike through rounding, quantizing and transposing."""

from collections.abc import Iterable, Iterator

import numpy as np

from blockforge.auditing.weights import Weight
from blockforge.backend import mx, nn
from blockforge.nn.layers import packing_of
from blockforge.verification.capture import Floats

_SIDE = 48
# One-bit weights keep a cosine near 0.8. That of unrelated ones is about 1.4 / _SIDE.
ALIKE = 0.6


def fingerprints(weights: Iterable[Weight]) -> Floats:
    """A unit vector for each matrix, or for the first of each stack."""
    found = [_fingerprint(weight) for weight in weights if len(weight.shape) > 1]
    return np.array(found, np.float32).reshape(len(found), _SIDE * _SIDE)


def likeness(upstream: Floats, port: Floats) -> float:
    """The sum of the cosines of upstream's matrices that the port has too, in any role."""
    cosines = (upstream @ port.T).max(axis=1, initial=0)
    return float(cosines[cosines > ALIKE].sum())


def weights_by_holder(model: nn.Module) -> Iterator[tuple[str, Weight]]:
    """Every matrix of a model, with the path of the module that holds it."""
    for path, module in model.named_modules():
        if "scales" in module and all(hasattr(module, name) for name in ("bits", "mode")):
            yield path, Weight.of(module, packing_of(module))
            continue
        for array in module.values():
            if isinstance(array, mx.array) and array.size and array.squeeze().ndim > 1:
                yield path, Weight((array.squeeze(),))


def _fingerprint(weight: Weight) -> Floats:
    while len(weight.shape) > 2:
        weight = weight.rows(0)
    # The same rows as columns, so that adding the sample's transpose hides a transposition.
    side = min(weight.shape)
    chosen = mx.array(np.linspace(0, side - 1, min(side, _SIDE)).astype(np.int32))
    sample = np.asarray(weight.rows(chosen).unpacked()[:, chosen].astype(mx.float32), np.float64)
    sample = np.nan_to_num(sample, posinf=0, neginf=0)
    sample -= sample.mean()  # or any two matrices of positive numbers would be alike
    sample = np.pad(sample + sample.T, (0, _SIDE - len(sample))).ravel()
    unit: Floats = (sample / (np.linalg.norm(sample) or 1)).astype(np.float32)
    return unit
