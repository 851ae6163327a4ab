"""How a mixture chooses its experts and weighs them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from blockforge.backend import mx
from blockforge.errors import SpecError
from blockforge.identify.hidden import Wiring
from blockforge.identify.norms import TOLERANCE, Rows, as_float64, shortest
from blockforge.identify.trials import (
    Bench,
    Matrix,
    NotExpressible,
    Trial,
    are_same,
    moderate_values,
    varied_values,
)
from blockforge.nn import routing
from blockforge.spec import MoESpec
from blockforge.spec.base import Shape
from blockforge.spec.moe import SCORES

UNKNOWN_ROUTING = "it chooses or weighs its experts in a way that no spec expresses"
_TOKENS = 96
_COLUMNS = 8  # of the result, for the search; the routing that fits is then checked on all
_MOST_GROUPS = 32
_HUGE = 2.0**24


class Parts(NamedTuple):
    """A mixture's matrices. A router that is multiplied by without a layer is a name."""

    experts: Wiring
    router: Matrix | str
    shared: Wiring | None
    shared_gate: Matrix | None
    selection_bias: str | None


class _Observation(NamedTuple):
    """One trial, in terms of tokens and experts."""

    trial: Trial
    logits: mx.array
    bias: mx.array | None
    rows: Any  # (tokens, experts): the row of that pair in the experts' calls, or -1
    factors: Rows  # for each of those rows, its input as a multiple of the token
    results: Rows  # for each of those rows
    routed: Rows  # the module's result, less the shared FFN's share
    noise: Rows  # the size of that share, whose rounding remains

    def chosen(self, spec: MoESpec) -> tuple[Any, Rows] | None:
        """The rows that a spec would choose, and their weights. None if one was never run."""
        experts, weights = routing.choose(
            spec, self.logits, self.bias if spec.selection_bias else None
        )
        rows = np.take_along_axis(self.rows, np.asarray(experts).astype(int), axis=-1)
        # Among experts whose scores have all rounded to zero, the choice makes no difference.
        rows = np.where((rows < 0) & (as_float64(weights) == 0), rows[:, :1], rows)
        return None if (rows < 0).any() else (rows, as_float64(weights))

    def scales_for(self, spec: MoESpec) -> Rows | None:
        """For each token, the `scale` that would make a spec without one fit best."""
        if (found := self.chosen(spec)) is None:
            return None
        rows, weights = found
        if spec.weight_on == "input":
            return np.asarray(np.median(self.factors[rows] / weights, axis=-1))
        ours = (self.results[rows, :_COLUMNS] * weights[..., None]).sum(axis=1)
        ratios = (ours * self.routed[:, :_COLUMNS]).sum(-1) / np.square(ours).sum(-1)
        return np.asarray(ratios)

    def with_sum_eps(self, spec: MoESpec, shares: Rows) -> MoESpec | None:
        """The spec with a `renormalize_eps` that fits, given the share of its weight that each
        token has kept. That is sum / (sum + eps), so the smallest sum shows it best."""
        if not spec.renormalize or np.isclose(shares, 1, rtol=1e-3).mean() < 0.5:
            return None
        scores = routing.choose(spec.replace(renormalize=False, scale=1), self.logits, self.bias)[1]
        sums = as_float64(scores).sum(axis=-1)
        if not 0 < (measured := float(sums.min() * (1 / shares[sums.argmin()] - 1))) < 1:
            return None
        eps = shortest(measured, lambda e: self.fits(spec.replace(renormalize_eps=e), _COLUMNS))
        return spec.replace(renormalize_eps=eps) if eps else None

    def fits(self, spec: MoESpec, columns: int | None) -> bool:
        if (found := self.chosen(spec)) is None:
            return False
        rows, weights = found
        factors = np.ones_like(weights)
        if spec.weight_on == "input":
            factors, weights = weights, factors
        if not np.allclose(self.factors[rows], factors, rtol=TOLERANCE, atol=0):
            return False
        terms = self.results[rows, :columns] * weights[..., None]
        allowed = TOLERANCE * np.abs(terms).sum(axis=1) + 1e-6 * self.noise[:, :columns]
        return bool((np.abs(terms.sum(axis=1) - self.routed[:, :columns]) <= allowed).all())


