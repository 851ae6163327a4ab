"""A checkpoint: its tensors by name, over files that are opened only when one is asked for."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, lru_cache
from math import prod
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from blockforge.errors import BlockforgeError, listed, shown
from blockforge.sources.adapter_files import is_adapter_file, named_adapters_advice
from blockforge.sources.folders import Folder, ModelSource, find_folder
from blockforge.sources.headers import CONVERT_PICKLE, Entry, Header, LocalHeader
from blockforge.sources.model_config import (
    ModelConfig,
    find_config,
    is_config_name,
    is_index_name,
    read_json,
)
from blockforge.sources.tensors import Tensors

if TYPE_CHECKING:
    from blockforge.backend import mx
    from blockforge.sources.tensor_file import TensorFile

_USUAL_FILES = [
    f"{stem}.safetensors" for stem in ("model", "diffusion_pytorch_model", "consolidated")
]
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
# MLX keeps a file open while it has unread arrays, and macOS lets a process open 256 files.
_TENSOR_FILES_KEPT = 32
_SMALL_TENSOR = 2**16  # elements


class Checkpoint(Tensors):
    """A safetensors file, an index, a folder or a Hub id.

    Only `tensor` downloads weights or imports MLX. A file's header, metadata and tensors all
    come from one version of it, even if it is replaced meanwhile.
    """

    folder: Folder

    def __init__(self, source: ModelSource | Folder, file: str | None = None) -> None:
        """`file` is the one to read in the folder, as if the user had named it."""
        self.folder = source if isinstance(source, Folder) else find_folder(source)
        self._chosen = file or self.folder.chosen
        self.label = self.folder.label_of(self._chosen)
        self._headers: dict[str, Header] = {}  # of the files opened so far
        self._unlisted: list[str] = []

    @cached_property
    def config(self) -> ModelConfig | None:
        return find_config(self.folder)

    @property
    def names(self) -> Collection[str]:
        return self._file_of.keys()

    @property
    def metadata(self) -> dict[str, str]:
        """The safetensors metadata of a checkpoint in one file. Empty if it has several."""
        is_single = len(self._files) == 1 and not is_index_name(self._files[0])
        return self.folder.header(self._files[0]).metadata if is_single else {}

    @cached_property
    def has_weights(self) -> bool:
        is_config = self.folder.chosen is not None and is_config_name(self.folder.chosen)
        return not is_config and any(".safetensors" in name for name in self.folder.names)

    def entry(self, name: str) -> Entry:
        return self._header_with(name).entries[name]

    def tensor(self, name: str, dtype: str | None = None) -> "mx.array":
        return self._file_with(name)[name]

    def stack_if_small(self, names: Sequence[str]) -> "mx.array | None":
        """Small tensors of one file and type, read now and stacked. None for any others.

        MLX spends 20 microseconds on each lazy array, which adds up over thousands of experts.
        """
        header = self._header_with(names[0])
        kinds = {header.entries[name][:2] if name in header.entries else None for name in names}
        is_one_kind = len(kinds) == 1 and len({self._file_of[name] for name in names}) == 1
        if is_one_kind and prod(header.entries[names[0]].shape) <= _SMALL_TENSOR:
            return self._file_with(names[0]).read_now(names)
        return None

    def _file_with(self, name: str) -> "TensorFile":
        header = self.folder.local_header(self._existing_file_of(name))
        self._header_with(name)  # refuses a stale index
        return self._tensor_file(header)

    def label_of(self, name: str) -> str:
        return self.folder.label_of(self._file_of[name])

    def unlisted(self) -> list[str]:
        return list(self._unlisted)

    @cached_property
    def _tensor_file(self) -> Callable[[LocalHeader], "TensorFile"]:
        from blockforge.sources.tensor_file import TensorFile  # imports MLX

        return lru_cache(_TENSOR_FILES_KEPT)(TensorFile)

    def _header_with(self, name: str) -> Header:
        file = self._file_of[name]
        if (header := self._headers.get(file)) is None:
            header = self._headers[file] = self.folder.header(self._existing_file_of(name))
            self._unlisted += [other for other in header.entries if other not in self._file_of]
        if name not in header.entries:
            raise BlockforgeError(
                f"{self._index_label} is stale: {listed([file])} does not hold {listed([name])}"
            )
        return header

    def _existing_file_of(self, name: str) -> str:
        file = self._file_of[name]
        if _is_missing(self.folder, file):
            absent = sorted(set(self._file_of.values()).difference(self.folder.names))
            raise BlockforgeError(
                f"{self._index_label} puts {listed([name])} in {listed([file])}, which is missing "
                f"(absent shards: {listed(absent)})"
                + (self.folder.why_incomplete or "; the download is partial, or the index stale")
            )
        return file

    @property
    def _index_label(self) -> str:
        return self.folder.label_of(self._files[0])

    @cached_property
    def _named_file(self) -> str | None:
        """The weights file or index that the user or the config named."""
        if self._chosen and not is_config_name(self._chosen):
            return self._chosen
        return _configured_weights(self.folder, self.config)

    @cached_property
    def _files(self) -> list[str]:
        """One index, or else the safetensors files."""
        files = [self._named_file] if self._named_file else _weight_files(self.folder)
        if not files:
            raise _no_weights(self.folder)
        return files

    @cached_property
    def _file_of(self) -> dict[str, str]:
        """The file of each tensor."""
        first, *others = self._files
        if is_index_name(first):
            return _read_index(self.folder, first, is_named=first == self._named_file)
        file_of = dict.fromkeys(self.folder.header(first).entries, first)
        for file in others:
            for name in self.folder.header(file).entries:
                if file_of.setdefault(name, file) != file:
                    raise BlockforgeError(
                        f"{self.label} has no index, and {listed([name])} is in both "
                        f"{file_of[name]} and {file}; name the file to load"
                    )
        return file_of


def _read_index(folder: Folder, name: str, is_named: bool) -> dict[str, str]:
    """The shard of each tensor."""
    label = folder.label_of(name)
    shard_of = read_json(folder.fetch(name)).get("weight_map")
    if not isinstance(shard_of, dict) or set(map(type, shard_of.values())) - {str}:
        raise BlockforgeError(f"{label} has no `weight_map` from tensor names to file names")
    shards = set(shard_of.values())
    for shard in shards:
        _require_inside(shard, label)
    whole = name.removesuffix(".index.json")
    if not is_named and whole in folder.names and whole not in shards:
        absent = sorted(shards.difference(folder.names))
        raise BlockforgeError(
            f"{label} lists {f'the absent {listed(absent)}' if absent else 'shards'}, but "
            f"beside it is a whole {whole}, so one of the two is stale; name the one to load"
        )
    return shard_of


def _configured_weights(folder: Folder, config: ModelConfig | None) -> str | None:
    """The file that a config tells transformers to load in place of model.safetensors."""
    if config is None or (name := config.data.get("transformers_weights")) is None:
        return None
    field = f"{config.label}: `transformers_weights`"
    if not (isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json"))):
        raise BlockforgeError(f"{field} must name a safetensors file or index, not {shown(name)}")
    _require_inside(name, field)
    name = str(PurePosixPath(name))
    if _is_missing(folder, name):
        raise BlockforgeError(
            f"{field} names {shown(name)}, which is missing; fetch it, or name the file to load"
            + folder.why_incomplete
        )
    return name


def _require_inside(name: str, named_by: str) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not name.isprintable():
        raise BlockforgeError(f"{named_by} names {shown(name)}, which is outside its folder")


def _is_missing(folder: Folder, name: str) -> bool:
    # On disk, `names` leaves out what is in subfolders. Opening such a file will tell.
    return name not in folder.names and (folder.is_remote or "/" not in name)


def _weight_files(folder: Folder) -> list[str]:
    """The folder's one index, or else its safetensors files."""
    for whole in _USUAL_FILES:
        for name in (f"{whole}.index.json", whole):
            if name in folder.names:
                return [name]
    names = _candidates(folder)
    indexes = [name for name in names if is_index_name(name)]
    files = indexes or [name for name in names if name.endswith(".safetensors")]
    if len(files) > 1 and (indexes or folder.is_remote):
        raise BlockforgeError(
            f"{folder.label} holds several checkpoints ({listed(files)}); "
            f"name one, as in {folder.label_of(files[0])}"
        )
    return files


def _candidates(folder: Folder) -> list[str]:
    """The files that may be the model's weights."""
    return sorted(name for name in folder.visible_names if not is_adapter_file(folder, name))


def _no_weights(folder: Folder) -> BlockforgeError:
    if pickles := [name for name in _candidates(folder) if name.endswith(_PICKLES)]:
        return BlockforgeError(
            f"{folder.label} has no safetensors file, only the pickle {listed(pickles)}. "
            f"{CONVERT_PICKLE}{folder.why_incomplete}"
        )
    why = named_adapters_advice(folder) + folder.why_incomplete
    return BlockforgeError(f"{folder.label} has no .safetensors file{why}")
