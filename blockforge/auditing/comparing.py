"""How one FFN of a port differs from its partner, in the words of `verify`."""

from collections.abc import Iterator
from math import floor, isclose, log10
from typing import Any, NamedTuple

import numpy as np

from blockforge.activations import ACTIVATIONS
from blockforge.auditing.contents import Contents
from blockforge.auditing.weights import Gap, HeldWeight, gap_between
from blockforge.backend import mx
from blockforge.checkpoint.agreement import spec_differences, value_text
from blockforge.errors import dotted, listed
from blockforge.sources.arranging import fused, unfused
from blockforge.spec import GatedSpec, MoESpec, Spec
from blockforge.verification.capture import Floats, as_rows
from blockforge.verification.report import rounded
from blockforge.verification.variants import SWAPPED, Variant, dense_parts, neighbours, short

_TOKENS = 32
# Only large inputs show a clamp, and only small ones an eps.
_INPUT_SIZES = (1, 1e3, 1e-4, 1e6)
_FLOAT32_NOISE = 1e-6


class Difference(NamedTuple):
    causes: list[str]
    error: float


def compare(port: Contents, upstream: Contents) -> Difference:
    """No causes if the formulas are one, and the weights are equal but for rounding."""
    port = _without_idle_biases(port, upstream)
    common = [
        key
        for key, weight in upstream.weights.items()
        if key in port.weights and port.weights[key].shape == weight.shape
    ]
    faults = {key: _fault(port.weights[key], upstream.weights[key]) for key in common}
    wrong = {key: fault for key, fault in faults.items() if fault}
    causes = [*_formula_causes(port.spec, upstream.spec), *_weight_causes(port, upstream, wrong)]
    if not causes:
        return Difference([], 0.0)
    # Upstream's weights where they agree, so that the port's rounding does not hide the error.
    exact = {key: upstream.weights[key] for key in common if key not in wrong}
    return Difference(causes, output_error(port._replace(weights=port.weights | exact), upstream))


def _without_idle_biases(port: Contents, upstream: Contents) -> Contents:
    """A port may hold zeros for a bias that upstream lacks."""
    extra = port.weights.keys() - upstream.weights.keys()
    if not extra or port.spec.type != upstream.spec.type:
        return port
    if any(not key.endswith("bias") or port.weights[key].arrays[0].any() for key in extra):
        return port
    spec = port.spec
    for path, _, theirs in spec_differences(port.spec, upstream.spec):
        if str(path[-1]).endswith("bias"):
            change: Any = theirs
            for field in reversed(path):
                change = {field: change}
            spec = spec.replace(**change)
    if not spec.tensors().keys() <= port.weights.keys():
        return port
    return Contents(spec, {key: port.weights[key] for key in spec.tensors()})


def _formula_causes(port: Spec, upstream: Spec) -> Iterator[str]:
    found = spec_differences(_simplest(port), _simplest(upstream))
    values = {dotted(path): theirs for path, _, theirs in found} | _widths(port, upstream)
    has_shared = isinstance(port, MoESpec) and port.shared is not None
    causes = []
    for name, value in values.items():
        part, _, field = name.rpartition(".")
        if field == "out_bias" and values.get(name.replace("out_", "")) == value:
            continue  # it follows `bias`
        in_both = all(values.get(f"{one}.{field}", ...) == value for one in ("expert", "shared"))
        if (in_both or (part == "expert" and not has_shared)) and field not in ("type", "dim"):
            name = field
        causes.append(_stated(name, value))
    yield from dict.fromkeys(causes)


def _stated(name: str, value: Any) -> str:
    if name == "shared":
        return "a shared expert" if value else "no shared expert"
    if value is None:
        return f"no {name}"
    return f"{name}: {short(value) if isinstance(value, float) else value_text(value)}"


def _widths(port: Spec, upstream: Spec) -> dict[str, Any]:
    ours = dense_parts(port)
    return {
        f"{start.replace('experts', 'expert')}{field}": getattr(theirs, field)
        for start, theirs in dense_parts(upstream).items()
        for field in ("dim", "inner_dim", "dim_out")
        if start in ours and getattr(ours[start], field) != getattr(theirs, field)
    }


def _simplest(spec: Spec) -> Spec:
    """One spec for all the ways to write the same routing or clamp."""
    if isinstance(spec, GatedSpec) and spec.clamp and spec.activation in ACTIVATIONS:
        # Most activations leave a large value as it is, so the clamp may come before or after.
        at_limit = ACTIVATIONS[spec.activation].formula(mx, mx.array(spec.clamp)).item()
        if isclose(at_limit, spec.clamp, rel_tol=2e-5):
            return spec.replace(clamp_on="gate")
    if not isinstance(spec, MoESpec):
        return spec
    for name, part in spec.inner_specs().items():
        if isinstance(part, GatedSpec) and (simple := _simplest(part)) != part:
            spec = spec.replace(**{name: simple})
    groups = spec.groups
    if groups and groups.by == "max" and groups.top_k >= spec.top_k:
        spec = spec.replace(groups=None)  # the best experts are always in the best groups
    if spec.top_k == spec.num_experts and spec.score == "softmax":
        spec = spec.replace(renormalize=True)  # the scores add up to 1 already
    is_whole = spec.renormalize and not spec.renormalize_eps
    if spec.top_k == 1 and is_whole and not (spec.selection_bias or spec.groups):
        spec = spec.replace(score="softmax")  # the one weight is 1
    return spec


