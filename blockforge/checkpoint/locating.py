"""From a prefix to a block's location, for reading and for writing."""

from collections.abc import Mapping, Sequence
from typing import Any

from blockforge.checkpoint.metadata import Saved
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.norms import known_layer_names, norm_choices, with_norms
from blockforge.errors import BlockforgeError, shown
from blockforge.families.layers import layouts_in
from blockforge.layouts.catalog import OWN_LAYOUT, Layout, all_layouts, find_layout, float_ffn
from blockforge.layouts.key_map import (
    checked_key_map,
    ffn_names,
    in_full,
    is_known_layout,
    mappable_keys,
    require_distinct,
)
from blockforge.layouts.location import Location, best_locations, is_norm, own_location
from blockforge.layouts.names import joined
from blockforge.layouts.stored_tensor import EXPERT
from blockforge.sources.in_memory import InMemoryCheckpoint
from blockforge.spec import ResidualSpec, Spec


def checked_prefix(prefix: str | None) -> str:
    if not isinstance(prefix, str | None):
        raise BlockforgeError(f"prefix must be text such as 'layers.0.mlp', not {shown(prefix)}")
    return (prefix or "").rstrip(".")


def locate(
    model: OpenModel,
    spec: Spec,
    prefix: str = "",
    layout: str | None = None,
    key_map: Mapping[str, str] | None = None,
) -> Location:
    """Where a block lies in a model.

    The prefix is the FFN's. For a residual block it may also be that of the layer around it.
    """
    stated = None if layout is None else find_layout(layout)
    if model.saved:
        _require_saved_layout(model.saved, stated)
        stated, (saved_spec, saved_at) = model.saved.location.layout, model.saved
        is_same_kind = (spec.type, spec.ffn_spec.type) == (
            saved_spec.type,
            saved_spec.ffn_spec.type,
        )
        if is_same_kind and prefix in ("", saved_at.prefix) and not key_map:
            return saved_at
    if key_map:
        return _with_key_map(model, spec, prefix, stated, key_map)
    return with_norms(spec, _locate_ffn(model, spec, prefix, stated), model.names)


def _require_saved_layout(saved: Saved, stated: Layout | None) -> None:
    """A file from `save` says how it is laid out. Another layout must read it the same way."""
    ffn, actual = float_ffn(saved.spec), saved.location.layout
    if stated is None or stated == actual:
        return
    if stated.holds(ffn) and len({tuple(_forms(ffn, one)) for one in (stated, actual)}) == 1:
        return
    raise BlockforgeError(f"it was saved in layout {actual.name!r}, not {stated.name!r}")


def _forms(ffn: Spec, layout: Layout) -> Any:
    return Location("", layout).stored_tensors(ffn).values()


def _locate_ffn(model: OpenModel, spec: Spec, prefix: str, stated: Layout | None) -> Location:
    """By the model's family if it knows this prefix, and otherwise by the names."""
    if stated:
        Location(prefix, stated).stored_tensors(float_ffn(spec))  # says what it has no place for
        if stated.name == OWN_LAYOUT:
            return own_location(spec, prefix)
    usual = [
        location._replace(layout=stated or location.layout)
        for layer in model.layers_near(prefix)
        for location in layer.locations()
        if location.prefix == prefix
        or (spec.norm_names and location.prefix.rpartition(".")[0] == prefix)
    ]
    if found := best_locations(spec, usual, model.names):
        return found[0]
    return _by_names(model, spec, prefix, stated)


def _by_names(model: OpenModel, spec: Spec, prefix: str, stated: Layout | None) -> Location:
    names, prefixes = model.names, [prefix]
    if isinstance(spec, ResidualSpec):
        modules = dict.fromkeys(layer.module for layer in known_layer_names(spec.placement))
        prefixes += filter(names.under, (joined(prefix, module) for module in modules))
    layouts = [stated] if stated else [one for one in all_layouts().values() if not one.on_request]
    choices = [Location(at, one) for at in prefixes for one in layouts if one.name != OWN_LAYOUT]
    found = best_locations(
        spec, choices if stated else [own_location(spec, prefix), *choices], names
    )
    if not found:
        raise model.nothing_at(spec, prefix)
    is_certain = len(found) == 1 and found[0].layout.is_certain_from_names(spec)
    if stated or is_certain or not found[0].is_complete(spec, names):
        return found[0]
    usual = _family_layouts(model)
    of_family = best_locations(spec, [one for one in choices if one.layout.name in usual], names)
    if len(of_family) == 1 and of_family[0].is_complete(spec, names):
        return of_family[0]
    raise BlockforgeError(
        f"the names under {shown(found[0].prefix)} don't say how the tensors are arranged, as "
        "models transpose or fuse them in different ways; put a supported model's config.json "
        "beside the weights, or state the layout "
        f"({' or '.join(one.layout.name for one in found)})"
    )


