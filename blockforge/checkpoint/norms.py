"""Which tensors are the norms of a residual block, going by the names that known models use."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from blockforge.errors import BlockforgeError, shown
from blockforge.families.catalog import all_families
from blockforge.families.expressions import as_list
from blockforge.families.layers import variants_of
from blockforge.layouts.location import Location, has_norms, is_norm
from blockforge.layouts.names import TensorNames, joined
from blockforge.spec import ResidualSpec, Spec


class LayerNames(NamedTuple):
    """How a family names a layer, the FFN in it and the norms."""

    path: str
    module: str
    layouts: list[str]
    norms: list[str]


@cache
def known_layer_names(placement: str) -> list[LayerNames]:
    return [
        LayerNames(path, module, as_list(entry["layout"]), entry["norms"])
        for family in all_families().values()
        for entry in variants_of(family)
        if "residual" in entry and entry["residual"].get("placement", "pre") == placement
        for path, module in product(as_list(entry["block"]), as_list(entry["module"]))
    ]


def norm_choices(spec: ResidualSpec, location: Location) -> list[tuple[str, ...]]:
    """The norms that known models keep beside an FFN of this name, the likeliest first."""
    prefix, layout = location.prefix, location.layout.moe.get("form_of", location.layout.name)

    def unlikeness(layer: LayerNames) -> tuple[bool, bool]:
        path = re.escape(joined(layer.path, layer.module)).replace(r"\{layer\}", "[0-9]+")
        return not re.search(rf"(^|\.){path}$", prefix), layout not in layer.layouts

    choices = [
        tuple(joined(prefix.removesuffix(module).removesuffix("."), norm) for norm in norms)
        for _, module, layouts, norms in sorted(known_layer_names(spec.placement), key=unlikeness)
        if (f".{prefix}".endswith(f".{module}") if module else layout in layouts)
    ]
    return list(dict.fromkeys(filter(None, choices)))


def with_norms(spec: Spec, location: Location, names: TensorNames) -> Location:
    """The location of an FFN, with those of the checkpoint's norms that the spec needs."""
    if not isinstance(spec, ResidualSpec):
        return location._replace(norms=())
    norms = location.norms
    if len(norms) != len(spec.norm_names):
        norms = _only_choice(spec, location, names)
    # Early BERT checkpoints call a norm's tensors gamma and beta.
    renamed = {
        f"{norm}.{ours}": f"{path}.{theirs}"
        for norm, path in zip(spec.norm_names, norms, strict=False)
        for ours, theirs in (("weight", "gamma"), ("bias", "beta"))
        if f"{path}.gamma" in names
    }
    return location._replace(norms=norms, renamed=renamed)


def _only_choice(spec: ResidualSpec, location: Location, names: TensorNames) -> tuple[str, ...]:
    choices = [norms for norms in norm_choices(spec, location) if has_norms(norms, names)]
    if len(choices) == 1:
        return choices[0]
    if not choices and not spec.norm.affine:
        return ()
    seen = " and ".join(norms[0] for norms in choices)
    raise BlockforgeError(
        f"cannot tell which tensors are the norm of a {spec.placement!r} block around "
        f"{shown(location.prefix)}{f' (there are {seen})' if seen else ''}; check the placement, "
        "put the model's config.json beside the weights, or name the norm's tensors with key_map="
    )


def norms_to_write(spec: Spec, location: Location, stated: Sequence[str]) -> tuple[str, ...]:
    """The paths that the user gave, or else those that most such models use."""
    if stated:
        if not len(set(stated)) == len(stated) == (count := len(spec.norm_names)):
            raise BlockforgeError(
                f"norms must name each of the block's {count}, not {shown(stated)}"
            )
        return tuple(stated)
    if location.norms or not (isinstance(spec, ResidualSpec) and spec.norm.affine):
        return location.norms
    if (choices := norm_choices(spec, location)) or any(map(is_norm, location.renamed)):
        return next(iter(choices), ())
    raise BlockforgeError(
        f"no known model keeps the norm of a {spec.placement!r} block beside an FFN at "
        f"{shown(location.prefix)}; give the FFN's own prefix, such as model.layers.0.mlp, or name "
        "the norm with norms="
    )
