"""A checkpoint: its tensors by name, over files that are opened only when one is asked for."""

from collections.abc import Collection
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from blockforge.errors import BlockforgeError, listed, shown
from blockforge.sources.folders import Folder, ModelSource, find_folder
from blockforge.sources.headers import CONVERT_PICKLE, Entry, Header, read_header
from blockforge.sources.model_config import (
    ModelConfig,
    find_config,
    is_config_name,
    is_index_name,
    read_json,
)

if TYPE_CHECKING:
    from blockforge.backend import mx
    from blockforge.sources.tensor_file import TensorFile

_USUAL_FILES = [
    f"{stem}.safetensors" for stem in ("model", "diffusion_pytorch_model", "consolidated")
]
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Checkpoint:
    """A safetensors file, an index, a folder or a Hub id."""

    def __init__(self, source: ModelSource) -> None:
        self.folder = find_folder(source)
        self.label = self.folder.label_of(self.folder.chosen)
        self._headers: dict[str, Header] = {}
        self._tensor_files: dict[str, TensorFile] = {}
        self._unlisted: dict[str, list[str]] = {}

    @cached_property
    def config(self) -> ModelConfig | None:
        return find_config(self.folder)

    @property
    def names(self) -> Collection[str]:
        return self._homes.keys()

    @property
    def metadata(self) -> dict[str, str]:
        """That of a checkpoint in one file."""
        return self._header(self._files[0]).metadata if self._is_single else {}

    def entry(self, name: str) -> Entry:
        return self.header_of(name).entries[name]

    def tensor(self, name: str) -> "mx.array":
        """The stored array, which is read when it is evaluated and is not kept here."""
        from blockforge.sources.tensor_file import TensorFile  # the rest needs no MLX

        file = self._homes[name]
        header = self.header_of(name)
        if file not in self._tensor_files:
            self._tensor_files[file] = TensorFile(header)
        return self._tensor_files[file][name]

    def label_of(self, name: str) -> str:
        """The file that holds this tensor, for messages."""
        return self.folder.label_of(self._homes[name])

    def header_of(self, name: str) -> Header:
        """The header of the file that holds this tensor."""
        file = self._homes[name]
        if file not in self.folder.names and "/" not in file:
            absent = sorted(set(self._homes.values()).difference(self.folder.names))
            raise BlockforgeError(
                f"{self._index_label} puts {listed([name])} in {listed([file])}, which is missing "
                f"(absent shards: {listed(absent)}); the download is partial, or the index stale"
            )
        header = self._header(file)
        if file not in self._unlisted:
            self._unlisted[file] = [other for other in header.entries if other not in self._homes]
        if name not in header.entries:
            raise BlockforgeError(
                f"{self._index_label} is stale: {listed([file])} does not hold {listed([name])}"
            )
        return header

    def unlisted(self) -> list[str]:
        """Tensors that the files opened so far hold, but that the index leaves out."""
        return [name for names in self._unlisted.values() for name in names]

    def _header(self, file: str) -> Header:
        if file not in self._headers:
            self._headers[file] = read_header(self.folder.fetch(file))
        return self._headers[file]

    @cached_property
    def _files(self) -> list[str]:
        return _weight_files(self.folder)

    @property
    def _is_single(self) -> bool:
        return len(self._files) == 1 and not is_index_name(self._files[0])

    @property
    def _index_label(self) -> str:
        return self.folder.label_of(self._files[0])

    @cached_property
    def _homes(self) -> dict[str, str]:
        """The file of each tensor."""
        if is_index_name(self._files[0]):
            return read_index(self.folder, self._files[0])
        homes: dict[str, str] = {}
        for file in self._files:
            for name in self._header(file).entries:
                if homes.setdefault(name, file) != file:
                    raise BlockforgeError(
                        f"{self.label} has no index, and {listed([name])} is in both "
                        f"{homes[name]} and {file}; name the file to load"
                    )
        return homes


def read_index(folder: Folder, name: str) -> dict[str, str]:
    """The shard of each tensor."""
    label = folder.label_of(name)
    homes = read_json(folder.fetch(name)).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise BlockforgeError(f"{label} has no `weight_map` from tensor names to file names")
    shards = set(homes.values())
    for shard in shards:
        path = PurePosixPath(shard)
        if path.is_absolute() or ".." in path.parts or not shard.isprintable():
            raise BlockforgeError(f"{label} names {shown(shard)}, which is outside its folder")
    whole = name.removesuffix(".index.json")
    if name != folder.chosen and whole in folder.names and whole not in shards:
        absent = sorted(shards.difference(folder.names))
        raise BlockforgeError(
            f"{label} lists {f'the absent {listed(absent)}' if absent else 'shards'}, but "
            f"beside it is a whole {whole}, so one of the two is stale; name the one to load"
        )
    return homes


def _weight_files(folder: Folder) -> list[str]:
    """One index, or else the safetensors files."""
    if folder.chosen and not is_config_name(folder.chosen):
        return [folder.chosen]
    for whole in _USUAL_FILES:
        for name in (f"{whole}.index.json", whole):
            if name in folder.names:
                return [name]
    names = sorted(name for name in folder.names if "/" not in name and name[0] != ".")
    indexes = [name for name in names if is_index_name(name)]
    files = indexes or [name for name in names if name.endswith(".safetensors")]
    if len(files) > 1 and (indexes or folder.is_remote):
        raise BlockforgeError(
            f"{folder.label} holds several checkpoints ({listed(files)}); "
            f"name one, as in {folder.label_of(files[0])}"
        )
    if files:
        return files
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        raise BlockforgeError(
            f"{folder.label} has no safetensors file, only the pickle {listed(pickles)}. "
            + CONVERT_PICKLE
        )
    raise BlockforgeError(f"{folder.label} has no .safetensors file")
