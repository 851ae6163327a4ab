"""What a module does around its FFN: norms, a layer scale and a skip connection."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from blockforge.backend import mx
from blockforge.identify.hidden import Wiring
from blockforge.identify.norms import (
    TOLERANCE,
    FoundNorm,
    Rows,
    as_float64,
    find_norm,
    rows_agree,
    shortest,
)
from blockforge.identify.trials import (
    SCALED_TOKENS,
    Bench,
    Matrix,
    NotExpressible,
    Trial,
    are_same,
    moderate_values,
    scaled_values,
)
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.spec.base import Shape

CHANGED_INPUT = "it changes its input before the first layer"
CHANGED_RESULT = "it changes the result of its last layer"
NO_SKIP = "it has a norm before the FFN, but no skip connection"


class FoundScale(NamedTuple):
    """The module's parameter that multiplies the branch, with its values in the trials."""

    name: str
    values: mx.array  # (dim,), (1, dim) or (1, 1, dim)

    @property
    def rows(self) -> Rows:
        return as_float64(self.values).ravel()


class Skip(NamedTuple):
    """The parts of a residual block around its FFN."""

    placement: str
    scale: float
    before: FoundNorm | None = None  # the norm before the FFN
    after: FoundNorm | None = None  # the norm after it, or after the sum
    layer_scale: FoundScale | None = None

    @property
    def factors(self) -> Rows | float:
        """All that the branch is multiplied by."""
        return self.scale * self.layer_scale.rows if self.layer_scale else self.scale

    @property
    def norms(self) -> list[FoundNorm]:
        return [norm for norm in (self.before, self.after) if norm]

    def explains(self, wiring: Wiring, trial: Trial) -> bool:
        x, y = as_float64(trial.x), as_float64(trial.result)
        given, branch = (as_float64(a) for a in _around(wiring, trial))
        if not (rows_agree(self.before(x), given) if self.before else np.array_equal(x, given)):
            return False
        if self.after and self.placement == "post":
            return rows_agree(self.after(x + self.factors * branch), y)
        branch = self.after(branch) if self.after else branch
        size = np.abs(branch).max(axis=-1, keepdims=True) if self.after else np.abs(branch)
        branch, size = self.factors * branch, np.abs(self.factors) * size
        return bool((np.abs(x + branch - y) <= TOLERANCE / 3 * (np.abs(x) + size)).all())

    def fields(self) -> dict[str, Any]:
        if len({norm.spec for norm in self.norms}) > 1:
            raise NotExpressible("its two norms are not of one kind")
        fields = {"norm": self.norms[0].spec, "placement": self.placement, "scale": self.scale}
        return fields | {"layer_scale": self.layer_scale is not None}

    def tensors(self) -> dict[str, StoredTensor]:
        paths = zip(("norm", "out_norm"), self.norms, strict=False)
        found = {key: one for path, norm in paths for key, one in norm.tensors(path).items()}
        if self.layer_scale:
            name, values = self.layer_scale
            found["layer_scale.weight"] = StoredTensor((name,), leading_axes=values.ndim - 1)
        return found


def _around(wiring: Wiring, trial: Trial) -> tuple[mx.array, mx.array]:
    """The FFN's own input and result."""
    return trial.calls[wiring.inputs[0]].x, trial.calls[wiring.output].result


def bare_difference(wiring: Wiring, trial: Trial) -> str | None:
    """None if the module does nothing before its first layers or after its last."""
    if not all(are_same(trial.calls[matrix].x, trial.x) for matrix in wiring.inputs):
        return CHANGED_INPUT
    return None if are_same(trial.result, _around(wiring, trial)[1]) else CHANGED_RESULT


