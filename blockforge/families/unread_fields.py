"""The fields of a config that bear on the block although the family's entry does not read them.

Forks and conversions keep a family's `model_type` and add fields of their own. Passing over such a
field would give the plain family's block in place of the model's.
"""

import re
from collections.abc import Container, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from blockforge.activations import SPELLINGS
from blockforge.errors import shown
from blockforge.families.catalog import WRAPPER, Family
from blockforge.families.expressions import ConfigValues, as_list, fields_in
from blockforge.spec import MoESpec, ResidualSpec, Spec
from blockforge.spec.activations import GATED_NAMES, plain_spelling

MAX_LAYERS = 1000


class UnreadField(NamedTuple):
    path: str
    value: Any
    bears_on: str  # ffn, mixture or residual
    meaning: str | None = None  # the property that it states, where its name is a known one

    def __str__(self) -> str:
        return f"{shown(self.path)[1:-1]}: {shown(self.value)}"


def unread_fields(family: Family, config: Mapping[str, Any]) -> list[UnreadField]:
    """The fields that may describe another block than the entry does. `contradicting` decides."""
    read, values = fields_read_by(family), ConfigValues(config, family)
    known = {*read, *(family.get("ignores") or ())}
    lacks_width = not values.states(family["dim"])
    found = []
    for name, value in config.items():
        if name is WRAPPER:
            continue
        if name not in known:
            found.append(_judged(name, name, value) or (lacks_width and _as_size(name, value)))
        elif name in read and isinstance(value, Mapping):  # such as MPT's `ffn_config`
            unread = [key for key in value if f"{name}.{key}" not in read]
            found += [_judged(f"{name}.{key}", key, value[key]) for key in unread]
    for name, value in config.get(WRAPPER, {}).items():
        # A wrapper may repeat its language model's fields. Its `hidden_size` is the projector's.
        if name != "hidden_size" and value != config.get(name) and name not in known - read:
            found.append(_judged(name, name, value))
    for path, name, value in _per_layer(config):
        # `skip` lists the parts that a layer lacks.
        is_refused = name in read or (name == "skip" and value)
        found.append(UnreadField(path, value, "ffn") if is_refused else _judged(path, name, value))
    settings = config.get("quantization_config")
    if isinstance(settings, Mapping) and settings.get("quant_method") == "bitnet":
        # Unlike other methods, it is part of the model: the layers round their inputs too.
        found.append(UnreadField("quantization_config.quant_method", "bitnet", "ffn"))
    return [field for field in found if field] + _block_configs(config)


def contradicting(
    fields: list[UnreadField], spec: Spec, layer: int, has_mixtures: bool
) -> list[UnreadField]:
    """Those of the fields that do not agree with this layer's spec."""
    if not fields:
        return []
    ffn = spec.ffn_spec
    is_moe = isinstance(ffn, MoESpec)
    allowed = {
        "ffn": _ffn_values(ffn, spec.dim or 0) | {"has_mixtures": [has_mixtures, is_moe]},
        "mixture": _mixture_values(ffn, layer) if has_mixtures else _no_mixture_values(),
        "residual": _residual_values(spec) if isinstance(spec, ResidualSpec) else None,
    }
    return [field for field in fields if not _agrees(field, allowed[field.bears_on], layer)]


def fields_read_by(family: Family) -> set[str]:
    """The config fields that the entry's formulas read, under each of their names."""
    defaults, aliases = family["defaults"], family.get("aliases", {})
    read = fields_in({key: value for key, value in family.items() if key != "defaults"})
    while more := fields_in([defaults.get(name) for name in read]) - read:
        read |= more
    return read | {alias for name in read for alias in as_list(aliases.get(name, []))}


def bearing_of(name: str) -> tuple[str | None, str | None]:
    """The part of the block that a field of this name bears on, and the property that it states."""
    if name in _meanings():
        return _meanings()[name]
    words = _words(name)
    rules = (rule for rule in _vocabulary()["words"] if not words.isdisjoint(rule["any_of"]))
    return next((rule["bears_on"] for rule in rules), None), None


def _judged(path: str, name: object, value: Any) -> UnreadField | None:
    bears_on, meaning = bearing_of(str(name))
    if bears_on is None or value in (None, [], {}):
        return None
    is_factor = not _words(str(name)).isdisjoint(_vocabulary()["factor_words"])
    is_neutral = value in (0, "", "none") or (is_factor and value == 1 and value is not True)
    return None if is_neutral and not meaning else UnreadField(path, value, bears_on, meaning)


def _as_size(name: object, value: Any) -> UnreadField | None:
    """A field that may give the model's width under a name that is new to us."""
    words = _words(str(name))
    if type(value) not in (int, dict) or words.isdisjoint(_vocabulary()["size_words"]):
        return None
    is_elsewhere = any(not words.isdisjoint(rule["any_of"]) for rule in _vocabulary()["words"])
    return (
        None if is_elsewhere or not value else UnreadField(str(name), value, "ffn", "either_width")
    )


