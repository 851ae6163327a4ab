"""Small samples of matrices, which stay alike through rounding, quantizing and transposing."""

from collections.abc import Iterable, Iterator

import numpy as np

from blockforge.auditing.weights import HeldWeight
from blockforge.backend import mx, nn
from blockforge.identify.mlx_subject import as_expert_linear, is_switch_layer
from blockforge.nn.layers import packing_of
from blockforge.spec import Packing
from blockforge.verification.capture import Floats

_SIDE = 48
# One-bit weights keep a cosine near 0.8. That of unrelated ones is about 1.4 / _SIDE.
ALIKE = 0.6


def fingerprints(weights: Iterable[HeldWeight]) -> Floats:
    """A unit vector for each matrix, or for the first of each stack."""
    found = [_fingerprint(weight) for weight in weights]
    return np.array(found, np.float32).reshape(len(found), _SIDE * _SIDE)


def likeness(upstream: Floats, port: Floats) -> float:
    """The sum of the cosines of upstream's matrices that the port has too, in any role."""
    cosines = (upstream @ port.T).max(axis=1, initial=0)
    return float(cosines[cosines > ALIKE].sum())


def weights_by_holder(model: nn.Module) -> Iterator[tuple[str, HeldWeight]]:
    """Every matrix of a model, with the path of the module that holds it."""
    for path, found in model.named_modules():
        module = as_expert_linear(found) if is_switch_layer(found) else found
        if "scales" in module and all(getattr(module, name, None) for name in Packing._fields):
            yield path, HeldWeight.of(module, packing_of(module))
            continue
        for array in module.values():
            if isinstance(array, mx.array) and array.size and array.squeeze().ndim > 1:
                yield path, HeldWeight((array.squeeze(),))


def _fingerprint(weight: HeldWeight) -> Floats:
    while len(weight.shape) > 2:
        weight = weight.rows(0)
    short = min(weight.shape)
    rows, columns = (_spread(min(size, max(short, _SIDE))) for size in weight.shape)
    sample = np.asarray(weight.rows(rows).unpacked()[:, columns].astype(mx.float32), np.float64)
    sample = np.nan_to_num(sample, posinf=0, neginf=0)
    sample -= sample.mean()  # or any two matrices of positive numbers would be alike
    sample = np.pad(sample, [(0, _SIDE - size) for size in sample.shape])
    sample = (sample + sample.T).ravel()  # the same for a transposed matrix
    unit: Floats = (sample / (np.linalg.norm(sample) or 1)).astype(np.float32)
    return unit


def _spread(size: int) -> mx.array:
    return mx.array(np.linspace(0, size - 1, min(size, _SIDE)).astype(np.int32))