def find_skip(bench: Bench, wiring: Wiring) -> Skip:
    """For a module that does something around its FFN."""
    trial = bench.run(SCALED_TOKENS, scaled_values())
    given, branch = _around(wiring, trial)
    before = None
    if not are_same(given, trial.x):
        before = find_norm(as_float64(trial.x), as_float64(given), bench.vectors_like((bench.dim,)))
        if before is None:
            raise NotExpressible(CHANGED_INPUT)
        bench.explain(before.names.values())
        if are_same(trial.result, branch):
            raise NotExpressible(NO_SKIP)
    if not trial.result.shape == trial.x.shape == branch.shape:
        raise NotExpressible(CHANGED_RESULT)
    with np.errstate(all="ignore"):
        skips = [
            one
            for layer_scale in _layer_scales(bench)
            for one in _skips(bench, wiring, before, layer_scale)
            if one and one.explains(wiring, trial)
        ]
    if not skips:
        raise NotExpressible(CHANGED_RESULT)
    # A layer scale after a norm may pass for that norm's weight, but a spec's two norms are alike.
    skip = min(skips, key=lambda one: len({norm.spec for norm in one.norms}))
    if not skip.norms:
        raise NotExpressible(f"{CHANGED_RESULT}: it has a skip connection, but no norm")
    bench.explain(skip.after.names.values() if skip.after else ())
    bench.explain([skip.layer_scale.name] if skip.layer_scale else ())
    return skip


def _layer_scales(bench: Bench) -> Iterator[FoundScale | None]:
    """No layer scale, and then each weight that could be one."""
    yield None
    vectors = bench.vectors_like((bench.dim,), (1, bench.dim), (1, 1, bench.dim))
    # Where a layer scale and a norm's weight could trade places to no effect, the names decide.
    for name in sorted(vectors, key=lambda name: "norm" in name.lower()):
        yield FoundScale(name, vectors[name])


def _skips(
    bench: Bench, wiring: Wiring, before: FoundNorm | None, layer_scale: FoundScale | None
) -> list[Skip | None]:
    """Each placement, fitted to trials in which the input, or else the FFN's result, is zero."""
    vectors = bench.vectors_like((bench.dim,))
    trial = _with_zeros(bench, None)
    branch, y = as_float64(_around(wiring, trial)[1]), as_float64(trial.result)
    if layer_scale:
        vectors.pop(layer_scale.name, None)
        y = y / layer_scale.rows
    measured = float((y[-1] * branch[-1]).sum() / np.square(branch[-1]).sum())
    if scale := shortest(measured, lambda scale: rows_agree(scale * branch, y, TOLERANCE / 10)):
        return [Skip("pre", scale, before, None, layer_scale)]
    after = find_norm(branch, y, vectors, may_have_gain=True)
    placement = "sandwich" if before else "output"
    on_branch = after and Skip(placement, after.gain, before, after, layer_scale)
    trial = _with_zeros(bench, wiring.output)
    after = None if before else find_norm(as_float64(trial.x), as_float64(trial.result), vectors)
    return [on_branch, after and _post(bench, wiring, after, layer_scale)]


def _with_zeros(bench: Bench, zero: Matrix | None) -> Trial:
    others = scaled_values()

    def values(matrix: Matrix | None, shape: Shape) -> mx.array:
        return mx.zeros(shape) if matrix == zero else others(matrix, shape)

    return bench.run(SCALED_TOKENS, values)


def _post(
    bench: Bench, wiring: Wiring, norm: FoundNorm, layer_scale: FoundScale | None
) -> Skip | None:
    """Undoing the norm's weights leaves a multiple of `x + scale * branch`, plus a constant."""
    trial = bench.run(2, moderate_values())
    x, branch, y = (as_float64(a)[0] for a in (trial.x, _around(wiring, trial)[1], trial.result))
    branch = branch * layer_scale.rows if layer_scale else branch
    arrays = {key: as_float64(array) for key, array in norm.module.parameters().items()}
    normed: Rows = (y - arrays.get("bias", 0)) / (arrays.get("weight", 1) + norm.spec.offset)
    of_x, of_branch, _ = np.linalg.lstsq(np.stack([x, branch, np.ones_like(x)], 1), normed)[0]
    scale = shortest(
        of_branch / of_x, lambda s: Skip("post", s, None, norm, layer_scale).explains(wiring, trial)
    )
    return None if scale is None else Skip("post", scale, None, norm, layer_scale)
