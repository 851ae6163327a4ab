"""What a model's config says about the quantized weights beside it."""

from collections.abc import Collection, Mapping
from typing import Any

from blockforge.errors import BlockforgeError, SpecError, shown
from blockforge.families.sites import Site
from blockforge.spec import BlockSpec, Packing, QuantizationSpec

_MXFP4 = Packing(32, 4, "mxfp4")


def stored_packings(
    spec: BlockSpec, site: Site, names: Collection[str], config: Mapping[str, Any]
) -> dict[str, Packing]:
    """How each quantized projection is packed. Those without scales are float, and left out."""
    packed = site.packed(spec, names)
    settings = config.get("quantization") or config.get("quantization_config") or {}
    if not isinstance(settings, Mapping):
        raise BlockforgeError(f"the config's quantization is not a mapping: {shown(settings)}")
    if packed and config.get("quantize_activations"):
        raise BlockforgeError(
            "the config has `quantize_activations`, with which mlx-lm also rounds the inputs of "
            "each quantized layer, and no block does; remove it to quantize the weights alone"
        )
    method = settings.get("quant_method")
    if method == "mxfp4":
        return dict.fromkeys(packed, _MXFP4)
    if method is not None:
        raise BlockforgeError(
            f"the weights are quantized with {shown(method)}, which would be misread; "
            "use the model's float checkpoint, or one that mlx-lm has quantized"
        )
    if packed and not settings:
        raise BlockforgeError(
            f"{next(iter(packed.values()))} is quantized, but the config has no `quantization` "
            "that says how"
        )
    return {path: _packing(settings, module) for path, module in packed.items()}


def _packing(settings: Mapping[str, Any], module: str) -> Packing:
    # In mlx-lm, a layer's own settings replace the model's. Any that they omit get MLX's default.
    own = settings.get(module)
    chosen = own if isinstance(own, Mapping) else settings
    stated = {field: chosen.get(field) for field in Packing._fields}
    try:
        return QuantizationSpec.checked(stated).packing()
    except SpecError:
        message = f"the config's quantization of {module} is not one that MLX has: {stated}"
        raise BlockforgeError(message) from None
