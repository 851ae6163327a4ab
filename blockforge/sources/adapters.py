"""A PEFT adapter beside a model's weights, which transformers would apply and we cannot."""

import re
from typing import Any, NamedTuple

from blockforge.sources.folders import Folder
from blockforge.sources.model_config import read_json

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"

# Layers that are no part of an FFN: attention's projections, embeddings and heads.
_OUTSIDE_FFN = re.compile(
    r"(^|\.)("
    r"([qkvo]|qkv|out|q_[ab]|kv_b)_proj|kv_a_proj_with_mqa|[qkvo]|w[qkv]|W?qkv|[qkv]_lin|to_[qkv]"
    r"|(query|key|value)(_proj)?|query_key_value|c_attn|to_out\.0"
    r"|(attn|self_attn|attention|self_attention)\.(c_proj|proj|wo|dense|output\.dense)"
    r"|embed_tokens|word_embeddings|wte|lm_head|score|classifier|pre_classifier|pooler"
    r")$"
)
_IN_ATTENTION = re.compile(r"(attn\d*|attention)\.", re.IGNORECASE)


class Adapter(NamedTuple):
    layers: list[str] | None  # the ends of the paths of those it changes; None if it may be any

    @property
    def may_change_ffn(self) -> bool:
        return self.layers is None or not all(map(_OUTSIDE_FFN.search, self.layers))

    def may_change(self, tensor: str) -> bool:
        # transformers renames some of attention's layers as it loads, so all of them count.
        if self.layers is None or _IN_ATTENTION.search(tensor):
            return True
        return any(f".{layer}." in f".{tensor}" for layer in self.layers)


def find_adapter(folder: Folder) -> Adapter | None:
    """The folder's PEFT adapter. mlx-lm's own kind doesn't count: it is used only on request."""
    if ADAPTER_CONFIG not in folder.names:
        return None
    config = read_json(folder.fetch(ADAPTER_CONFIG))
    is_peft = "peft_type" in config or any(name in folder.names for name in ADAPTER_FILES)
    return Adapter(_changed_layers(config)) if is_peft else None


def _changed_layers(config: dict[str, Any]) -> list[str] | None:
    """None unless it is a LoRA that lists its layers. Text in place of a list is a pattern."""
    targets, replaced = config.get("target_modules"), config.get("modules_to_save") or []
    is_plain_lora = (
        config.get("peft_type") == "LORA"
        and config.get("bias") != "all"
        and not config.get("target_parameters")
        and not config.get("layer_replication")
    )
    if is_plain_lora and isinstance(targets, list) and isinstance(replaced, list):
        return [str(layer) for layer in targets + replaced]
    return None