def _per_layer(config: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The path, name and value of the first override of each field in `per_layer_config`."""
    by_layer, seen = config.get("per_layer_config"), set()
    for layer, changes in by_layer.items() if isinstance(by_layer, Mapping) else ():
        for name, value in changes.items() if isinstance(changes, Mapping) else ():
            if (name, shown(value)) not in seen:
                seen.add((name, shown(value)))
                yield f"per_layer_config.{layer}.{name}", name, value


def _block_configs(config: Mapping[str, Any]) -> list[UnreadField]:
    """What Nemotron-NAS's `block_configs` say about an FFN, beyond its kind and its width."""
    blocks, found = config.get("block_configs"), dict[str, UnreadField]()
    for layer, block in enumerate(blocks) if isinstance(blocks, list) else ():
        ffn = block.get("ffn") if isinstance(block, Mapping) else None
        for name, value in ffn.items() if isinstance(ffn, Mapping) else ():
            if value and name not in ("ffn_mult", "no_op", "replace_with_linear"):
                path = f"block_configs.{layer}.ffn.{name}"
                found.setdefault(name, UnreadField(path, value, "ffn"))
    return list(found.values())


Allowed = dict[str, Container[Any]]


def _agrees(field: UnreadField, allowed: Allowed | None, layer: int) -> bool:
    value, meaning = field.value, field.meaning
    if allowed is None:  # a field of the norm, where only the FFN is asked for
        return True
    if meaning is None:
        return False
    if meaning not in allowed:  # as with routing fields in a dense layer
        return True
    if isinstance(value, list) and layer < len(value):
        value = value[layer]
        meaning = "is_mixture" if meaning == "mixture_period" else meaning
    return (plain_spelling(value) if isinstance(value, str) else value) in allowed[meaning]


def _ffn_values(ffn: Spec, dim: int) -> Allowed:
    dense: Any = ffn.expert if isinstance(ffn, MoESpec) else ffn
    is_gated, activation = dense.type == "gated", dense.activation
    names = [name for name, ours in SPELLINGS.items() if ours == activation]
    if is_gated:  # `geglu` stands for either GELU
        meant = (activation, activation.removesuffix("_tanh"))
        names += [name for name, ours in GATED_NAMES.items() if ours in meant]
    return {
        "dim": [dim],
        "inner_dim": [dense.inner_dim],
        "either_width": [dim, dense.inner_dim],
        "mult": [dense.inner_dim / dim],
        "activation": [*names, "default", "original"],
        "is_gated": [is_gated],
        "is_swiglu": [is_gated and activation == "silu"],
        "bias": [dense.bias],
        "no_bias": [not dense.bias],
        "clamp": [getattr(dense, "clamp", None) or 0],
    }


def _mixture_values(ffn: Spec, layer: int) -> Allowed:
    if not isinstance(ffn, MoESpec):
        return {
            "is_mixture": [False, "dense"],
            "first_mixture": range(layer + 1, MAX_LAYERS + 1),
            "mixture_period": [1],
        }
    width, shared = ffn.expert.inner_dim or 1, (ffn.shared and ffn.shared.inner_dim) or 0
    greedy = "group_limited_greedy" if ffn.groups else "greedy"
    return {
        "is_mixture": [True, "sparse"],
        "first_mixture": range(layer + 1),
        "mixture_period": [1],
        "num_experts": [ffn.num_experts],
        "top_k": [ffn.top_k],
        "expert_dim": [width],
        "shared_dim": [shared],
        "shared_count": [shared / width, shared > 0],  # nemotron_h counts a wide one as 1
        "has_shared": [shared > 0],
        # dots1 gives its way of choosing as its scoring function.
        "score": [ffn.score, *["noaux_tc"] * (ffn.score == "sigmoid")],
        "choice": ["noaux_tc" if ffn.selection_bias else greedy],
        "renormalize": [ffn.renormalize],
        "scale": [ffn.scale],
        "selection_bias": [ffn.selection_bias],
        "group_count": [ffn.groups.count] if ffn.groups else [0, 1],
        "group_top_k": [ffn.groups.top_k] if ffn.groups else [0, 1],
    }


def _no_mixture_values() -> Allowed:
    """In a dense family, the fields of mixtures may be 0, 1, true or false, but no more."""
    return dict.fromkeys(_vocabulary()["mixture"], (0, 1)) | {"is_mixture": [False, "dense"]}


def _residual_values(spec: ResidualSpec) -> Allowed:
    norm = spec.norm
    names = [norm.type, f"{norm.type}_norm", f"{norm.type}norm", f"low_precision_{norm.type}norm"]
    return {
        "eps": [norm.eps],
        "norm_type": names,
        "is_rms": [norm.type == "rms"],
        "is_pre_norm": [spec.has_norm_before_ffn],
        "affine": [norm.affine],
        "norm_bias": [norm.bias],
        "offset": [norm.offset],
        "branch_scale": [spec.scale],
    }


def _words(name: str) -> set[str]:
    return {name, *re.findall("fp32|[a-z]+", name.lower())}


@cache
def _vocabulary() -> dict[str, Any]:
    return dict(
        yaml.load(Path(__file__).with_name("field_names.yaml").read_bytes(), yaml.CSafeLoader)
    )


@cache
def _meanings() -> dict[str, tuple[str, str]]:
    parts = {part: _vocabulary()[part] for part in ("ffn", "mixture", "residual")}
    return {
        name: (part, meaning)
        for part, meanings in parts.items()
        for meaning, names in meanings.items()
        for name in names
    }
