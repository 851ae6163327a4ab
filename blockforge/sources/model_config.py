"""Finding and reading the JSON files that come with a model's weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from blockforge.errors import BlockforgeError, shown
from blockforge.sources.folders import Folder
from blockforge.sources.headers import IS_LFS_POINTER, LFS_POINTER, MLX_FLOATS

MAX_JSON_BYTES = 32 * 2**20

_CONFIG_NAMES = ("config.json", "params.json")


class ModelConfig(NamedTuple):
    label: str
    data: dict[str, Any]

    @property
    def dtype(self) -> str | None:
        """The float type that it gives the model, if MLX computes in that one."""
        stated = (
            part.get(field)
            for part in (self.data, self.data.get("text_config"))
            if isinstance(part, dict)
            for field in ("dtype", "torch_dtype")
        )
        return next((dtype for dtype in stated if dtype in MLX_FLOATS), None)


def find_config(folder: Folder) -> ModelConfig | None:
    """The JSON file that was named, the config inside the named weights, or the one beside them.

    In a folder with no config, a lone weights file counts as named.
    """
    beside = [name for name in _CONFIG_NAMES if name in folder.names]
    chosen = folder.chosen or ("" if beside else _lone_weights(folder))
    metadata = folder.header(chosen).metadata if chosen.endswith(".safetensors") else {}
    if embedded := embedded_config(metadata, folder.label_of(chosen)):
        return embedded
    names = [chosen] if is_config_name(chosen) else beside
    if not names:
        return None
    return ModelConfig(folder.label_of(names[0]), read_json(folder.fetch(names[0])))


def embedded_config(metadata: Mapping[str, Any], file_label: str) -> ModelConfig | None:
    """A single file may carry its config in its metadata, as Lightricks' do."""
    if not (isinstance(text := metadata.get("config"), str) and text.startswith("{")):
        return None
    label = f"the config in {file_label}"
    return ModelConfig(label, parse_json(text, label))


def _lone_weights(folder: Folder) -> str:
    files = [name for name in folder.visible_names if ".safetensors" in name]
    return files[0] if len(files) == 1 else ""


def is_config_name(name: str) -> bool:
    return name.lower().endswith(".json") and not is_index_name(name)


def is_index_name(name: str) -> bool:
    # diffusers puts a variant such as fp16 last: model.safetensors.index.fp16.json
    return ".safetensors.index." in name and name.endswith(".json")


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise BlockforgeError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_JSON_BYTES:
        raise BlockforgeError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    if content.startswith(LFS_POINTER):
        raise BlockforgeError(f"{path} {IS_LFS_POINTER}")
    return parse_json(content, str(path))


def parse_json(content: str | bytes, label: str) -> dict[str, Any]:
    try:
        data = json.loads(content, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise BlockforgeError(f"{label} is nested too deeply") from None
    except ValueError as error:
        raise BlockforgeError(f"{label} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise BlockforgeError(f"{label} must hold a JSON object, not {shown(data)}")
    return data


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        for key, value in pairs:
            if value != data[key]:
                raise ValueError(f"{shown(key)} is both {shown(value)} and {shown(data[key])}")
    return data
