"""Which of a folder's files are an adapter's."""

import os
from typing import Any

from blockforge.errors import BlockforgeError, listed
from blockforge.sources.folders import Folder
from blockforge.sources.headers import CONVERT_PICKLE
from blockforge.sources.model_config import ModelConfig, is_config_name, read_json

ADAPTER_CONFIG = "adapter_config.json"

_PEFT = "adapter_model.safetensors"
_MLX_LM = "adapters.safetensors"  # snapshots have the step's number in front
_DIFFUSERS = "pytorch_lora_weights.safetensors"
_PICKLES = {"adapter_model.bin": _PEFT, "pytorch_lora_weights.bin": _DIFFUSERS}


def is_adapter_file(folder: Folder, name: str) -> bool:
    is_named_so = name in (_PEFT, *_PICKLES) or name.endswith(_MLX_LM)
    return is_named_so and ADAPTER_CONFIG in folder.names


def is_mlx_lms(config: dict[str, Any]) -> bool:
    return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)


def has_peft_tensors(folder: Folder) -> bool:
    return _PEFT in folder.names or "adapter_model.bin" in folder.names


def has_peft_adapter(folder: Folder) -> bool:
    """mlx-lm's kind doesn't count: it is used only on request."""
    if ADAPTER_CONFIG not in folder.names:
        return False
    return has_peft_tensors(folder) or "peft_type" in read_json(folder.fetch(ADAPTER_CONFIG))


def adapter_config(folder: Folder, name: str = ADAPTER_CONFIG) -> ModelConfig | None:
    if name not in folder.names:
        return None
    return ModelConfig(folder.label_of(name), read_json(folder.fetch(name)))


def named_adapters_advice(folder: Folder) -> str:
    """To end a message: PEFT saves each adapter that is not named `default` in a subfolder."""
    end = f"/{ADAPTER_CONFIG}"
    if folder.is_remote:  # its names include those in subfolders
        found = [name.removesuffix(end) for name in folder.names if name.endswith(end)]
    else:
        found = [name for name in folder.names if os.path.exists(folder.fetch(name + end))]
    if not found:
        return ""
    return (
        f"; there are adapters in its subfolders ({listed(sorted(found))}), so name one, "
        f"as in {folder.label_of(min(found))}"
    )


def adapter_file(folder: Folder, chosen: str | None, config: ModelConfig | None) -> str | None:
    """The file with the adapter's tensors. None if there is a config alone."""
    if chosen:
        return None if is_config_name(chosen) else chosen
    usual = [_PEFT, _MLX_LM] if config else [_DIFFUSERS, _PEFT, _MLX_LM]
    if config and is_mlx_lms(config.data):
        usual.reverse()
    if found := [name for name in usual if name in folder.names]:
        return found[0]
    for pickle, converted in _PICKLES.items():
        if pickle in folder.names:
            advice = CONVERT_PICKLE.replace("model.safetensors", converted)
            raise BlockforgeError(f"{folder.label_of(pickle)} is a pickle. {advice}")
    if config:
        return None
    files = sorted(name for name in folder.names if name.endswith(".safetensors"))
    if all("/" in name for name in files) and (advice := named_adapters_advice(folder)):
        raise BlockforgeError(f"{folder.label} has no {ADAPTER_CONFIG}{advice}")
    if len(files) > 1:
        raise BlockforgeError(
            f"{folder.label} has no {ADAPTER_CONFIG}, and several files ({listed(files)}); "
            f"name the adapter's, as in {folder.label_of(files[0])}"
        )
    if not files:
        raise BlockforgeError(
            f"{folder.label} holds no adapter: it has neither {ADAPTER_CONFIG} nor a "
            f".safetensors file{folder.why_incomplete}"
        )
    return files[0]
