"""Finding out from trials which of our FFNs a host module computes, if any.

Names and configs are not consulted: mlx-lm's modules often ignore `hidden_act`, and what must be
kept is what the module does.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import isfinite
from typing import NamedTuple, cast

import numpy as np

from blockforge.activations import ACTIVATIONS
from blockforge.backend import dtype_name, mx, nn
from blockforge.nn.formula import ActivationStep
from blockforge.patching.host_layers import HostLayer, chain
from blockforge.patching.trial import TOP_K, Call, Differs, Trial, Values, run_trial

# Of each hidden value's own size. The erf and tanh GELU are 1.7e-4 apart by this measure.
_TOLERANCE = {mx.float32: 1e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}
_POINTS = 4096
# From 64 rows on, mlx-lm sorts them by expert, and its layers no longer see the input as it came.
_MOST_TOKENS = 63 // TOP_K


class Wiring(NamedTuple):
    """`names` are the input layers, gate first, and then the output layer."""

    names: tuple[str, ...]
    hidden: ActivationStep


def probe(host: nn.Module, layers: Mapping[str, HostLayer], dtype: mx.Dtype) -> Wiring:
    """What `host` computes, in float32 and in its own `dtype`. Raises `Differs` otherwise."""
    # Stand-ins ignore their input, so the order of the calls can be had before its width is known.
    width = next(iter(layers.values())).inputs
    *inputs, output = run_trial(host, layers, (1, 1, width), _varied(mx.float32)).layers
    if not chain([layers[name] for name in inputs], layers[output]):
        raise Differs("the widths of its layers are not those of a plain or gated FFN")
    dim, inner_dim = layers[inputs[0]].inputs, layers[output].inputs
    batch = (2, min(max(_POINTS // inner_dim, 2), _MOST_TOKENS) // 2, dim)

    def trial(shape: tuple[int, ...], dtype: mx.Dtype, training: bool = False) -> Trial:
        outcome = run_trial(host, layers, shape, _varied(dtype), training)
        _check_surroundings(outcome, inputs, output)
        return outcome

    first = trial(batch, mx.float32)
    candidates = _candidates(host, layers, inputs, output)
    wiring = next((wiring for wiring in candidates if _explains(wiring, first)), None)
    if wiring is None:
        raise Differs("what it does between its layers is none of our activations")
    others = {
        "for a single token": trial((1, 1, dim), mx.float32),
        "in training mode": trial(batch, mx.float32, training=True),
    }
    if dtype != mx.float32:
        others[f"in {dtype_name(dtype)}"] = trial(batch, dtype)
    for when, outcome in others.items():
        if not _explains(wiring, outcome):
            raise Differs(f"it computes something else {when}")
    return wiring


def _varied(dtype: mx.Dtype) -> Values:
    """Values where activations differ most, mixed with tiny and huge ones that meet any clamp."""
    random = np.random.default_rng(0)

    def values(_: str | None, shape: tuple[int, ...]) -> mx.array:
        if dtype == mx.float32:
            spread = 10 ** random.uniform(-4, 6, shape)
            sizes = np.where(random.random(shape) < 0.5, random.uniform(0, 5, shape), spread)
        else:
            # No product of these is so near float16's limit that rounding decides an overflow.
            sizes = 8.0 ** random.integers(-1, 5, shape)
        return mx.array(sizes * random.choice([-1, 1], shape), mx.float32).astype(dtype)

    return values


def _check_surroundings(trial: Trial, inputs: list[str], output: str) -> None:
    """The input must reach the first layers, and the last one's result come back, untouched."""
    x, indices, result = trial.whole
    last = trial.layers[output]
    if not all(_same(trial.layers[name].x, x) for name in inputs):
        raise Differs("it changes its input before the first layer")
    if indices is not None and not all(_same(c.indices, indices) for c in trial.layers.values()):
        raise Differs("it changes the choice of experts")
    rows = x.shape[:-1] if indices is None else indices.shape
    if result.shape[:-1] != rows or not _same(result, last.result):
        raise Differs("it changes the result of its last layer")


def _same(a: mx.array | None, b: mx.array) -> bool:
    return a is not None and a.dtype == b.dtype and bool(mx.array_equal(a.flatten(), b.flatten()))


def _candidates(
    host: nn.Module, layers: Mapping[str, HostLayer], inputs: list[str], output: str
) -> Iterator[Wiring]:
    gated = sum(layers[name].outputs for name in inputs) > layers[output].inputs
    orders = dict.fromkeys([(*inputs, output), (*inputs[::-1], output)])
    # SiLU first, since most hosts use it.
    activations = sorted(ACTIVATIONS, key=lambda name: name != "silu")
    for activation in activations:
        for names in orders:
            yield Wiring(names, ActivationStep(activation, gated))
    for names in orders if gated else ():
        if limits := _measure_limits(host, layers, names):
            for activation in activations:
                yield Wiring(names, ActivationStep(activation, True, *limits))


def _measure_limits(
    host: nn.Module, layers: Mapping[str, HostLayer], names: tuple[str, ...]
) -> tuple[float | None, float] | None:
    """The `clamp` and `up_offset` that the host would have, read off its response to `up`."""
    huge = 2.0**30

    def response(up: float) -> float:
        def values(name: str | None, shape: tuple[int, ...]) -> mx.array:
            is_gate = mx.arange(shape[-1]) < layers[names[-1]].inputs
            return mx.where(is_gate & (name == names[0]), 1.0, mx.full(shape, up))

        trial = run_trial(host, layers, (1, 1, layers[names[0]].inputs), values)
        return cast(float, trial.layers[names[-1]].x.flatten()[0].item())

    # The response is act(1) * (clip(up) + offset).
    at_zero = response(0.0)
    slope = 2 * (response(0.5) - at_zero)
    if not slope > 0:
        return None
    offset, clamp = at_zero / slope, (response(huge) - at_zero) / slope
    if not (isfinite(offset) and clamp > 0):
        return None
    return (float(f"{clamp:.5g}") if clamp < huge / 2 else None), float(f"{offset:.5g}")


def _explains(wiring: Wiring, trial: Trial) -> bool:
    """Whether our hidden values are the host's, one by one."""
    *inputs, output = (trial.layers[name] for name in wiring.names)
    branches = _branches(wiring.hidden, inputs)
    ours, theirs = wiring.hidden(mx, *branches), output.x
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    # Where an activation tends to zero, its rounding error still follows the size of its input.
    size = replace(wiring.hidden, activation="identity")(
        mx, *(branch.astype(mx.float32) for branch in branches)
    )
    allowed = _TOLERANCE[ours.dtype] * (mx.abs(size) + mx.abs(ours))
    close = mx.isfinite(ours) & (mx.abs(ours - theirs) <= allowed)
    both_nan = mx.isnan(ours) & mx.isnan(theirs)
    return bool((close | (ours == theirs) | both_nan).all())


def _branches(hidden: ActivationStep, inputs: list[Call]) -> list[mx.array]:
    results = [call.result for call in inputs]
    fused = hidden.gated and len(results) == 1
    return list(mx.split(results[0], 2, axis=-1)) if fused else results