def find_routing(bench: Bench, parts: Parts, fields: Mapping[str, Any]) -> MoESpec:
    """The spec with these fields, and the routing that explains the module's results."""
    with np.errstate(all="ignore"):
        # A bias that is large beside the scores hides them, and a small one is hidden by them.
        logits = _logits(parts.experts.output.experts)
        seen = [_observe(bench, parts, logits, spread) for spread in (0.2, 0.005)]
        for candidate in _candidates(fields, parts, seen[0]):
            scales = seen[0].scales_for(candidate)
            if scales is None or not 0 < (measured := float(np.median(scales))) < 1e30:
                continue
            spec = candidate.replace(scale=measured)
            if not seen[0].fits(spec, _COLUMNS):
                if (with_eps := seen[0].with_sum_eps(spec, scales / measured)) is None:
                    continue
                spec = with_eps

            def fits(scale: float, spec: MoESpec = spec) -> bool:
                return all(one.fits(spec.replace(scale=scale), None) for one in seen)

            if scale := shortest(measured, fits):
                return _checked_on_huge_values(bench, parts, spec.replace(scale=scale))
    raise NotExpressible(UNKNOWN_ROUTING)


def _checked_on_huge_values(bench: Bench, parts: Parts, spec: MoESpec) -> MoESpec:
    logits = _logits(spec.num_experts)
    if spec.score != "sigmoid":  # sigmoids would tie at 1, and show no clamp anyway
        logits[3::16, :2] = [_HUGE, 2 * _HUGE][: spec.num_experts]
    if not _observe(bench, parts, logits, 0.2, is_huge=True).fits(spec, None):
        raise NotExpressible("it computes something else for large values")
    return spec


def _candidates(fields: Mapping[str, Any], parts: Parts, seen: _Observation) -> Iterator[MoESpec]:
    count, run = parts.experts.output.experts, int((seen.rows >= 0).sum(axis=-1).min())
    weight_on = "output" if (seen.factors[seen.rows[seen.rows >= 0]] == 1).all() else "input"
    # Some modules run every expert on every token, and give most of them no weight.
    top_ks = [run] if run < count else [*range(1, min(count, 17)), count]
    groups = [
        {"count": size, "top_k": top_k, "by": by}
        for size in range(2, min(count, _MOST_GROUPS) + 1)
        if count % size == 0
        for top_k, by in product(range(1, size), ("top2", "max"))
    ]
    base = {**fields, "selection_bias": bool(parts.selection_bias), "weight_on": weight_on}
    for group, top_k, score in product([None, *groups], top_ks, SCORES):
        for renormalize in (False, True):
            with suppress(SpecError):
                routed = {"top_k": top_k, "score": score, "renormalize": renormalize}
                yield MoESpec.checked(base | routed | {"groups": group})


