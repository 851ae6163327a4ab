"""The blocks that are one slip away from a given one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

from blockforge.activations import ACTIVATIONS
from blockforge.errors import SpecError
from blockforge.spec import DenseSpec, GatedSpec, MoESpec, NormSpec, ResidualSpec, Spec
from blockforge.spec.moe import SCORES
from blockforge.verification.modulation_slips import slips_for

ADDED_CLAMP = "clamp: 7"
ADDED_SUM_EPS = "renormalize_eps: 1e-06"
RELU, RELU6 = "activation: relu", "activation: relu6"
_USUAL_EPS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-4, 1e-3)


class Order(NamedTuple):
    """How the gate and up that were loaded give the true ones: fuse them, and split them again."""

    text: str
    fuse_interleaved: bool
    split_interleaved: bool
    swap: bool


SWAPPED = Order("gate and up swapped", False, False, True)
_ORDERS = (
    SWAPPED,
    Order("gate and up interleaved in a fused tensor, gate first", False, True, False),
    Order("gate and up interleaved in a fused tensor, up first", False, True, True),
    Order("gate and up as halves of a fused tensor, not interleaved", True, False, False),
)


class Variant(NamedTuple):
    """A spec, and the ways to read its weights that a spec cannot state."""

    spec: Spec
    changes: tuple[str, ...] = ()
    orders: frozenset[tuple[str, Order]] = frozenset()  # with the path of a gated FFN
    transposed: frozenset[str] = frozenset()  # paths of projections
    unbiased: frozenset[str] = frozenset()
    norms_swapped: bool = False
    ffn_alone: bool = False
    skip: int = 0  # how many times the input is added to the output, beyond what the spec does
    modulation_slips: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " and ".join(self.changes)

    def changed(self, text: str, **fields: Any) -> Self:
        return self._replace(changes=(*self.changes, text), **fields)

    def restated(self, text: str, **fields: Any) -> Iterator[Self]:
        """With these fields laid over the spec, if that gives another valid spec."""
        return self._with_spec(text, partial(self.spec.replace, **fields))

    def with_ffn(self, text: str, **fields: Any) -> Iterator[Self]:
        """As `restated`, for the FFN. `expert` and `shared` may be fields to lay over those."""

        def make() -> Spec:
            # Each level on its own, as None unsets only the fields of the outermost.
            ffn = self.spec.ffn_spec
            inner = {
                name: spec.replace(**fields[name])
                for name, spec in ffn.inner_specs().items()
                if fields.get(name)
            }
            changed = ffn.replace(**fields | inner)
            return changed if ffn is self.spec else self.spec.replace(ffn=changed)

        return self._with_spec(text, make)

    def _with_spec(self, text: str, make: Callable[[], Spec]) -> Iterator[Self]:
        try:
            spec = make()
        except SpecError:
            return
        if spec != self.spec:
            yield self.changed(text, spec=spec)


def dense_parts(spec: Spec, path: str = "") -> dict[str, DenseSpec]:
    """Each plain or gated FFN in a spec, by the start of its weight keys."""
    if isinstance(spec, ResidualSpec):
        return dense_parts(spec.ffn, "ffn.")
    if isinstance(spec, MoESpec):
        parts = {f"{path}experts.": spec.expert, f"{path}shared.": spec.shared}
        return {start: part for start, part in parts.items() if part}
    return {path: spec}


def neighbours(variant: Variant) -> Iterator[Variant]:
    yield from _formulas(variant)
    yield from _inner_norms(variant)
    yield from _orders(variant)
    yield from _projections(variant)
    if isinstance(variant.spec.ffn_spec, MoESpec):
        yield from _routing(variant, variant.spec.ffn_spec)
    if isinstance(variant.spec, ResidualSpec):
        yield from _norms(variant, variant.spec)
        yield from _modulations(variant)
    if variant.spec.dim == variant.spec.dim_out and not (variant.skip or variant.ffn_alone):
        yield from _skips(variant)


def _formulas(variant: Variant) -> Iterator[Variant]:
    ffn = variant.spec.ffn_spec
    changes: dict[str, dict[str, object]] = {
        f"activation: {name}": {"activation": name} for name in ACTIVATIONS
    }
    if isinstance(ffn.expert if isinstance(ffn, MoESpec) else ffn, GatedSpec):
        changes |= {f"up_offset: {offset}": {"up_offset": offset} for offset in (0, 1)}
        changes |= {"no clamp": {"clamp": None, "clamp_on": None}, ADDED_CLAMP: {"clamp": 7}}
        changes |= {f"clamp_on: {what}": {"clamp_on": what} for what in ("gate", "activation")}
    for text, change in changes.items():
        if not isinstance(ffn, MoESpec):
            yield from variant.with_ffn(text, **change)
            continue
        yield from variant.with_ffn(text, expert=change, shared=change if ffn.shared else None)
        if ffn.shared and ffn.shared.activation != ffn.expert.activation:
            yield from variant.with_ffn(f"expert.{text}", expert=change)
            yield from variant.with_ffn(f"shared.{text}", shared=change)


def _inner_norms(variant: Variant) -> Iterator[Variant]:
    ffn = variant.spec.ffn_spec
    dense = ffn.shared if isinstance(ffn, MoESpec) else ffn
    if dense is None or dense.inner_norm is None:
        return
    changes = {"no inner_norm": None, **_norm_changes("inner_norm", dense.inner_norm)}
    for text, change in changes.items():
        if isinstance(ffn, MoESpec):
            yield from variant.with_ffn(f"{text} in shared", shared={"inner_norm": change})
        else:
            yield from variant.with_ffn(text, inner_norm=change)


def _orders(variant: Variant) -> Iterator[Variant]:
    gated = [at for at, part in dense_parts(variant.spec).items() if isinstance(part, GatedSpec)]
    groups = {"": gated} if gated else {}
    if len(gated) > 1:
        groups |= {f" in {at.rstrip('.')}": [at] for at in gated}
    for where, paths in groups.items() if not variant.orders else ():
        for order in _ORDERS:
            orders = frozenset((at, order) for at in paths)
            yield variant.changed(order.text + where, orders=orders)


def _projections(variant: Variant) -> Iterator[Variant]:
    layers = {path: one for path, one in variant.spec.projections().items() if not one.is_router}
    squares = [path for path, one in layers.items() if one.inputs == one.outputs]
    biased = [path for path, one in layers.items() if one.bias]
    for field, paths, one, every in (
        ("transposed", squares, "{}.weight transposed", "every square weight transposed"),
        ("unbiased", biased, "{}.bias dropped", "bias: false, every bias dropped"),
    ):
        done = getattr(variant, field)
        for path in paths:
            if path not in done:
                yield variant.changed(one.format(path), **{field: done | {path}})
        if len(paths) > 1 and not done:
            yield variant.changed(every, **{field: frozenset(paths)})


def _routing(variant: Variant, moe: MoESpec) -> Iterator[Variant]:
    fields: list[tuple[str, object]] = [
        *(("score", name) for name in SCORES),
        *(("weight_on", side) for side in ("output", "input")),
        *((flag, False) for flag in ("selection_bias", "router_bias", "shared_gate")),
        *(("top_k", k) for k in sorted({1, 2, 4, 6, 8, moe.top_k - 1, moe.top_k + 1})),
    ]
    for field, value in fields:
        yield from variant.with_ffn(f"{field}: {str(value).lower()}", **{field: value})
    text = f"renormalize: {str(not moe.renormalize).lower()}"
    yield from variant.with_ffn(text, renormalize=not moe.renormalize, renormalize_eps=None)
    yield from variant.with_ffn("no renormalize_eps", renormalize_eps=None)
    yield from variant.with_ffn(ADDED_SUM_EPS, renormalize_eps=1e-6)
    yield from variant.with_ffn("no shared expert", shared=None, shared_gate=False)
    yield from variant.with_ffn("no groups", groups=None)
    for count, top_k in ((2, 1), (4, 1), (4, 2), (8, 3), (8, 4)):
        for by in ("max", "top2"):
            text = f"groups: {{count: {count}, top_k: {top_k}, by: {by}}}"
            yield from variant.with_ffn(text, groups={"count": count, "top_k": top_k, "by": by})


def _norm_changes(name: str, norm: NormSpec) -> dict[str, dict[str, object]]:
    """The fields to lay over a norm, by how each change is described."""
    other = "layer" if norm.type == "rms" else "rms"
    changes: dict[str, dict[str, object]] = {}
    for bias in {False, norm.bias}:
        is_usual = bias == (other == "layer" and norm.affine)
        unusual = "" if is_usual else f", {name}.bias: {str(bias).lower()}"
        changes[f"{name}.type: {other}{unusual}"] = {"type": other, "bias": bias}
    for field, value in [("offset", 0), ("offset", 1), *(("eps", eps) for eps in _USUAL_EPS)]:
        changes[f"{name}.{field}: {short(value)}"] = {field: value}
    changes[f"{name}.bias: false"] = {"bias": False}
    changes[f"{name}.affine: false"] = {"affine": False, "bias": False, "offset": 0}
    return changes


def _norms(variant: Variant, spec: ResidualSpec) -> Iterator[Variant]:
    norm = spec.norm
    for text, change in _norm_changes("norm", norm).items():
        yield from variant.restated(text, norm=change)
    for placement in ("pre", "post", "output", *(() if norm.affine else ("sandwich",))):
        yield from variant.restated(f"placement: {placement}", placement=placement)
    if spec.placement == "sandwich" and norm.affine and not variant.norms_swapped:
        yield variant.changed("norm and out_norm swapped", norms_swapped=True)


def _modulations(variant: Variant) -> Iterator[Variant]:
    yield from variant.restated("layer_scale: false", layer_scale=False)
    for text in slips_for(variant.spec.modulation_names):
        if text not in variant.modulation_slips:
            yield variant.changed(text, modulation_slips=(*variant.modulation_slips, text))


def _skips(variant: Variant) -> Iterator[Variant]:
    """The capture may have been taken around more of the layer than the block is, or less."""
    if not isinstance(variant.spec, ResidualSpec):
        yield variant.changed("a skip connection: x + ffn(x)", skip=1)
        return
    yield variant.changed("the FFN alone, without norm and skip connection", ffn_alone=True)
    yield variant.changed("no skip connection", skip=-1)


def short(number: float) -> str:
    """1e-05 as 1e-5."""
    return f"{number:.7g}".replace("e-0", "e-")
