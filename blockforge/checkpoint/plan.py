"""Which stored tensors make up each of a block's, worked out and checked from headers alone."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from blockforge.checkpoint.key_map import MappedSite, checked_key_map, is_norm
from blockforge.checkpoint.metadata import Saved
from blockforge.checkpoint.mismatches import CheckpointError, find_mismatches
from blockforge.errors import BlockforgeError, Problem
from blockforge.families.layouts import OWN_LAYOUT, Slot, bare, find_layout
from blockforge.families.locating import locate
from blockforge.families.quantization import stored_packings
from blockforge.families.sites import Site, own_site
from blockforge.sources.checkpoint import Checkpoint
from blockforge.spec import Packing, Spec


class Plan(NamedTuple):
    checkpoint: Checkpoint
    spec: Spec  # the block as it is stored: quantized just where the checkpoint is
    slots: dict[str, Slot]
    overflows_float16: bool  # unless the last projection is float32


def plan_for(
    spec: Spec,
    checkpoint: Checkpoint,
    prefix: str = "",
    layout: str | None = None,
    key_map: Mapping[str, str] | None = None,
    names: Collection[str] | None = None,
) -> Plan:
    """The plan for a block at a prefix. `names` narrows the search to a part of the checkpoint."""
    names = checkpoint.names if names is None else names
    saved = Saved.from_metadata(checkpoint.metadata, checkpoint.label)
    config = None if saved else _config_of(checkpoint)
    with naming(checkpoint.label):
        if key_map:
            site = _mapped_site(spec, names, prefix, layout, config, key_map)
        elif saved:
            site = _site_in_saved(spec, names, prefix, layout, saved)
        else:
            site = locate(spec, names, prefix, layout, config, lambda n: checkpoint.entry(n).shape)
    stored = _as_stored(spec, site, checkpoint, saved)
    plan = checked_plan(stored, site, checkpoint, names)
    was_wide = (
        saved
        and saved.spec.replace(dtype="float16").has_float32_result
        and bare(spec).type != "moe"
    )
    return plan._replace(overflows_float16=True) if was_wide else plan


def checked_plan(
    spec: Spec, site: Site, checkpoint: Checkpoint, names: Collection[str] | None = None
) -> Plan:
    """The plan for a spec that describes the block exactly as it is stored."""
    if spec.type != "residual" and site.norms:
        site = site._replace(norms=())  # the norms around a bare FFN are not its concern
    with naming(checkpoint.label):
        slots = slots_at(site, spec)
    if problems := find_mismatches(spec, site, slots, checkpoint, names or checkpoint.names):
        raise CheckpointError(*problems)
    return Plan(checkpoint, spec, slots, site.layout.overflows_float16)


def slots_at(site: Site, spec: Spec) -> dict[str, Slot]:
    """The place of each of the block's tensors, for reading and for writing."""
    slots, packings = site.slots(spec), spec.packings()
    for key, slot in slots.items():
        packing = packings.get(key.removesuffix(".weight"))
        if slot.byte_blocks and (packing is None or packing.mode != "mxfp4"):
            raise BlockforgeError(
                f"layout {site.layout.name!r} has no place for {key} as {_described(packing)}; "
                "it holds mxfp4 weights with their scales"
            )
    return slots


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Put a file's name in front of errors from code that doesn't know it."""
    try:
        yield
    except BlockforgeError as error:
        problem = Problem((), "checkpoint-layout", f"{label}: {error}")
        raise CheckpointError(problem) from None


def _config_of(checkpoint: Checkpoint) -> dict[str, object] | None:
    return checkpoint.config.data if checkpoint.config else None


def _site_in_saved(
    spec: Spec, names: Collection[str], prefix: str, layout: str | None, saved: Saved
) -> Site:
    """A file from `save` says how it is laid out, so nothing need be guessed or asked."""
    site = saved.site
    if layout and (other := Site(site.prefix, find_layout(layout))).layout != site.layout:
        ffn = bare(saved.spec)
        if not other.layout.holds(ffn) or other.slots(ffn) != site.slots(ffn):
            raise BlockforgeError(f"it was saved in layout {site.layout.name!r}, not {layout!r}")
    is_same_kind = (spec.type, bare(spec).type) == (saved.spec.type, bare(saved.spec).type)
    if is_same_kind and prefix in ("", site.prefix):
        return site
    return locate(spec, names, prefix, site.layout.name)


def _mapped_site(
    spec: Spec,
    names: Collection[str],
    prefix: str,
    layout: str | None,
    config: dict[str, object] | None,
    key_map: Mapping[str, str],
) -> Site:
    key_map = checked_key_map(spec, key_map)
    if all(map(is_norm, key_map)):
        site = locate(bare(spec), names, prefix, layout, config)
    else:
        site = Site(prefix, find_layout(layout)) if layout else own_site(spec, prefix)
    mapped = MappedSite.over(site, spec, key_map, prefix, names)
    if not layout and site.layout.name == OWN_LAYOUT and mapped.has_usual_names(spec, prefix):
        # A model's names don't stop meaning what they do, such as a transposition, once mapped.
        site = locate(bare(spec), names, prefix, None, config)._replace(norms=site.norms)
        mapped = MappedSite.over(site, spec, key_map, prefix, names)
    mapped.require_distinct(spec)
    return mapped


def _as_stored(spec: Spec, site: Site, checkpoint: Checkpoint, saved: Saved | None) -> Spec:
    """The spec with the checkpoint's packings, which must be those it asks for, if it asks."""
    wanted = spec.packings()
    packed = site.packed(spec, checkpoint.names)
    if not packed:
        return spec.with_packings({})
    # Two packings can have equal shapes, so a record of them comes before the block's word.
    stored = _recorded_packings(spec, site, checkpoint, saved)
    if unknown := [path for path in packed if path not in stored and path not in wanted]:
        message = (
            f"{checkpoint.label}: {packed[unknown[0]]} is quantized, and no config.json beside it "
            "says how; give the spec its `quantization`"
        )
        raise CheckpointError(Problem(("quantization",), "checkpoint-quantization", message))
    with naming(checkpoint.label):
        found = spec.with_packings({path: (wanted | stored)[path] for path in packed})
    if wanted and (clashes := [path for path in stored if stored[path] != wanted.get(path)]):
        path = clashes[0]
        message = (
            f"{checkpoint.label}: {packed[path]} is {_described(stored[path])}, but the spec has "
            f"it {_described(wanted.get(path))}; leave `quantization` out to take the "
            f"checkpoint's, which is {json.dumps(found.to_dict()['quantization'])}"
        )
        raise CheckpointError(Problem(("quantization",), "checkpoint-quantization", message))
    return found


def _recorded_packings(
    spec: Spec, site: Site, checkpoint: Checkpoint, saved: Saved | None
) -> dict[str, Packing]:
    names = checkpoint.names
    if saved is None:
        config = _config_of(checkpoint) or {}
        if not (config.get("quantization") or config.get("quantization_config")):
            return {}
        with naming(checkpoint.label):
            return stored_packings(spec, site, names, config)
    layers = saved.site.packed(saved.spec, names)
    by_layer = {layers.get(path): packing for path, packing in saved.spec.packings().items()}
    packed = site.packed(spec, names)
    return {path: by_layer[layer] for path, layer in packed.items() if layer in by_layer}


def _described(packing: Packing | None) -> str:
    if packing is None:
        return "float"
    return f"{packing.bits}-bit {packing.mode} in groups of {packing.group_size}"
