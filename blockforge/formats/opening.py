"""From what a user names to its tensors, decoded and with any adapter merged."""

from blockforge.formats.adapters.merging import with_adapter
from blockforge.formats.gguf.checkpoint import open_gguf
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource, find_folder
from blockforge.sources.tensors import Tensors


def open_tensors(source: ModelSource | Tensors, adapter: ModelSource | None = None) -> Tensors:
    """Nothing but the list of the files is read until it is asked for."""
    stored = source if isinstance(source, Tensors) else _open_files(source)
    return with_adapter(stored, adapter)


def _open_files(source: ModelSource) -> Tensors:
    folder = find_folder(source)
    return open_gguf(folder) or Checkpoint(folder)
