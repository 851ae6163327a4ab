"""What `import` prints: a model's specs, as its weights need them where those are at hand."""

from typing import Any

from blockforge.checkpoint.mismatches import errors_about
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.plan import find_stored_form
from blockforge.errors import BlockforgeError, listed
from blockforge.families.layers import ModelLayer
from blockforge.layouts.location import Location
from blockforge.spec import Spec


def describe_layer(model: OpenModel, layer: ModelLayer, residual: bool) -> Spec:
    """One layer's spec. The weights are looked at only if they may change it."""
    may_store_offset = any(key.startswith("offset_stored") for key in layer.entry)
    may_change = (residual and may_store_offset) or "quantization" in model.config
    return _described(model, layer, residual, may_change and model.has_weights)[0]


def describe_model(
    model: OpenModel, residual: bool
) -> tuple[dict[str, list[dict[str, Any]]], list[str]]:
    """Each distinct FFN of each stack with its layers, and a line for each kind left out."""
    stored = model.stored_layers() if model.has_weights else None
    layers = stored or [one for stack in model.stacks.values() for one in stack if one.has_ffn]
    alike: dict[tuple[str, Spec, str, str], list[int]] = {}
    refused: dict[tuple[str, str], list[str]] = {}
    for layer in layers:
        stack = layer.stack.name or "blocks"
        try:
            _config_spec(model, layer, residual)
        except BlockforgeError as error:
            refused.setdefault((stack, str(error)), []).append(str(layer.number))
            continue
        spec, location = _described(model, layer, residual, model.has_weights)
        prefix = layer.as_pattern(location.prefix)
        alike.setdefault((stack, spec, prefix, location.layout.name), []).append(layer.number)
    if not alike:
        raise BlockforgeError(
            next((why for _, why in refused), "no layer of this model has an FFN")
        )
    stacks: dict[str, list[dict[str, Any]]] = {}
    for (stack, spec, prefix, layout), numbers in alike.items():
        entry = {"layers": numbers, "prefix": prefix, "layout": layout, "ffn": spec.to_dict()}
        stacks.setdefault(stack, []).append(entry)
    return stacks, [
        f"{stack} {listed(numbers)}: {why}" for (stack, why), numbers in refused.items()
    ]


def _config_spec(model: OpenModel, layer: ModelLayer, residual: bool) -> Spec:
    with errors_about(model.require_config().label):
        return layer.spec(residual)


def _described(
    model: OpenModel, layer: ModelLayer, residual: bool, from_weights: bool
) -> tuple[Spec, Location]:
    if from_weights:
        spec = model.spec_of(layer, residual)
        spec, location = find_stored_form(model, spec, model.prefix_of(layer, spec))
    else:
        spec, location = _config_spec(model, layer, residual), layer.usual_location()
    if (model.config.get("dtype") or model.config.get("torch_dtype")) == "float16":
        spec = spec.replace(dtype="float16").replace(dtype=None)  # T5 gains its `out_dtype`
    return spec, location