def _logits(count: int) -> Any:
    """Mostly ordinary, with tokens that show an epsilon, a cap, or groups that rarely matter."""
    random = np.random.default_rng(0)
    logits = random.normal(0, 1.5, (_TOKENS, count))
    for token in range(0, _TOKENS, 4):
        stride = max(count >> (token // 4 % 6), 1)
        logits[token, random.integers(stride) :: stride] += 4  # the best are spread evenly
    logits[3::4] *= 0.2  # where scores are alike, it matters how a group's are summed up
    logits[1::32] -= 12
    logits[17::32] -= 24
    for token, lead in {2: 25, 6: 7, 10: 10}.items():
        logits[token::16, random.integers(count)] += lead
    return logits.astype(np.float32)


def _observe(
    bench: Bench, parts: Parts, given_logits: Any, bias_spread: float, is_huge: bool = False
) -> _Observation:
    count, moderate, varied = parts.experts.output.experts, moderate_values(), varied_values()
    logits, vectors, bias = mx.array(given_logits), {}, None
    random = np.random.default_rng(1)

    def others(matrix: Matrix | None, shape: Shape) -> mx.array:
        # A router that has no stand-in takes its logits from the input.
        is_routed_by = matrix is None and isinstance(parts.router, str)
        if not is_huge or is_routed_by or (matrix and matrix == parts.shared_gate):
            return moderate(matrix, shape)
        is_expert_input = matrix in parts.experts.inputs
        return varied(matrix, shape) if is_expert_input else _HUGE * moderate(matrix, shape)

    def values(matrix: Matrix | None, shape: Shape) -> mx.array:
        if matrix == parts.router and shape == logits.shape:
            return logits
        if parts.shared and matrix == parts.shared.output:  # zeros let tiny weights be seen
            return others(matrix, shape) * (mx.arange(shape[0]) % 16 != 1)[:, None]
        return others(matrix, shape)

    if name := parts.selection_bias:
        bias = mx.array(random.uniform(0, bias_spread, count).astype(np.float32))
        vectors[name] = bias.reshape(bench.subject.shapes[name])
    if isinstance(parts.router, str):
        weight = random.normal(0, bench.dim**-0.5, (count, bench.dim))
        vectors[parts.router] = mx.array(weight.astype(np.float32))
    trial = bench.run(_TOKENS, values, vectors)
    if isinstance(parts.router, str):
        logits = trial.x @ vectors[parts.router].T
    _require_untouched_input(parts, trial)
    if not parts.experts.explains(trial.calls, most=2**18):
        raise NotExpressible("its experts do not all compute the same function")
    shared = np.zeros(trial.result.shape)
    if parts.shared:
        result = trial.calls[parts.shared.output].result
        gate = mx.sigmoid(trial.calls[parts.shared_gate].result) if parts.shared_gate else 1
        shared = as_float64(result * gate)
    results = as_float64(trial.calls[parts.experts.output].result)
    if not results.shape[-1:] == trial.result.shape[-1:] == shared.shape[-1:]:
        raise NotExpressible(UNKNOWN_ROUTING)
    rows, factors = _rows_by_token(parts.experts, trial)
    routed = as_float64(trial.result) - shared
    return _Observation(trial, logits, bias, rows, factors, results, routed, np.abs(shared))


def _require_untouched_input(parts: Parts, trial: Trial) -> None:
    matrices = [parts.router, parts.shared_gate, *(parts.shared.inputs if parts.shared else ())]
    for matrix in matrices:
        if isinstance(matrix, Matrix) and not are_same(trial.calls[matrix].x, trial.x):
            raise NotExpressible(
                f"it changes its input before {matrix.name.removesuffix('.weight')}"
            )


def _rows_by_token(experts: Wiring, trial: Trial) -> tuple[Any, Rows]:
    """Each row that an expert was given is a multiple of one token, or zero."""
    call, x = trial.calls[experts.inputs[0]], as_float64(trial.x)
    given, numbers = as_float64(call.x), np.asarray(call.experts).astype(int)
    if given.shape[-1] != x.shape[-1]:
        raise NotExpressible("its experts work at another width than its input")
    lengths = np.square(x).sum(axis=-1)
    tokens = np.argmax(given @ x.T / np.sqrt(lengths), axis=-1)
    factors = (given * x[tokens]).sum(axis=-1) / lengths[tokens]
    is_same_order = np.array_equal(numbers, np.asarray(trial.calls[experts.output].experts))
    if not (is_same_order and np.allclose(given, factors[:, None] * x[tokens], 1e-6, 0)):
        raise NotExpressible("it changes the tokens that it gives to its experts")
    rows, used = np.full((len(x), experts.output.experts), -1), np.flatnonzero(factors)
    rows[tokens[used], numbers[used]] = used
    return rows, factors
