"""What a module does between its projections, and which projection plays which role."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import isfinite
from typing import Any, NamedTuple, cast

from blockforge.activations import ACTIVATIONS
from blockforge.backend import mx
from blockforge.identify.norms import FoundNorm, as_float64, find_norm, rows_agree
from blockforge.identify.trials import (
    SCALED_TOKENS,
    Bench,
    Call,
    Matrix,
    NotExpressible,
    are_same,
    moderate_values,
    scaled_values,
)
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.nn.formula import ActivationStep
from blockforge.sources.arranging import fused, unfused
from blockforge.spec import GatedSpec, PlainSpec
from blockforge.spec.base import Shape

# Of each hidden value's own size. The erf and tanh GELU are 1.7e-4 apart by this measure.
_TOLERANCE = {mx.float32: 1e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}
_FIRST_LOOK = 512  # hidden values that rule out most activations
UNKNOWN = "what it does between its layers is none of our activations"

Calls = Mapping[Matrix, Call]


class Wiring(NamedTuple):
    """A plain or gated FFN, made of a module's matrices."""

    inputs: tuple[Matrix, ...]  # the gate first, or one matrix that holds both halves
    output: Matrix
    step: ActivationStep
    is_up_first: bool = False
    is_interleaved: bool = False
    norm: FoundNorm | None = None

    @property
    def is_fused(self) -> bool:
        return self.step.gated and len(self.inputs) == 1

    def branches(self, calls: Calls) -> list[mx.array]:
        """The gate's values and, if gated, those of up."""
        results = [calls[matrix].result for matrix in self.inputs]
        if not self.is_fused:
            return results
        return unfused(results[0], -1, self.is_interleaved)[:: -1 if self.is_up_first else 1]

    def explains(self, calls: Calls, most: int | None = None) -> bool:
        """Whether our hidden values are the module's, one by one. `most` limits how many."""
        if not all(matrix in calls for matrix in (*self.inputs, self.output)):
            return False
        branches, theirs = self.branches(calls), calls[self.output].x
        if branches[0].shape != theirs.shape:
            return False
        if self.norm:
            return rows_agree(self.norm(as_float64(self.step(mx, *branches))), as_float64(theirs))
        theirs, *branches = (array.flatten()[:most] for array in (theirs, *branches))
        ours = self.step(mx, *branches)
        if ours.dtype != theirs.dtype:
            return False
        # Where an activation tends to zero, its rounding error still follows the size of its
        # input, until it has levelled off.
        reach = 1 if self.step.activation in ("sigmoid", "tanh") else 20
        gate, *up = (branch.astype(mx.float32) for branch in branches)
        linear = replace(self.step, activation="identity")
        size = mx.abs(linear(mx, mx.clip(gate, -reach, reach), *up))
        allowed = _TOLERANCE[ours.dtype] * (size + mx.abs(ours))
        close = mx.isfinite(ours) & (mx.abs(ours - theirs) <= allowed)
        return bool((close | (ours == theirs) | (mx.isnan(ours) & mx.isnan(theirs))).all())

    def fields(self, biases: Mapping[Matrix, str]) -> dict[str, Any]:
        """The fields of its spec."""
        first, step = self.inputs[0], self.step
        if len({matrix in biases for matrix in self.inputs}) > 1:
            raise NotExpressible("only one of gate and up has a bias")
        fields = {
            "type": "gated" if step.gated else "plain",
            "dim": first.inputs,
            "inner_dim": self.output.inputs,
            "dim_out": None if self.output.outputs == first.inputs else self.output.outputs,
            "activation": step.activation,
            "bias": first in biases,
            "out_bias": self.output in biases,
            "inner_norm": self.norm and self.norm.spec,
        }
        limits = {"clamp": step.clamp, "clamp_on": step.clamp_on, "up_offset": step.up_offset}
        return fields | (limits if step.gated else {})

    def tensors(self, biases: Mapping[Matrix, str]) -> dict[str, StoredTensor]:
        """Where each weight key is among the module's parameters."""
        kind = GatedSpec if self.step.gated else PlainSpec
        matrices = [*self.inputs * (1 + self.is_fused), self.output]
        found = self.norm.tensors("inner_norm") if self.norm else {}
        for index, (role, matrix) in enumerate(
            zip((*kind.input_names, kind.output_name), matrices, strict=True)
        ):
            for key, name in {"weight": matrix.name, "bias": biases.get(matrix)}.items():
                if name:
                    stored = matrix.stored(name)
                    if self.is_fused and index < 2:
                        half = index ^ self.is_up_first
                        stored = stored._replace(half=half, interleaved=self.is_interleaved)
                    found[f"{role}.{key}"] = stored
        return found


