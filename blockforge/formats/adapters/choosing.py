"""Which adapter applies to a checkpoint, and to which base weights."""

import os
import re
from contextlib import suppress
from functools import cached_property

from blockforge.errors import BlockforgeError, shown
from blockforge.sources.adapter_files import (
    ADAPTER_CONFIG,
    adapter_config,
    adapter_file,
    has_peft_adapter,
    has_peft_tensors,
    is_adapter_file,
)
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import Folder, ModelSource, find_folder
from blockforge.sources.model_config import ModelConfig, is_config_name
from blockforge.sources.tensors import Tensors

# The names in `target_modules` of layers that are no part of an FFN.
_OUTSIDE_FFN = re.compile(
    r"(^|\.)("
    r"([qkvo]|qkv|out|q_[ab]|kv_b)_proj|kv_a_proj_with_mqa|[qkvo]|w[qkv]|W?qkv|[qkv]_lin|to_[qkv]"
    r"|(query|key|value)(_proj)?|query_key_value|c_attn|to_out\.0"
    r"|(attn|self_attn|attention|self_attention)\.(c_proj|proj|wo|dense|output\.dense)"
    r"|embed_tokens|word_embeddings|wte|lm_head|score|classifier|pre_classifier|pooler"
    r")$"
)


class AdapterFiles:
    def __init__(self, folder: Folder, is_requested: bool) -> None:
        self.folder, self.is_requested = folder, is_requested
        self._chosen = folder.chosen if is_requested else None
        self.label = folder.label_of(self._chosen)

    @cached_property
    def config(self) -> ModelConfig | None:
        chosen = self._chosen or ""
        return adapter_config(self.folder, chosen if is_config_name(chosen) else ADAPTER_CONFIG)

    @property
    def identity(self) -> str:
        """The same whether the user named its folder or its file."""
        file = None
        with suppress(BlockforgeError):  # merging reports it, with advice
            file = adapter_file(self.folder, self._chosen, self.config)
        return os.path.realpath(self.folder.label_of(file))

    def open(self) -> Tensors | None:
        """None if there is a config alone."""
        file = adapter_file(self.folder, self._chosen, self.config)
        return Checkpoint(self.folder, file) if file else None


def choose_adapter(base: Tensors, adapter: ModelSource | None) -> AdapterFiles | None:
    requested = None if adapter is None else AdapterFiles(find_folder(adapter), is_requested=True)
    folder = base.folder
    if not (folder and _is_whole(folder) and has_peft_adapter(folder)):
        return requested
    if requested and not _is_same_folder(folder, requested.folder):
        raise BlockforgeError(
            f"{folder.label} has a PEFT adapter of its own, so with {requested.label} there are "
            "two; name the base model's weights file, or merge the first adapter with PEFT"
        )
    return requested or AdapterFiles(folder, is_requested=False)


def named_base(given: Tensors, files: AdapterFiles | None) -> str | None:
    """The model that the adapter's config names, if transformers would load that one.

    It does so unless the adapter is in a folder on disk with a model. A Hub repository's other
    weights often have the adapter merged already.
    """
    folder = given.folder
    if not (files and folder and folder.chosen is None and has_peft_adapter(folder)):
        return None
    others = [name for name in folder.names if not is_adapter_file(folder, name)]
    has_weights = any(name.endswith((".safetensors", ".gguf")) for name in others)
    if (has_weights or "config.json" in others) and not (
        folder.is_remote and has_peft_tensors(folder)
    ):
        return None
    config = files.config.data if files.config else {}
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    advice = f"name the base model, and give {folder.label} with adapter= or --adapter"
    if not (name and isinstance(name, str)):
        raise BlockforgeError(f"{folder.label} is an adapter that names no base model; {advice}")
    try:
        source = f"{name}@{revision}" if revision and not os.path.exists(name) else name
        if _is_whole(base := find_folder(source)) and has_peft_adapter(base):
            raise BlockforgeError("that has an adapter too")
    except BlockforgeError as error:
        raise BlockforgeError(
            f"{folder.label} is an adapter for {shown(name)}: {error}; {advice}"
        ) from None
    return source


def attention_targets(files: AdapterFiles) -> re.Pattern[str] | None:
    """A pattern for the tensors that a LoRA may change, if its config shows that no FFN's are."""
    config = files.config.data if files.config else {}
    targets, replaced = config.get("target_modules"), config.get("modules_to_save") or []
    is_plain = config.get("peft_type") == "LORA" and config.get("bias") != "all"
    is_plain &= not (config.get("target_parameters") or config.get("layer_replication"))
    if not (is_plain and isinstance(targets, list) and isinstance(replaced, list)):
        return None
    layers = [str(layer) for layer in targets + replaced]
    if not all(map(_OUTSIDE_FFN.search, layers)):
        return None
    # transformers renames some of attention's layers as it loads, so all of them count.
    ends = (rf"(^|\.){re.escape(layer)}\." for layer in layers)
    return re.compile("|".join([r"(?i:attn\d*|attention)\.", *ends]))


def _is_whole(folder: Folder) -> bool:
    """False if the user named a weights file, which is then read as it is."""
    return folder.chosen is None or is_config_name(folder.chosen)


def _is_same_folder(one: Folder, other: Folder) -> bool:
    if ADAPTER_CONFIG not in other.names:
        return False
    return one.fetch(ADAPTER_CONFIG).parent.samefile(other.fetch(ADAPTER_CONFIG).parent)
