"""From a prefix to the location of a block in a checkpoint."""

from blockforge.checkpoint.layer_scales import with_layer_scale
from blockforge.checkpoint.metadata import Saved
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.norms import known_layer_names, with_norms
from blockforge.errors import BlockforgeError, shown
from blockforge.families.layers import layouts_in
from blockforge.layouts.catalog import (
    OWN_LAYOUT,
    Layout,
    all_layouts,
    find_layout,
    float_ffn,
    without_inner_norm,
)
from blockforge.layouts.key_map import (
    KeyMap,
    checked_key_map,
    ffn_names,
    in_full,
    is_known_layout,
    mappable_keys,
    passed_over,
    require_distinct,
)
from blockforge.layouts.location import (
    Location,
    best_locations,
    is_inner_norm,
    is_norm,
    is_vector,
    own_location,
)
from blockforge.layouts.names import joined, parent_of
from blockforge.layouts.stored_tensor import EXPERT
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
    key_map: KeyMap | None = None,
) -> Location:
    """Where a block lies in a model.

    The prefix is the FFN's. For a residual block it may also be that of the layer around it.
    """
    stated = None if layout is None else find_layout(layout)
    if model.saved:
        stated = _saved_layout(model.saved, stated)
        if not key_map and (location := _saved_location(model.saved, spec, prefix)):
            return with_layer_scale(spec, location, model.names)
    names = checked_key_map(key_map, mappable_keys(spec)) if key_map else {}
    if names:
        location = _with_key_map(model, spec, prefix, stated, names)
    else:
        location = with_norms(spec, _locate_ffn(model, spec, prefix, stated), model)
    if others := passed_over(key_map or {}):  # a name may be below the prefix or in full
        location = location._replace(passed_over=(*others, *(joined(prefix, n) for n in others)))
    return with_layer_scale(spec, location, model.names)


def _with_key_map(
    model: OpenModel, spec: Spec, prefix: str, stated: Layout | None, key_map: dict[str, str]
) -> Location:
    def exists(name: str) -> bool:
        name = name.replace(EXPERT, "0")
        return name in model.names or f"{name}.weight" in model.names

    renamed = in_full(key_map, prefix, lambda name: exists(name) > exists(joined(prefix, name)))
    location = stated_location(spec, prefix, stated)._replace(renamed=renamed)
    if not all(map(is_vector, renamed)) or (stated and stated.name == OWN_LAYOUT):
        return with_meaning_of_names(model, spec, prefix, location, stated)
    sought = without_inner_norm(float_ffn(spec)) if any(map(is_inner_norm, renamed)) else spec
    location = _locate_ffn(model, sought, prefix, stated)
    if any(map(is_norm, renamed)):
        return location._replace(norms=(), renamed=renamed)
    location = with_norms(spec, location, model)
    return location._replace(renamed={**location.renamed, **renamed})


def stated_location(spec: Spec, prefix: str, stated: Layout | None) -> Location:
    """The block in this layout, by default our own."""
    if stated is None or stated.name == OWN_LAYOUT:
        return own_location(spec, prefix)
    return Location(prefix, stated)


def with_meaning_of_names(
    model: OpenModel, spec: Spec, prefix: str, location: Location, stated: Layout | None
) -> Location:
    """A known model's names keep their meaning, such as a transposition, when they are mapped."""
    if stated is None and is_known_layout(ffn_names(location, spec), spec, prefix):
        usual = _locate_ffn(model, without_inner_norm(float_ffn(spec)), prefix, None)
        location = location._replace(prefix=usual.prefix, layout=usual.layout)
    require_distinct(location, spec)
    return location


def _saved_layout(saved: Saved, stated: Layout | None) -> Layout:
    """A file from `save` says how it is laid out. Another layout must read it the same way."""
    ffn, actual = float_ffn(saved.spec), saved.location.layout
    if stated and any(
        stated.stored_tensor(ffn, key) != actual.stored_tensor(ffn, key) for key in ffn.tensors()
    ):
        raise BlockforgeError(f"it was saved in layout {actual.name!r}, not {stated.name!r}")
    return actual


def _saved_location(saved: Saved, spec: Spec, prefix: str) -> Location | None:
    """Where the file says that the block lies, if this is that block or the FFN inside it."""
    at = saved.location
    if spec.ffn_spec.type != saved.spec.ffn_spec.type:
        return None
    if spec.type == saved.spec.type:
        return at if prefix in ("", at.prefix) else None
    of_ffn = {k.removeprefix("ffn."): name for k, name in at.renamed.items() if k[:4] == "ffn."}
    is_its_ffn = prefix == at.prefix and not isinstance(spec, ResidualSpec)
    return at._replace(norms=(), renamed=of_ffn) if is_its_ffn else None


def _locate_ffn(model: OpenModel, spec: Spec, prefix: str, stated: Layout | None) -> Location:
    """By the model's family if it knows this prefix, and otherwise by the names."""
    if stated:
        Location(prefix, stated).stored_tensors(float_ffn(spec))  # says what it has no place for
        if stated.name == OWN_LAYOUT:
            return own_location(spec, prefix)
    usual = [
        location._replace(layout=stated or location.layout)
        for layer in model.layers_near(prefix)
        for location in layer.locations(model.wrappers)
        if location.prefix == prefix or (spec.norm_names and parent_of(location.prefix) == prefix)
    ]
    if found := best_locations(spec, usual, model.names):
        return found[0]
    return _by_names(model, spec, prefix, stated)


def _by_names(model: OpenModel, spec: Spec, prefix: str, stated: Layout | None) -> Location:
    names, prefixes = model.names, [prefix]
    if isinstance(spec, ResidualSpec):
        modules = dict.fromkeys(layer.module for layer in known_layer_names(spec.placement))
        prefixes += filter(names.under, (joined(prefix, module) for module in modules))
    by_names = [one for one in all_layouts().values() if one.is_chosen_by_names(spec)]
    layouts = [stated] if stated else by_names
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
    by_config = "" if model.config else "put the model's config.json beside the weights, or "
    raise BlockforgeError(
        f"the names under {shown(found[0].prefix)} don't say how the tensors are arranged, as "
        f"models transpose or fuse them in different ways; {by_config}state the layout "
        f"({' or '.join(one.layout.name for one in found)})"
    )


def _family_layouts(model: OpenModel) -> set[str]:
    if "text_config" in model.config:  # other towers need not be laid out like the language model
        return set()
    layers = [layer for layers in model.known_layers.values() for layer in layers]
    return {layout.name for layer in layers for layout in layouts_in(layer.entry)}