def _weight_causes(port: Contents, upstream: Contents, wrong: dict[str, str]) -> Iterator[str]:
    """The slips that `verify` knows, where they explain a weight, and then each other weight."""
    wrong = dict(wrong)
    for variant in _slips(upstream.spec) if wrong else ():
        keys = _keys_moved_by(variant)
        if wrong.keys() >= {key for key in keys if key.endswith("weight")}:
            slipped = _with_slip(upstream, variant)
            if all(_agree(port.weights.get(key), weight) for key, weight in slipped.items()):
                wrong = {key: fault for key, fault in wrong.items() if key not in slipped}
                yield from () if _is_harmless(variant) else variant.changes
    yield from (f"{key} {fault}" for key, fault in wrong.items())


def _slips(spec: Spec) -> list[Variant]:
    """Those that move the most weights come first."""
    found = [one for one in neighbours(Variant(spec)) if one.orders or one.transposed]
    return sorted(found, key=lambda one: -len(_keys_moved_by(one)))


def _keys_moved_by(variant: Variant) -> set[str]:
    paths = [start + role for start, _ in variant.orders for role in GatedSpec.input_names]
    return {f"{path}.weight" for path in (*paths, *variant.transposed)}


def _with_slip(upstream: Contents, variant: Variant) -> dict[str, HeldWeight]:
    """The weights that a port with this slip would have in place of upstream's."""
    arrays = {
        f"{path}.weight": upstream.weights[f"{path}.weight"].unpacked().swapaxes(-1, -2)
        for path in variant.transposed
    }
    for start, order in variant.orders:
        for tensor, axis in (("weight", -2), ("bias", -1)):
            keys = [f"{start}{role}.{tensor}" for role in GatedSpec.input_names]
            if keys[0] in upstream.weights:
                halves = [upstream.weights[key].unpacked() for key in keys]
                first, second = reversed(halves) if order.swap else halves
                whole = fused(first, second, axis, order.split_interleaved)
                arrays |= zip(keys, unfused(whole, axis, order.fuse_interleaved), strict=True)
    return {key: HeldWeight((array,)) for key, array in arrays.items()}


def _is_harmless(variant: Variant) -> bool:
    """Without an activation, gate and up are two factors of a product."""
    parts = dense_parts(variant.spec)
    return bool(variant.orders) and all(
        order is SWAPPED and part.activation == "identity" and not (part.clamp or part.up_offset)
        for start, order in variant.orders
        if isinstance(part := parts[start], GatedSpec)
    )


def _agree(port: HeldWeight | None, upstream: HeldWeight) -> bool:
    return port is not None and port.shape == upstream.shape and not any(_gaps(port, upstream))


def _gaps(port: HeldWeight, upstream: HeldWeight) -> Iterator[Gap | None]:
    """One for each expert of a stack, or else one in all."""
    if len(port.shape) < 3:
        yield gap_between(port, upstream)
    else:
        yield from (gap_between(port.rows(n), upstream.rows(n)) for n in range(port.shape[0]))


def _fault(port: HeldWeight, upstream: HeldWeight) -> str | None:
    """What is wrong with a weight, as the end of a sentence."""
    gaps = list(_gaps(port, upstream))
    if not (found := [gap for gap in gaps if gap]):
        return None
    worst = max(found, key=lambda gap: gap.size)
    if not np.isfinite(worst.size):
        text = "holds NaN or inf"
    elif worst.gain is not None:
        digits = 2 - floor(log10(min(abs(worst.gain - 1) or 1, 0.1)))  # enough to tell it from 1
        text = f"is {worst.gain:.{digits}g} times upstream's" if worst.gain else "is zero"
    else:
        text = "has other values"
        if worst.size < 10 * worst.rounding:
            text += f" (off by {rounded(worst.size)}; rounding explains {rounded(worst.rounding)})"
    if len(found) < len(gaps):
        experts = [str(number) for number, gap in enumerate(gaps) if gap]
        text += f" in expert{'s' * (len(experts) > 1)} {listed(experts)}"
    return text


def output_error(port: Contents, upstream: Contents) -> float:
    """The largest difference relative to the largest output, on random tokens in float32."""
    if (port.spec.dim, port.spec.dim_out) != (upstream.spec.dim, upstream.spec.dim_out):
        return float("inf")
    x = np.random.default_rng(0).standard_normal((_TOKENS, port.spec.require_dim()), np.float32)
    for size in _INPUT_SIZES:
        ours, theirs = (_output(one, x * np.float32(size)) for one in (port, upstream))
        with np.errstate(all="ignore"):
            error = float(np.abs(ours - theirs).max() / (np.abs(theirs).max() or 1))
        if not error <= _FLOAT32_NOISE:
            break
    return float("inf") if np.isnan(error) else error


def _output(ffn: Contents, x: Floats) -> Floats:
    with mx.stream(mx.cpu):  # a GPU may round float32 products to TF32
        return as_rows(ffn.block()(mx.array(x)))
