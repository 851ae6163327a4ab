"""A GGUF model's metadata as a config, which families/table/gguf.yaml reads."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from blockforge.errors import BlockforgeError, shown
from blockforge.families.catalog import all_families
from blockforge.families.layers import stacks_of
from blockforge.sources.folders import Folder
from blockforge.sources.model_config import ModelConfig, embedded_config, find_config

_IN_LAYER = re.compile(r"(?:\w+\.)?blk\.([0-9]{1,3})\.(.+)")


def has_llama_cpp_names(names: Collection[str]) -> bool:
    """False for ComfyUI's diffusion models, which keep their own."""
    return any(map(_IN_LAYER.fullmatch, names))


def find_gguf_config(
    folder: Folder, label: str, metadata: Mapping[str, Any], names: Collection[str]
) -> ModelConfig:
    """The metadata, unless the tensors have the model's own names and its own config is at hand."""
    if not has_llama_cpp_names(names) and (
        own := embedded_config(metadata, label) or find_config(folder)
    ):
        return own
    config = _as_config(metadata, names)
    try:
        # Without its layers, nothing would stop a spec from adding a norm's offset again.
        stacks_of(config)
    except BlockforgeError as error:
        raise BlockforgeError(f"{label} has damaged metadata: {error}") from None
    return ModelConfig(label, config)


def require_plain_model(label: str, metadata: Mapping[str, Any]) -> None:
    """Refuse a file whose tensors are not a model's weights as they stand."""
    if (kind := metadata.get("general.type")) in ("adapter", "imatrix"):
        raise BlockforgeError(f"{label} is no model: its general.type is {shown(kind)}")
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise BlockforgeError(
            f"{label} has weights that need their input rotated first (prism.hadamard), "
            "and no block does that"
        )


def _as_config(metadata: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    in_layers = [(int(m[1]), m[2]) for name in names if (m := _IN_LAYER.fullmatch(name))]
    count = 1 + max((layer for layer, _ in in_layers), default=0)
    architecture = metadata.get("general.architecture")
    if (family := f"gguf/{architecture}") not in all_families() or not in_layers:
        return {
            "model_type": "gguf",
            "architecture": architecture or None,
            "has_llama_cpp_names": bool(in_layers),
            "block_count": count,
        }
    start = f"{architecture}."
    stated = {
        key.removeprefix(start).replace(".", "_"): value
        for key, value in metadata.items()
        if key.startswith(start)
    }
    # llama.cpp tells these from the tensors that it finds, not from the metadata.
    found = {
        "tensor_names": sorted({name for _, name in in_layers}),
        "mixture_layers": sorted({n for n, name in in_layers if name == "ffn_gate_inp.weight"}),
    }
    return {"block_count": count, **stated, **found, "model_type": family}
