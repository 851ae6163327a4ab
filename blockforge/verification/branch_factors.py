"""Noticing a layer scale or a gate that was left out, whose values are nowhere to be read."""

from typing import NamedTuple

import numpy as np

from blockforge.verification.capture import Capture, Floats

_FEWEST_TOKENS = 4  # that share a factor. Fewer would fit one by chance
_LEAST_GAIN = 5  # how many times smaller the error must become


class BranchFactors(NamedTuple):
    """One number for each channel, by which the branch must be multiplied to match."""

    is_per_sample: bool
    typical: float
    error: float


def find_branch_factors(capture: Capture, output: Floats) -> BranchFactors | None:
    """For an output that is `x + branch`: one vector for all tokens, or else one a sample."""
    error = capture.token_errors(output).max()
    for groups in dict.fromkeys([1, capture.samples]):
        x, y, ours = (
            rows.astype(np.float64).reshape(groups, -1, rows.shape[-1])
            for rows in (capture.x, capture.y, output)
        )
        if len(np.unique(x[0], axis=0)) < _FEWEST_TOKENS:
            continue
        branch = ours - x
        weighted = branch / np.square(capture.scales, dtype=np.float64).reshape(*x.shape[:2], -1)
        with np.errstate(all="ignore"):
            factors = np.nan_to_num((weighted * (y - x)).sum(1) / (weighted * branch).sum(1))
            fitted = (x + factors[:, None] * branch).reshape(output.shape).astype(np.float32)
        left = float(capture.token_errors(fitted).max())
        if left <= min(capture.tolerance, error / _LEAST_GAIN):
            return BranchFactors(groups > 1, float(np.median(np.abs(factors))), left)
    return None
