"""How a checkpoint's quantized layers are packed, by its config, its metadata or its shapes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from blockforge.checkpoint.mismatches import CheckpointError, errors_about
from blockforge.checkpoint.model import OpenModel
from blockforge.errors import BlockforgeError, Problem, SpecError
from blockforge.formats.quantized.settings import require_readable, settings_by_shapes, settings_in
from blockforge.layouts.location import Location
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.sources.tensors import Tensors
from blockforge.spec import Packing, QuantizationSpec, Spec

_MXFP4 = Packing(32, 4, "mxfp4")


def with_stored_packings(model: OpenModel, spec: Spec, location: Location) -> Spec:
    """The spec, quantized just where and how the checkpoint is.

    A spec that states a `quantization` must agree with the checkpoint's record of its own. Two
    packings can have equal shapes, so the shapes would not always show a disagreement.
    """
    wanted, packed = spec.packings(), location.packed_layers(spec, model.names)
    with errors_about(model.label):
        recorded = _recorded(model, spec, location, packed) if packed else {}
    if unknown := [path for path in packed if path not in recorded and path not in wanted]:
        raise _disagreement(
            f"{model.label}: {packed[unknown[0]]} is quantized, but there is no `quantization` "
            "in a config.json beside it to say how; give the spec its `quantization`"
        )
    with errors_about(model.label):
        stored = spec.with_packings({path: (wanted | recorded)[path] for path in packed})
    _require_as_wanted(spec, stored, recorded, packed, model.label)
    return stored


def packings_of_codes(
    checkpoint: Tensors, spec: Spec, tensors: Mapping[str, StoredTensor], from_headers: bool
) -> dict[str, Packing]:
    """The projections that keep another library's codes, because MLX can hold them."""
    kept, names, wanted = {}, {}, spec.packings()
    for path in spec.projections():
        stored = tensors[f"{path}.weight"]
        first = checkpoint.encoding_of(stored.names[0])
        if not (first and first.packing) or stored.transposed or stored.unit_axes:
            continue
        if all(  # the experts are one array, so one that must be floats makes them all so
            (one := checkpoint.encoding_of(name))
            and one.packing == first.packing
            and (one.is_likely_exact if from_headers else one.is_exact())
            for name in stored.names
        ):
            is_met = path in wanted and first.allows(wanted[path])
            kept[path] = wanted[path] if is_met else first.packing
            names[path] = stored.names[0].removesuffix(".weight")
    if kept:
        _require_as_wanted(spec, spec.with_packings(kept), kept, names, checkpoint.label)
    return kept


def _require_as_wanted(
    spec: Spec, stored: Spec, found: Mapping[str, Packing], layers: Mapping[str, str], label: str
) -> None:
    """Quantizing a second time would add a second error, so it is never done in passing."""
    wanted = spec.packings()
    for path, packing in found.items() if wanted else ():
        if packing != wanted.get(path):
            raise _disagreement(
                f"{label}: {layers[path]} is {packing}, but the spec has it "
                f"{wanted.get(path) or 'float'}; leave `quantization` out to take the "
                f"checkpoint's, which is {json.dumps(stored.to_dict()['quantization'])}"
            )


def _disagreement(message: str) -> CheckpointError:
    return CheckpointError(Problem(("quantization",), "checkpoint-quantization", message))


def _recorded(
    model: OpenModel, spec: Spec, location: Location, packed: Mapping[str, str]
) -> dict[str, Packing]:
    """The packing of each projection in `packed`, as far as the checkpoint tells."""
    if saved := model.saved:
        layers = saved.location.packed_layers(saved.spec, model.names)
        by_layer = {layers.get(path): packing for path, packing in saved.spec.packings().items()}
        return {path: by_layer[layer] for path, layer in packed.items() if layer in by_layer}
    if model.checkpoint.folder is None:  # arrays in memory have no config to ask
        return {path: _by_shapes(model, spec, location, path) for path in packed}
    settings = settings_in(model.config)
    if not (settings or _is_from_mflux(model.checkpoint)):
        return {}
    require_readable(settings)
    if model.config.get("quantize_activations"):
        raise BlockforgeError(
            "the config has `quantize_activations`, with which mlx-lm also rounds the inputs of "
            "each quantized layer, and no block does; remove it to quantize the weights alone"
        )

    def packing(path: str, layer: str) -> Packing:
        # In mlx-lm, a layer's own settings win. Without any, it goes by the shapes, since the
        # config may list a layer under a name that has changed since. The shapes leave one
        # packing if the input width is certain, which the last projection's rows make it.
        if not isinstance(own := settings.get(layer), Mapping) and spec.dim == spec.dim_out:
            with suppress(BlockforgeError):  # with the config's packing, the plan names the cause
                return _by_shapes(model, spec, location, path)
        return _by_config(own if isinstance(own, Mapping) else settings, layer)

    return {path: packing(path, layer) for path, layer in packed.items()}


def _is_from_mflux(checkpoint: Tensors) -> bool:
    """mflux writes no config, but marks each of its shards."""
    folder, metadata = checkpoint.folder, checkpoint.metadata
    if folder and not metadata and "0.safetensors" in folder.names:
        metadata = folder.header("0.safetensors").metadata
    return "quantization_level" in metadata


def _by_config(settings: Mapping[str, Any], layer: str) -> Packing:
    """What the settings omit gets MLX's default."""
    stated = {field: settings.get(field) for field in Packing._fields}
    if (method := settings.get("quant_method")) in ("mxfp4", "mxfp8"):
        stated = {"mode": method}
    return _checked(stated, f"the config's quantization of {layer}")


def _by_shapes(model: OpenModel, spec: Spec, location: Location, path: str) -> Packing:
    """With the input width known from the spec, the shapes leave only one packing."""
    weight, scales = (location.stored_tensor(spec, f"{path}.{n}") for n in ("weight", "scales"))
    assert weight and scales
    if weight.byte_blocks or weight.names[0] not in model.names:  # a missing one is reported later
        return _MXFP4
    width, entry = spec.projections()[path].inputs, model.checkpoint.entry
    stated = settings_by_shapes(entry(weight.names[0]), entry(scales.names[0]), width)
    return _checked(stated, f"for an input width of {width}, the packing of {weight.names[0]}")


def _checked(stated: Mapping[str, Any], what: str) -> Packing:
    try:
        return QuantizationSpec.checked(stated).packing()
    except SpecError:
        raise BlockforgeError(f"{what} is not one that MLX has: {stated}") from None
