"""From what a user names to its tensors, decoded and with any adapter merged."""

from blockforge.formats.adapters.merging import with_adapter
from blockforge.formats.gguf.files import is_gguf
from blockforge.formats.quantized.decoding import Decoded
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource, find_folder
from blockforge.sources.tensors import Tensors


def open_tensors(source: ModelSource | Tensors, adapter: ModelSource | None = None) -> Tensors:
    """Nothing but the list of the files is read until it is asked for."""
    if isinstance(source, Tensors):
        return with_adapter(Decoded(source), adapter)
    if not is_gguf(folder := find_folder(source)):
        return with_adapter(Decoded(Checkpoint(folder)), adapter)
    from blockforge.formats.gguf.model import GGUFModel  # imports gguf and NumPy

    return with_adapter(GGUFModel(folder), adapter)
