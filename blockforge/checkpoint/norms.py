"""Which tensors are the norms of a residual block, going by the names that known models use."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from blockforge.checkpoint.model import OpenModel
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.families.catalog import all_families
from blockforge.families.expressions import as_list
from blockforge.families.layers import entries_of, namings_of
from blockforge.layouts.location import Location, has_norms, is_norm
from blockforge.layouts.names import TensorNames, joined, parent_of, start_of
from blockforge.spec import ResidualSpec, Spec

_NORM = re.compile(r"(?P<path>(\w+\.)?\w*(norm|(?<![a-z])ln(?![a-z]))\w*)\.(weight|gamma)", re.I)
_CROSS_ATTENTION = ("attn2", "cross_attn", "encoder_attn", "multihead_attn")
_NUMBERED = re.compile(r"(?P<stem>.*\D)(?P<number>\d)")


class LayerNames(NamedTuple):
    """How a family names a layer, the FFN in it, the norms and any layer scale."""

    path: str
    module: str
    layouts: tuple[str, ...]
    norms: tuple[str, ...]
    layer_scale: str


@cache
def known_layer_names(placement: str) -> list[LayerNames]:
    """Those of language models come first, as they are what a user most likely means."""
    families = sorted(
        all_families().values(), key=lambda one: one["kind"] in ("vision", "audio", "diffusion")
    )
    found = (
        LayerNames(
            joined(root, path),
            module,
            tuple(as_list(entry["layout"])),
            tuple(entry.get("norms") or ()),
            entry.get("layer_scale") or "",
        )
        for family in families
        for case in entries_of(family)
        if case.get("residual") and case["residual"].get("placement", "pre") == placement
        for entry in namings_of(case)
        for root in ["", *(entry.get("roots") or ())]
        for path, module in product(as_list(entry["block"]), as_list(entry["module"]))
    )
    return list(dict.fromkeys(found))


def layers_like(spec: ResidualSpec, location: Location) -> list[tuple[str, LayerNames]]:
    """Known layers that have an FFN of this name, the likeliest first, each with its path here."""
    prefix, layout = location.prefix, location.layout.moe.get("form_of", location.layout.name)

    def unlikeness(layer: LayerNames) -> tuple[bool, bool, bool, int]:
        path = re.escape(joined(layer.path, layer.module)).replace(r"\{layer\}", "[0-9]+")
        matched = len(layer.path) if re.search(rf"(^|\.){path}$", prefix) else 0
        lacks_scale = spec.layer_scale and not layer.layer_scale
        return lacks_scale, not matched, layout not in layer.layouts, -matched

    alike = [
        one
        for one in known_layer_names(spec.placement)
        if (f".{prefix}".endswith(f".{one.module}") if one.module else layout in one.layouts)
    ]
    return [
        (prefix.removesuffix(one.module).removesuffix("."), one)
        for one in sorted(alike, key=unlikeness)
    ]


def norm_choices(spec: ResidualSpec, location: Location) -> list[tuple[str, ...]]:
    """The norms that known models keep beside an FFN of this name, the likeliest first."""
    choices = (
        tuple(joined(path, norm) for norm in layer.norms)
        for path, layer in layers_like(spec, location)
    )
    return list(dict.fromkeys(filter(None, choices)))


def with_norms(spec: Spec, location: Location, model: OpenModel) -> Location:
    """The location of an FFN, with those of the checkpoint's norms that the spec needs."""
    if not isinstance(spec, ResidualSpec):
        return location._replace(norms=())
    norms = location.norms
    if len(norms) != len(spec.norm_names):
        norms = _only_choice(spec, location, model)
    # Early BERT checkpoints call a norm's tensors gamma and beta.
    renamed = {
        f"{norm}.{ours}": f"{path}.{theirs}"
        for norm, path in zip(spec.norm_names, norms, strict=False)
        for ours, theirs in (("weight", "gamma"), ("bias", "beta"))
        if f"{path}.gamma" in model.names
    }
    return location._replace(norms=norms, renamed=renamed)


def _only_choice(spec: ResidualSpec, location: Location, model: OpenModel) -> tuple[str, ...]:
    names = model.names
    choices = [
        norms
        for norms in norm_choices(spec, location)
        if has_norms(norms, names) and not _may_be_anothers(norms[-1], names)
    ]
    if len(choices) == 1:
        return choices[0]
    if not choices and not spec.norm.affine:
        return ()
    candidates = {
        joined(path, found["path"]): None
        for path in sorted(location._replace(norms=()).layer_paths(spec))
        for name in names.under(path)
        if (found := _NORM.fullmatch(name.removeprefix(start_of(path))))
    }
    by_config = "" if model.config else " put the model's config.json beside the weights,"
    raise BlockforgeError(
        f"cannot tell which tensors are the norm of a {spec.placement!r} block around "
        f"{shown(location.prefix)}, whose layer has {listed(candidates, 12) or 'no norm'}; check "
        f'the placement,{by_config} or name it with key_map={{"norm": ...}}'
    )


def _may_be_anothers(norm: str, names: TensorNames) -> bool:
    """The FFN has the last of a layer's norms, after one for each attention."""

    def layer_has(*modules: str) -> bool:
        return any(names.under(joined(parent_of(norm), module)) for module in modules)

    has_two = layer_has(*_CROSS_ATTENTION)
    if norm.endswith("post_attention_layernorm"):  # it may lie between the two attentions
        return has_two and layer_has("self_attn")
    if not (found := _NUMBERED.fullmatch(norm)):
        return False
    stem, number = found["stem"], int(found["number"])
    is_first = number < 2 and not names.under(f"{stem}{number - 1}")
    is_last = not names.under(f"{stem}{number + 1}")
    # A third norm in a layer with one attention may lie anywhere.
    is_extra = number > 2 and not has_two and bool(names.under(f"{stem}{number - 1}"))
    return is_first or not is_last or is_extra or (number == 2 and has_two)


def norms_to_write(spec: Spec, location: Location, stated: Sequence[str]) -> tuple[str, ...]:
    """The paths that the user gave, or else those that most such models use."""
    if stated:
        are_names = isinstance(stated, Collection) and all(isinstance(n, str) for n in stated)
        count = len(spec.norm_names)
        if not (are_names and len(set(stated)) == len(stated) == count):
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
