"""What a checkpoint says of its quantization, and the methods that are refused for it."""

from collections.abc import Mapping
from typing import Any

from blockforge.errors import BlockforgeError, shown
from blockforge.sources.headers import Entry
from blockforge.sources.model_config import parse_json, read_json
from blockforge.sources.tensors import Tensors

Settings = Mapping[str, Any]

FORMAT_ADVICE = (
    "use the model's float checkpoint, or one in FP8, NVFP4, GPTQ, AWQ, GGUF or MLX's format"
)

_METHODS = (
    None,  # MLX's own, and older ModelOpt
    *("mxfp4", "mxfp8", "fp8", "fbgemm_fp8", "modelopt", "modelopt_fp4", "modelopt_mixed"),
    *("gptq", "awq", "compressed-tensors"),
)
# Fields that choose another arrangement of the same tensors, with the values that we read.
_VARIANTS: dict[str, dict[str, tuple[str, ...]]] = {
    "gptq": {"checkpoint_format": ("gptq", "gptq_v2"), "format": ("gptq", "gptq_v2")},
    "awq": {"version": ("gemm",), "format": ("gemm",), "backend": ("autoawq", "auto")},
    "compressed-tensors": {
        "format": (
            *("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized"),
            *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
        )
    },
}
# Files that the quantizers write beside the config, with the method that each implies.
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def settings_in(config: Mapping[str, Any]) -> Settings:
    """Empty if the config has none. MLX's come first, as a conversion may keep the older ones."""
    found = (
        config.get("quantization")
        or config.get("quantization_config")
        or mapping_at(config, "text_config").get("quantization_config")
        or config.get("compression_config")
        or {}
    )
    if not isinstance(found, Mapping):
        raise BlockforgeError(f"the config's quantization is not a mapping: {shown(found)}")
    return found


def find_settings(stored: Tensors) -> Settings:
    """Those of the config, with any more from the quantizer's own file or the file's metadata."""
    found = settings_in(stored.config.data) if stored.config else {}
    for name, method in _OWN_FILES.items():
        if stored.folder and name in stored.folder.names:
            own = {"quant_method": method} | read_json(stored.folder.fetch(name))
            if found.get("quant_method") in (None, own["quant_method"]):
                found = {**own, **mapping_at(own, "quantization"), **found}
    if not found and (text := stored.metadata.get("quantization_config")):
        return parse_json(text, "the `quantization_config` in its metadata")
    return found


def settings_by_shapes(codes: Entry, scales: Entry, inputs: int) -> dict[str, Any]:
    """The only packing of MLX's that could give these tensors, unchecked, for an input width."""
    bits = 32 * (codes.shape or (0,))[-1] / inputs
    group_size = inputs / ((scales.shape or (0,))[-1] or 1)
    mode = "affine" if scales.dtype != "uint8" else "nvfp4" if group_size == 16 else f"mxfp{bits:g}"
    return {"group_size": group_size, "bits": bits, "mode": mode}


def require_readable(settings: Settings) -> None:
    """Refuse, by its name, a method whose tensors we would misread."""
    if name := _unread_format(settings):
        raise BlockforgeError(
            f"the weights are quantized with {name}, which is not read; {FORMAT_ADVICE}"
        )


def require_plain_floats(config: Mapping[str, Any]) -> None:
    """Refuse the methods that change each call, even of a layer that is stored as floats.

    Under any other, such a layer is one that the quantizer left out, and it can be read.
    """
    settings = mapping_at(config, "quantization_config")
    if settings.get("quant_method") == "bitnet" or _transforms_of_activations(settings):
        require_readable(settings)


def _unread_format(settings: Settings) -> str | None:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "'bitsandbytes'"
    if (method := settings.get("quant_method")) not in _METHODS:
        return shown(method)
    for field, known in _VARIANTS.get(method or "", {}).items():
        if (value := settings.get(field)) is not None and str(value).lower() not in known:
            return f"{method} in its {field} {shown(value)}"
    if settings.get("is_marlin_format"):
        return "gptq in its format 'marlin'"
    if (algorithm := settings.get("quant_algo")) in ("INT4_AWQ", "W4A8_AWQ"):
        return f"ModelOpt's {algorithm}"
    if (sparse := mapping_at(settings, "sparsity_config").get("format")) not in (None, "dense"):
        return f"{method} in its sparse format {shown(sparse)}"
    if transforms := _transforms_of_activations(settings):
        return f"{method} and its transform {shown(transforms[0])} of the activations"
    return None


def _transforms_of_activations(settings: Settings) -> list[str]:
    """The names of compressed-tensors' transforms that are applied on each call."""
    groups = mapping_at(mapping_at(settings, "transform_config"), "config_groups")
    return [
        name
        for name in groups
        if isinstance(steps := mapping_at(groups, name).get("apply"), list)
        for step in steps
        if isinstance(step, Mapping) and step.get("location") in ("input", "output")
    ]


def mapping_at(settings: Settings, field: str) -> Settings:
    """A nested mapping, or an empty one where the field holds anything else."""
    return part if isinstance(part := settings.get(field), Mapping) else {}
