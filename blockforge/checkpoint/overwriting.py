"""Which files `save` may replace."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from blockforge.checkpoint.metadata import Saved
from blockforge.errors import BlockforgeError, listed
from blockforge.sources.headers import read_header
from blockforge.sources.model_config import is_index_name, read_json

_OWN_METADATA = ("format", "blockforge")


def require_no_loss(target: Path, names: Collection[str]) -> None:
    """Refuse to write tensors of these names where that would lose anything but a saved block."""
    if loss := _contents_lost(target, names) or _index_broken(target):
        raise BlockforgeError(f"cannot write {target}: {loss}; remove it, or save elsewhere")


def _contents_lost(target: Path, names: Collection[str]) -> str | None:
    if not os.path.exists(target) or os.path.getsize(target) == 0:  # as `tempfile` makes them
        return None
    try:
        old = read_header(target)
        saved = Saved.from_metadata(old.metadata, "it")
        replaced = {*names, *(saved.location.stored_names(saved.spec) if saved else ())}
    except BlockforgeError:
        return "it exists, and is not a safetensors file that this blockforge can read"
    if lost := [name for name in old.entries if name not in replaced]:
        return f"it holds tensors that would be lost ({listed(lost)})"
    if lost := [key for key in old.metadata if key.partition(".")[0] not in _OWN_METADATA]:
        return f"it holds metadata that would be lost ({listed(lost)})"
    return None


def _index_broken(target: Path) -> str | None:
    if os.path.exists(index := Path(f"{target}.index.json")):
        return f"{index} would be left stale"
    for index in target.parent.glob("*.json"):
        with suppress(BlockforgeError):  # an index that can't be read lists nothing
            shards = read_json(index).get("weight_map") if is_index_name(index.name) else None
            if isinstance(shards, dict) and target.name in shards.values():
                return f"{index} lists it as a shard of a model"
    return None
