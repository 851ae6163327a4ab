"""Which layout and which norms go with a prefix that a user names."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

from blockforge.errors import BlockforgeError, shown
from blockforge.families.catalog import all_families, find_family
from blockforge.families.expressions import as_list
from blockforge.families.layers import ModelLayer, ShapeOf, layers_of, layouts_in, variants_of
from blockforge.families.layouts import OWN_LAYOUT, Layout, all_layouts, bare, find_layout, joined
from blockforge.families.sites import Site, best_sites, has_norms, is_complete, nothing_at, own_site
from blockforge.spec import BlockSpec, ResidualSpec


def locate(
    spec: BlockSpec,
    names: Collection[str],
    prefix: str = "",
    layout: str | None = None,
    config: Mapping[str, Any] | None = None,
    shape_of: ShapeOf = lambda name: (),
) -> Site:
    """The site of a block among a checkpoint's names.

    The prefix is the FFN's. For a residual block it may also be that of the layer around it.
    """
    chosen = None if layout is None else find_layout(layout)
    if chosen:
        Site(prefix, chosen).slots(bare(spec))  # says what the layout has no place for
        if chosen.name == OWN_LAYOUT:
            return own_site(spec, prefix)
    layers = _layers_in(json.dumps(config or {}))
    if isinstance(spec, ResidualSpec) and spec.norm.offset:
        _require_offset_apart(layers, names, shape_of)
    numbered = [layer for layer in layers if str(layer.number) in prefix.split(".")]
    known = [site for layer in numbered for site in layer.sites() if _is_at(spec, site, prefix)]
    if chosen:
        known = [site._replace(layout=chosen) for site in known]
    if found := best_sites(spec, known, names):
        return _with_norms(spec, found[0], names)
    # A multimodal model's other towers need not have the layout of its language model.
    usual = [] if "text_config" in (config or {}) else layers
    site = _by_names(spec, names, prefix, chosen, usual)
    return _with_norms(spec, site, names)


def _by_names(
    spec: BlockSpec,
    names: Collection[str],
    prefix: str,
    chosen: Layout | None,
    usual: list[ModelLayer],
) -> Site:
    """The site that the names alone point to. Where they leave it open, the model's usual one."""
    prefixes = [prefix]
    if isinstance(spec, ResidualSpec):
        prefixes += dict.fromkeys(joined(prefix, one.module) for one in _blocks(spec.placement))
    layouts = [chosen] if chosen else [one for one in all_layouts().values() if not one.on_request]
    sites = [Site(at, one) for at in prefixes for one in layouts if one.name != OWN_LAYOUT]
    found = best_sites(spec, sites if chosen else [own_site(spec, prefix), *sites], names)
    if not found:
        raise nothing_at(spec, prefix, names)
    is_settled = len(found) == 1 and found[0].layout.settled_by_names(spec)
    if chosen or is_settled or not is_complete(spec, found[0], names):
        return found[0]
    known = {one.name for layer in usual for one in layouts_in(layer.entry)}
    of_model = best_sites(spec, [site for site in sites if site.layout.name in known], names)
    if len(of_model) == 1 and is_complete(spec, of_model[0], names):
        return of_model[0]
    raise BlockforgeError(
        f"the names under {shown(found[0].prefix)} don't say how the tensors are arranged, as "
        "models transpose or fuse them in different ways; put a supported model's config.json "
        "beside the weights, or state the layout "
        f"({' or '.join(site.layout.name for site in found)})"
    )


@lru_cache(1)  # a checkpoint's every layer may be asked about
def _layers_in(config: str) -> list[ModelLayer]:
    layers: list[ModelLayer] = []
    with suppress(BlockforgeError):  # a hand-written spec needs no family
        family, text_config = find_family(json.loads(config))
        for stack in family.get("stacks") or [None]:
            layers += layers_of(family, text_config, stack)
    return layers


