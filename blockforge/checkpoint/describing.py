"""What `import` prints: a model's specs, as its weights need them where those are at hand."""

import re
from collections.abc import Sequence
from typing import Any

from blockforge.checkpoint.mismatches import errors_about
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.plan import find_stored_form
from blockforge.errors import BlockforgeError, listed
from blockforge.families.choosing import Layer
from blockforge.families.layers import ModelLayer
from blockforge.layouts.key_map import key_map_of
from blockforge.layouts.location import Location
from blockforge.spec import Spec


def describe_layer(model: OpenModel, layer: Layer, residual: bool) -> Spec:
    """One layer's spec. The weights are looked at only if they may change it."""
    entry = layer.entry if isinstance(layer, ModelLayer) else {}
    may_store_offset = any(key.startswith("offset_stored") for key in entry)
    may_change = (residual and may_store_offset) or "quantization" in model.config
    return _described(model, layer, residual, may_change and model.has_weights)[0]


def describe_model(
    model: OpenModel, residual: bool
) -> tuple[dict[str, list[dict[str, Any]]], list[str]]:
    """Each distinct FFN of each stack with its layers, and a line for each kind left out."""
    alike: dict[tuple[str, Spec, str], dict[str, Any]] = {}
    refused: dict[tuple[str, str], list[str]] = {}
    for name, layer in model.stored_layers():
        stack = name or "blocks"
        try:
            _config_spec(model, layer, residual)
        except BlockforgeError as error:
            refused.setdefault((stack, str(error)), []).append(str(layer.number))
            continue
        spec, location = _described(model, layer, residual, model.has_weights)
        where: dict[str, Any] = {"prefix": _as_pattern(location.prefix, layer, model.stacks[name])}
        where["layout"] = location.layout.name
        if not isinstance(layer, ModelLayer) and (key_map := key_map_of(location)):
            where["key_map"] = key_map
        entry = {"layers": [], **where, "ffn": spec.to_dict()}
        alike.setdefault((stack, spec, repr(where)), entry)["layers"].append(layer.number)
    if not alike:
        _, commonest = max(refused, key=lambda kind: len(refused[kind]))
        raise BlockforgeError(commonest)
    stacks: dict[str, list[dict[str, Any]]] = {}
    for (stack, _, _), entry in alike.items():
        stacks.setdefault(stack, []).append(entry)
    return stacks, [
        f"{stack} {listed(numbers)}: {why}" for (stack, why), numbers in refused.items()
    ]


def _as_pattern(prefix: str, layer: Layer, stack: Sequence[Layer]) -> str:
    """A prefix with `{layer}` for the layer's number, which need not be the only number in it."""
    places = re.finditer(rf"(?<![^.]){layer.number}(?![^.])", prefix)
    patterns = [f"{prefix[: at.start()]}{{layer}}{prefix[at.end() :]}" for at in places]

    def fits_others(pattern: str) -> bool:
        return any(
            pattern.replace("{layer}", str(other.number)) == other.usual_location().prefix
            for other in stack
            if other is not layer and other.has_ffn
        )

    return max(patterns, key=fits_others) if patterns[1:] else next(iter(patterns), prefix)


def _config_spec(model: OpenModel, layer: Layer, residual: bool) -> Spec:
    with errors_about(model.require_config().label):
        return layer.spec(residual)


def _described(
    model: OpenModel, layer: Layer, residual: bool, from_weights: bool
) -> tuple[Spec, Location]:
    if from_weights:
        spec = model.spec_of(layer, residual)
        spec, location = find_stored_form(model, spec, model.prefix_of(layer, spec))
    else:
        spec, location = _config_spec(model, layer, residual), layer.usual_location()
    if (model.config.get("dtype") or model.config.get("torch_dtype")) == "float16":
        spec = spec.replace(dtype="float16").replace(dtype=None)  # T5 gains its `out_dtype`
    return spec, location