def _family_layouts(model: OpenModel) -> set[str]:
    if "text_config" in model.config:  # other towers need not be laid out like the language model
        return set()
    layers = [layer for layers in model.known_layers.values() for layer in layers]
    return {layout.name for layer in layers for layout in layouts_in(layer.entry)}


def _with_key_map(
    model: OpenModel, spec: Spec, prefix: str, stated: Layout | None, key_map: Mapping[str, str]
) -> Location:
    def exists(name: str) -> bool:
        name = name.replace(EXPERT, "0")
        return name in model.names or f"{name}.weight" in model.names

    key_map = checked_key_map(key_map, mappable_keys(spec))
    renamed = in_full(key_map, prefix, lambda name: exists(name) > exists(joined(prefix, name)))
    if all(map(is_norm, renamed)) and not (stated and stated.name == OWN_LAYOUT):
        location = _locate_ffn(model, float_ffn(spec), prefix, stated)._replace(norms=())
    else:
        location = _start_at(spec, prefix, stated)
    return _renamed(model, spec, prefix, location._replace(renamed=renamed), stated)


def _start_at(spec: Spec, prefix: str, stated: Layout | None) -> Location:
    is_own = stated is None or stated.name == OWN_LAYOUT
    return Location(prefix, stated) if stated and not is_own else own_location(spec, prefix)


def _renamed(
    model: OpenModel | None, spec: Spec, prefix: str, location: Location, stated: Layout | None
) -> Location:
    """A known model's names keep their meaning, such as a transposition, when they are mapped."""
    if stated is None and location.layout.name == OWN_LAYOUT:
        names = ffn_names(location, spec)
        if is_known_layout(names, spec, prefix):
            model = model or OpenModel(InMemoryCheckpoint(dict.fromkeys(names)))  # type: ignore[arg-type]
            usual = _locate_ffn(model, float_ffn(spec), prefix, None)
            location = location._replace(prefix=usual.prefix, layout=usual.layout)
    require_distinct(location, spec)
    return location


def location_to_write(
    spec: Spec,
    prefix: str,
    layout: str | None = None,
    norms: Sequence[str] = (),
    key_map: Mapping[str, str] | None = None,
) -> Location:
    """Where to write a block. Norms that aren't named get the names that most such models use."""
    stated = None if layout is None else find_layout(layout)
    location = _start_at(spec, prefix, stated)
    location.stored_tensors(float_ffn(spec))  # says what the layout has no place for
    key_map = checked_key_map(key_map or {}, mappable_keys(spec))
    if norms:
        if len(set(norms)) != len(norms) or len(norms) != len(spec.norm_names):
            count = len(spec.norm_names)
            raise BlockforgeError(
                f"norms must name each of the block's {count}, not {shown(norms)}"
            )
        location = location._replace(norms=tuple(norms))
    elif isinstance(spec, ResidualSpec) and spec.norm.affine and not location.norms:
        location = location._replace(norms=_usual_norms(spec, location, any(map(is_norm, key_map))))
    if not key_map:
        return location
    root = prefix.partition(".")[0]
    renamed = in_full(key_map, prefix, lambda name: name.startswith(f"{root}."))
    return _renamed(None, spec, prefix, location._replace(renamed=renamed), stated)


def _usual_norms(spec: ResidualSpec, location: Location, are_mapped: bool) -> tuple[str, ...]:
    if (choices := norm_choices(spec, location)) or are_mapped:
        return choices[0] if choices else ()
    raise BlockforgeError(
        f"no known model keeps the norm of a {spec.placement!r} block beside an FFN at "
        f"{shown(location.prefix)}; give the FFN's own prefix, such as model.layers.0.mlp, or name "
        "the norm with norms="
    )
