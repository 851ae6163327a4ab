"""Which GGUF files of a folder are the model."""

import re

from blockforge.errors import BlockforgeError, listed
from blockforge.sources.adapter_files import is_adapter_file
from blockforge.sources.folders import Folder

_PART = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


def is_gguf(folder: Folder) -> bool:
    """Whether the user named a GGUF file, or a folder with such files and no safetensors."""
    if folder.chosen is None:
        others = [name for name in folder.visible_names if not is_adapter_file(folder, name)]
        is_config_alone = "config.json" in others and set(others).isdisjoint(_gguf_names(folder))
        has_safetensors = any(".safetensors" in name for name in others)
        return bool(_gguf_names(folder)) and not (has_safetensors or is_config_alone)
    if folder.chosen.lower().endswith((".gguf", ".safetensors", ".json")):
        return folder.chosen.lower().endswith(".gguf")
    _, read = folder.peek(folder.chosen)  # Ollama's files have no suffix
    return read(0, 4) == b"GGUF"


def model_parts(folder: Folder) -> list[str]:
    """The model's one file, or the parts that it is split into, in order."""
    parts = _parts_with(folder.chosen or _only_model(folder))
    if missing := [name for name in parts if name not in folder.names]:
        raise BlockforgeError(
            f"{folder.label} lacks {len(missing)} of the model's {len(parts)} parts: "
            f"{listed(missing)}{folder.why_incomplete}"
        )
    return parts


def _only_model(folder: Folder) -> str:
    names = _gguf_names(folder)
    # An mmproj file holds the vision or audio tower of the model beside it.
    names = [name for name in names if "mmproj" not in name.lower()] or names
    models = sorted({_PART.sub(r"\1-00001-of-\3\4", name) for name in names})
    if len(models) > 1 or "/" in models[0]:
        raise BlockforgeError(
            f"{folder.label} holds {len(models)} models or quantizations in GGUF "
            f"({listed(models)}); name one, as in {folder.label_of(models[0])}"
        )
    return models[0]


def _parts_with(name: str) -> list[str]:
    if not (part := _PART.fullmatch(name)) or not 1 <= int(part[2]) <= int(part[3]):
        return [name]
    return [f"{part[1]}-{n:05}-of-{part[3]}{part[4]}" for n in range(1, int(part[3]) + 1)]


def _gguf_names(folder: Folder) -> list[str]:
    return [name for name in folder.names if name.lower().endswith(".gguf") and name[0] != "."]