def _require_offset_apart(
    layers: list[ModelLayer], names: Collection[str], shape_of: ShapeOf
) -> None:
    if layers and layers[0].has_offset_stored(names, shape_of):
        raise BlockforgeError(
            "mlx-lm has added the norm's offset to these weights; remove `offset` from the spec"
        )


def _is_at(spec: BlockSpec, site: Site, prefix: str) -> bool:
    around = isinstance(spec, ResidualSpec) and site.prefix.rpartition(".")[0] == prefix
    return site.prefix == prefix or around


class _KnownBlock(NamedTuple):
    """How a family names a layer, the FFN in it and the norms."""

    path: str
    module: str
    layouts: list[str]
    norms: list[str]


@cache
def _blocks(placement: str) -> list[_KnownBlock]:
    return [
        _KnownBlock(path, module, as_list(entry["layout"]), entry["norms"])
        for family in all_families().values()
        for entry in variants_of(family)
        if "residual" in entry and entry["residual"].get("placement", "pre") == placement
        for path, module in product(as_list(entry["block"]), as_list(entry["module"]))
    ]


def _norm_choices(spec: ResidualSpec, site: Site) -> list[tuple[str, ...]]:
    """The norms that known models keep beside an FFN of this name, the likeliest first."""
    layout = site.layout.moe.get("form_of", site.layout.name)

    def remoteness(block: _KnownBlock) -> tuple[bool, bool]:
        path = re.escape(joined(block.path, block.module)).replace(r"\{layer\}", "[0-9]+")
        return not re.search(rf"(^|\.){path}$", site.prefix), layout not in block.layouts

    choices = [
        tuple(joined(site.prefix.removesuffix(module).removesuffix("."), norm) for norm in norms)
        for _, module, layouts, norms in sorted(_blocks(spec.placement), key=remoteness)
        if (f".{site.prefix}".endswith(f".{module}") if module else layout in layouts)
    ]
    return list(dict.fromkeys(filter(None, choices)))


def _with_norms(spec: BlockSpec, site: Site, names: Collection[str]) -> Site:
    if not isinstance(spec, ResidualSpec):
        return site._replace(norms=())
    if len(site.norms) == len(spec.norm_names):
        return site.with_norms(site.norms, names)
    choices = [norms for norms in _norm_choices(spec, site) if has_norms(norms, names)]
    if len(choices) == 1:
        return site.with_norms(choices[0], names)
    if not choices and not spec.norm.affine:
        return site._replace(norms=())
    seen = " and ".join(norms[0] for norms in choices)
    raise BlockforgeError(
        f"cannot tell which tensors are the norm of a {spec.placement!r} block around "
        f"{shown(site.prefix)}{f' (there are {seen})' if seen else ''}; check the placement, put "
        "the model's config.json beside the weights, or name the norm's tensors with key_map="
    )


def site_to_write(
    spec: BlockSpec, prefix: str, layout: str | None = None, norms: Sequence[str] = ()
) -> Site:
    """Where to write a block. Norms that aren't named get the names that most such models use."""
    site = Site(prefix, find_layout(layout or OWN_LAYOUT))
    site.slots(bare(spec))  # says what the layout has no place for
    if site.layout.name == OWN_LAYOUT:
        site = own_site(spec, prefix)
    if norms:
        count = len(spec.norm_names) if isinstance(spec, ResidualSpec) else 0
        if len(set(norms)) != count or len(norms) != count:
            raise BlockforgeError(
                f"norms must name each of the block's {count}, not {shown(norms)}"
            )
        return site._replace(norms=tuple(norms))
    if site.norms or not isinstance(spec, ResidualSpec) or not spec.norm.affine:
        return site
    if choices := _norm_choices(spec, site):
        return site._replace(norms=choices[0])
    raise BlockforgeError(
        f"no known model keeps the norm of a {spec.placement!r} block beside an FFN at "
        f"{shown(prefix)}; give the FFN's own prefix, such as model.layers.0.mlp, or name the "
        "norm with norms="
    )