def have_ffn_widths(inputs: Sequence[Matrix], output: Matrix) -> bool:
    """Whether these can be one input layer, gate and up, or those two fused, and a last layer."""
    if len({(one.inputs, one.experts) for one in inputs}) != 1:
        return False
    width = output.inputs
    widths = [one.outputs for one in inputs]
    return inputs[0].experts == output.experts and widths in ([width], [width] * 2, [2 * width])


def plain_wirings(inputs: Sequence[Matrix], output: Matrix) -> Iterator[Wiring]:
    """Each activation in each order of the inputs, with no clamp, offset or norm."""
    for activation in sorted(ACTIVATIONS, key=lambda name: name != "silu"):  # the most usual
        for order in _orders(inputs, output):
            yield order._replace(step=replace(order.step, activation=activation))


def find_wiring(bench: Bench, matrices: Sequence[Matrix], calls: Calls) -> Wiring:
    """The wiring that explains a trial's calls of these matrices. They are in the order of use."""
    *inputs, output = matrices
    if not inputs:
        raise NotExpressible("it has a single projection")
    if len(inputs) > 2 or not all(are_same(calls[one].x, calls[inputs[0]].x) for one in inputs):
        raise NotExpressible(f"its {len(matrices)} projections are not one or two, and then a last")
    if not have_ffn_widths(inputs, output):
        raise NotExpressible("the widths of its layers are not those of a plain or gated FFN")
    for wiring in _candidates(bench, inputs, output):
        if wiring.explains(calls, _FIRST_LOOK) and wiring.explains(calls):
            bench.explain(wiring.norm.names.values() if wiring.norm else ())
            return wiring
    raise NotExpressible(UNKNOWN)


def _orders(inputs: Sequence[Matrix], output: Matrix) -> list[Wiring]:
    is_gated = sum(one.outputs for one in inputs) > output.inputs
    wiring = Wiring(tuple(inputs), output, ActivationStep("identity", is_gated))
    if not wiring.is_fused:
        return [
            wiring._replace(inputs=one) for one in dict.fromkeys([(*inputs,), (*inputs[::-1],)])
        ]
    forms = [(False, False), (True, False), (False, True), (True, True)]
    return [wiring._replace(is_up_first=up, is_interleaved=mixed) for up, mixed in forms]


def _candidates(bench: Bench, inputs: Sequence[Matrix], output: Matrix) -> Iterator[Wiring]:
    plain = list(plain_wirings(inputs, output))
    yield from plain
    for order in _orders(inputs, output):
        if order.step.gated and (limits := _measure_limits(bench, order)):
            places = ("gate", "activation") if limits[0] else ("gate",)
            for clamp_on, activation in product(places, ACTIVATIONS):
                yield order._replace(step=ActivationStep(activation, True, *limits, clamp_on))
    if output.experts:
        return
    calls = bench.run(SCALED_TOKENS, scaled_values()).calls
    vectors, theirs = bench.vectors_like((output.inputs,)), as_float64(calls[output].x)
    for wiring in plain:
        if norm := find_norm(as_float64(wiring.step(mx, *wiring.branches(calls))), theirs, vectors):
            yield wiring._replace(norm=norm)


def _measure_limits(bench: Bench, order: Wiring) -> tuple[float | None, float] | None:
    """The `clamp` and `up_offset` that the module would have, read off its response to `up`."""
    huge = 2.0**30

    def response(up: float) -> float:
        others = moderate_values()

        def values(matrix: Matrix | None, shape: Shape) -> mx.array:
            if matrix not in order.inputs:
                return others(matrix, shape)
            halves = [mx.full((shape[0], order.output.inputs), value) for value in (1.0, up)]
            if not order.is_fused:
                return halves[order.inputs.index(matrix)]
            first, second = halves[:: -1 if order.is_up_first else 1]
            return fused(first, second, -1, order.is_interleaved)

        hidden = bench.run(1, values).calls[order.output].x
        return cast(float, hidden[mx.argmax(mx.abs(hidden[:, 0])), 0].item())

    # The response is act(1) * (clip(up) + offset).
    at_zero = response(0.0)
    slope = 2 * (response(0.5) - at_zero)
    if not slope > 0:
        return None
    offset, clamp = at_zero / slope, (response(huge) - at_zero) / slope
    if not (isfinite(offset) and clamp > 0):
        return None
    return (float(f"{clamp:.5g}") if clamp < huge / 2 else None), float(f"{offset:.5g}")
