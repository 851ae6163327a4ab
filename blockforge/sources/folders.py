"""Where a model's files are: a folder on disk, or one on the Hub that is fetched file by file."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path

from blockforge.errors import BlockforgeError, UsageError, shown
from blockforge.sources.headers import Header, LocalHeader, ReadBytes, read_header
from blockforge.sources.pinned_file import PinnedFile

ModelSource = str | os.PathLike[str]

# owner/name, then any folder or file in it, then @revision. No part starts with a dot.
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*(@[^./\s][^/\s]*(/[^./\s][^/\s]*)*)?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".npy")
# A model may have hundreds of shards, and macOS lets a process open 256 files.
_FILES_KEPT_OPEN = 16


class Folder(ABC):
    """A model's files by name. Each safetensors header is read once."""

    is_remote = False
    why_incomplete = ""  # to end a message about a missing file, where `names` may lack some

    def __init__(self, names: Collection[str], chosen: str | None) -> None:
        self.names = names
        self.chosen = chosen  # the one file that the user named
        self._local_headers: dict[str, LocalHeader] = {}
        self._files: dict[str, PinnedFile] = {}

    @property
    def label(self) -> str:
        return self.label_of(None)

    @property
    def visible_names(self) -> list[str]:
        """Without hidden files, and without those in subfolders, which the Hub lists too."""
        return [name for name in self.names if "/" not in name and name[0] != "."]

    @abstractmethod
    def label_of(self, name: str | None) -> str:
        """How a user would name this file, or with None the folder."""

    @abstractmethod
    def fetch(self, name: str) -> Path:
        """The file on disk, downloaded if need be."""

    def header(self, name: str) -> Header:
        """A safetensors file's header, without downloading the file."""
        return self.local_header(name)

    def local_header(self, name: str) -> LocalHeader:
        """The header with its file on disk, downloaded if need be."""
        if name not in self._local_headers:
            keep_open = len(self._local_headers) < _FILES_KEPT_OPEN
            self._local_headers.setdefault(name, read_header(self.fetch(name), keep_open))
        return self._local_headers[name]

    def local_file(self, name: str) -> PinnedFile:
        """One version of the file on disk, downloaded if need be."""
        if name not in self._files:
            keep_open = len(self._files) < _FILES_KEPT_OPEN
            self._files.setdefault(name, PinnedFile(self.fetch(name), keep_open))
        return self._files[name]

    def peek(self, name: str) -> tuple[int, ReadBytes]:
        """A file's size, and a way to read parts of it without downloading the rest."""
        file = self.local_file(name)
        return file.size, file.read


class LocalFolder(Folder):
    def __init__(self, path: Path, chosen: str | None = None) -> None:
        try:
            super().__init__(set(os.listdir(path)), chosen)
        except OSError as error:
            raise BlockforgeError(f"cannot read {path}: {error.strerror}") from None
        self._path, self._absolute = path, path.absolute()

    def label_of(self, name: str | None) -> str:
        return str(self._path if name is None else self._path / name)

    def fetch(self, name: str) -> Path:
        # Shards are opened late, perhaps after the working folder has changed.
        is_same = self._path.absolute() == self._absolute
        return (self._path if is_same else self._absolute) / name


def find_folder(source: ModelSource) -> Folder:
    """The folder for a file, a folder or a Hub id. What exists on disk wins over the Hub."""
    if not isinstance(source, str | os.PathLike) or source == "":
        what = shown(source) if source == "" else f"a {type(source).__name__}"
        raise BlockforgeError(f"expected a file, a folder or a Hub id, not {what}")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        has_transformer = is_pipeline(lambda name: os.path.exists(path / name))
        return LocalFolder(path / "transformer" if has_transformer else path)
    if os.path.exists(path):
        # A link is not followed: in the Hub's cache, the model's other files are beside the link.
        return LocalFolder(path.parent, path.name)
    if isinstance(source, str) and _may_be_hub_id(source):
        from blockforge.sources.hub import HubFolder  # slow to import

        return HubFolder(source)
    raise UsageError(f"no file or folder {shown(str(source))}")


def is_pipeline(has: Callable[[str], bool]) -> bool:
    """Whether a folder is a diffusers pipeline, whose model is in `transformer/`."""
    return has("transformer/config.json") and (has("model_index.json") or not has("config.json"))


def _may_be_hub_id(source: str) -> bool:
    """False for what looks like a mistyped path, so that the Hub is not asked about it."""
    if not (_HUB_ID.fullmatch(source) and source.isprintable()):
        return False
    path = source.partition("@")[0]
    first, *rest = path.split("/")
    if len(rest) > 1:
        return not os.path.isdir(first)
    return not (path.endswith(_FILE_SUFFIXES) or source.endswith(_FILE_SUFFIXES))
