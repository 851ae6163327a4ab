"""Looking among a block's variants for those that fit a capture: on a few tokens, then on all."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from blockforge.spec import MoESpec, ResidualSpec
from blockforge.verification.capture import ENOUGH_VALUES, Capture, CaptureFit, Floats
from blockforge.verification.runner import VariantRunner
from blockforge.verification.variants import (
    ADDED_CLAMP,
    ADDED_SUM_EPS,
    RELU,
    RELU6,
    Variant,
    neighbours,
    short,
)

_PROBE_TOKENS = 8
_CONFIRMING_TOKENS = 128
_MOST_CONFIRMED = 6
# The search for two slips at once stops at this many weights passed through, within these counts.
_PAIR_WEIGHTS, _FEWEST_PAIRS, _MOST_PAIRS = 2**32, 40, 500
# The share of tokens that a tie in routing may excuse. A probe is chosen for its wrong ones.
MOST_TIED, _MOST_TIED_IN_PROBE = 0.25, 0.75
_FLOAT32_NOISE = 1e-6
_FEWEST_INEXACT = 12  # fewer values than this may round another way by chance
_NEWTON_STEPS = 8
_OTHER_SIZES = np.array([1e-4, 1e3])
_ADDED_LIMITS = ((ADDED_CLAMP,), (RELU6,))

Restate = Callable[..., Iterator[Variant]]


class Finding(NamedTuple):
    variant: Variant
    fit: CaptureFit


def clearly_better(
    fit: CaptureFit, than: CaptureFit, fewest_inexact: int = _FEWEST_INEXACT
) -> bool:
    """By more than rounding can explain.

    Under a tiny gate or layer scale, a slip changes only the last bit of some sums, and the right
    block gives nearly all of them exactly.
    """
    is_more_exact = than.inexact >= max(9 * fit.inexact, fewest_inexact)
    return is_more_exact or than.rms > max(3 * fit.rms, _FLOAT32_NOISE)


class Search:
    def __init__(self, runner: VariantRunner, capture: Capture, output: Floats) -> None:
        self._runner, self._capture = runner, capture
        self._probe = capture.sample(output, _PROBE_TOKENS)
        self._sample = capture.sample(output, _CONFIRMING_TOKENS)
        self._seen = {runner.base}
        self._base = self._finding(runner.base, self._probe)
        self._singles = sorted(self._probed(neighbours(runner.base)), key=_by_rms)

    def matches(self) -> list[Finding]:
        """The variants with the fewest changes that pass on the whole capture, best first."""
        rescaled = self._probed(self._rescaled(self._runner.base))
        if found := self._confirmed([*self._singles, *rescaled]):
            return found
        count = _PAIR_WEIGHTS // self._runner.base.spec.num_active_parameters
        for pair in self._probed(
            islice(self._pairs(), min(max(count, _FEWEST_PAIRS), _MOST_PAIRS))
        ):
            if pair.fit.error <= self._capture.tolerance:
                # Its siblings are the likeliest to fit as well, or better.
                first = next(one for one in self._singles if _leads_to(one.variant, pair.variant))
                if found := self._confirmed([pair, *self._probed(neighbours(first.variant))]):
                    return found
        return []

    def closest(self) -> Finding | None:
        """A variant that explains most of the error, though not all."""
        best = self._singles[0]
        if best.fit.rms > self._base.fit.rms / 2:
            return None
        return self._finding(best.variant, self._capture)

    def better(self) -> list[Finding]:
        """For a block that passes: the variants that fit clearly better still."""
        found = [one for one in self._singles if clearly_better(one.fit, self._base.fit, 1)]
        if not found or self._capture.y.size < ENOUGH_VALUES:
            return []
        base = self._finding(self._runner.base, self._capture)
        return [one for one in self._confirmed(found) if clearly_better(one.fit, base.fit)]

    def lookalikes(self) -> list[Variant]:
        """For a block that passes: the variants that compute something else, and pass as well."""
        sample, base = self._sample, self._finding(self._runner.base, self._sample)
        passing = (one.variant for one in self._singles if one.fit.error <= sample.tolerance)
        return [
            variant
            for variant, fit in (self._finding(one, sample) for one in passing)
            if fit.error <= sample.tolerance and not clearly_better(base.fit, fit)
            if variant.changes != (ADDED_SUM_EPS,)  # few captures show it, and few models have it
            and self._is_another_function(variant)
        ]

    def _is_another_function(self, variant: Variant) -> bool:
        """Whether the variant differs from the block on this input, or on a far smaller or larger.

        Only small inputs show a norm's eps, and only large ones a clamp. Under a tiny gate or layer
        scale, only the FFNs by themselves may show that they differ.
        """
        base, x = self._runner.base, self._probe.x
        # Most blocks have no clamp, and a pass need not remark on that every time.
        sizes = [1.0] if variant.changes in _ADDED_LIMITS else [1.0, *_OTHER_SIZES / _rms(x)]
        trials = [(size, [base, variant]) for size in sizes]
        if isinstance(base.spec, ResidualSpec):
            trials.append((1 / _rms(x), [one._replace(ffn_alone=True) for one in (base, variant)]))
        for size, pair in trials:
            scaled = self._probe._replace(x=x * np.float32(size))
            ours, theirs = (self._runner.run(one, scaled) for one in pair)
            if np.abs(ours - theirs).max() > _FLOAT32_NOISE * np.abs(ours).max():
                return True
        return False

    def _pairs(self) -> Iterator[Variant]:
        """Second changes, after the first ones that helped most."""
        for first, _ in self._singles:
            yield from self._rescaled(first)  # a wrong scale can make the right change look worst
        for first, _ in self._singles:
            yield from neighbours(first)

    def _probed(self, variants: Iterable[Variant]) -> Iterator[Finding]:
        for variant in variants:
            if (key := variant._replace(changes=())) not in self._seen:
                self._seen.add(key)
                yield self._finding(variant, self._probe)

    def _confirmed(self, findings: Iterable[Finding]) -> list[Finding]:
        """Of findings on the probe, the best ones that pass on the whole capture too."""
        best = self._best(findings)
        if len(best) > 1 and self._sample is not self._capture:
            best = self._best(self._finding(one.variant, self._sample) for one in best)
        best = best[:_MOST_CONFIRMED]
        best = self._best(self._finding(one.variant, self._capture) for one in best)
        # relu6 is rare, and it fits wherever relu does until a hidden value passes 6.
        texts = {str(one.variant) for one in best}
        return [
            one
            for one in best
            if RELU6 not in (text := str(one.variant)) or text.replace(RELU6, RELU) not in texts
        ]

    def _best(self, findings: Iterable[Finding]) -> list[Finding]:
        tolerance = self._capture.tolerance
        passing = sorted((one for one in findings if one.fit.error <= tolerance), key=_by_rms)
        return [one for one in passing if not clearly_better(passing[0].fit, one.fit)]

    def _finding(self, variant: Variant, capture: Capture) -> Finding:
        return Finding(variant, self._fit(variant, capture, self._runner.run(variant, capture)))

    def _fit(self, variant: Variant, capture: Capture, output: Floats) -> CaptureFit:
        most_tied = MOST_TIED if capture is self._capture else _MOST_TIED_IN_PROBE
        return capture.fit(output, partial(self._runner.is_tied, variant), most_tied)

    def _rescaled(self, variant: Variant) -> Iterator[Variant]:
        """A scale can be any number, so it is solved for."""
        is_residual = isinstance(variant.spec, ResidualSpec)
        if isinstance(variant.spec, ResidualSpec):
            yield from self._solved(variant.restated, "scale", variant.spec.scale)
        if isinstance(variant.spec.ffn_spec, MoESpec):
            name = "ffn.scale" if is_residual else "scale"
            yield from self._solved(variant.with_ffn, name, variant.spec.ffn_spec.scale)

    def _solved(self, restated: Restate, name: str, start: float) -> Iterator[Variant]:
        def at(scale: float) -> list[Variant]:
            return list(restated(f"{name}: {short(scale)}", scale=scale))

        probe, scale = self._probe, (start or 1) * 1.001
        for _ in range(_NEWTON_STEPS):
            if len(points := at(scale) + at(scale * 1.02)) < 2:
                return
            here, further = (self._runner.run(one, probe).astype(float) for one in points)
            with np.errstate(all="ignore"):
                slope = (further - here) / (scale * 0.02)
                steps = (slope * (probe.y - here)).sum(-1) / (slope * slope).sum(-1)
            if not np.isfinite(steps).any():
                return
            # The median, since a token that went to other experts would pull a mean away.
            step = float(np.median(steps[np.isfinite(steps)]))
            scale += step
            if abs(step) < 1e-6 * abs(scale):
                break
        rounded = [one for digits in range(1, 8) for one in at(float(f"{scale:.{digits}g}"))]
        fits = [self._finding(one, probe) for one in rounded[-1:]]
        if fits and fits[0].fit.error <= probe.tolerance:
            limit = max(1.2 * fits[0].fit.rms, _FLOAT32_NOISE / 3)
            yield next(one for one in rounded if self._finding(one, probe).fit.rms <= limit)


def _rms(x: Floats) -> float:
    return float(np.sqrt(np.square(x, dtype=np.float64).mean())) or 1.0


def _by_rms(finding: Finding) -> float:
    return finding.fit.rms


def _leads_to(first: Variant, pair: Variant) -> bool:
    return pair.changes[:1] == first.changes
