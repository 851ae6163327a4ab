"""Where a model's files are: a folder on disk, or one on the Hub that is fetched file by file."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from blockforge.errors import BlockforgeError, UsageError, shown

ModelSource = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".npy")


class Folder(NamedTuple):
    label: str
    names: Collection[str]
    fetch: Callable[[str], Path]  # from a name to the file on disk
    chosen: str | None = None  # the one file that the user named
    is_remote: bool = False

    def label_of(self, name: str | None) -> str:
        return self.label if name is None else os.path.normpath(f"{self.label}/{name}")


def find_folder(source: ModelSource) -> Folder:
    """The folder for a file, a folder or a Hub id. What exists on disk wins over the Hub."""
    if not isinstance(source, str | os.PathLike) or source == "":
        what = shown(source) if source == "" else f"a {type(source).__name__}"
        raise BlockforgeError(f"expected a file, a folder or a Hub id, not {what}")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        is_pipeline = _is_pipeline(lambda name: os.path.exists(path / name))
        return _on_disk(path / "transformer" if is_pipeline else path)
    if os.path.exists(path):
        # Not resolved: in the Hub's cache a file is a link, and its neighbours are beside the link.
        return _on_disk(path.parent)._replace(chosen=path.name)
    if isinstance(source, str) and _may_be_hub_id(source):
        return _on_hub(source)
    raise UsageError(f"no file or folder {shown(str(source))}")


def _is_pipeline(has: Callable[[str], bool]) -> bool:
    return has("transformer/config.json") and (has("model_index.json") or not has("config.json"))


def _on_disk(path: Path) -> Folder:
    try:
        return Folder(str(path), set(os.listdir(path)), path.joinpath)
    except OSError as error:
        raise BlockforgeError(f"cannot read {path}: {error.strerror}") from None


def _may_be_hub_id(source: str) -> bool:
    first, *rest = source.split("/")
    is_local = bool(rest) and os.path.isdir(first) and len(rest) > 1
    names_repository = len(rest) > 1 or not source.endswith(_FILE_SUFFIXES)
    return bool(_HUB_ID.fullmatch(source)) and names_repository and not is_local


def _on_hub(source: str) -> Folder:
    """`owner/name`, or `owner/name/a/folder/or/file` inside it."""
    from blockforge.sources import hub  # slow to import

    parts = source.split("/")
    repository, inside = "/".join(parts[:2]), parts[2:]
    files = hub.list_files(repository)
    chosen = inside.pop() if "/".join(inside) in files else None
    if not inside and not chosen and _is_pipeline(files.__contains__):
        inside = ["transformer"]
    start = "".join(f"{part}/" for part in inside)
    names = {file.removeprefix(start) for file in files if file.startswith(start)}
    if not names:
        raise BlockforgeError(f"{repository} on the Hub has no file or folder {start[:-1]!r}")
    label = "/".join([repository, *inside])
    return Folder(label, names, lambda name: hub.download(repository, start + name), chosen, True)
