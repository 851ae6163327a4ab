"""From what a user names to its tensors, decoded and with any adapter merged."""

from blockforge.formats.adapters.adapted import Adapted
from blockforge.formats.adapters.choosing import choose_adapter, named_base
from blockforge.formats.gguf.files import is_gguf
from blockforge.formats.quantized.decoding import Decoded
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource, find_folder
from blockforge.sources.tensors import Tensors


def open_tensors(source: ModelSource | Tensors, adapter: ModelSource | None = None) -> Adapted:
    """Nothing but the list of the files is read until it is asked for."""
    given = _decoded(source)
    files = choose_adapter(given, adapter)
    base = named_base(given, files)
    return Adapted(open_tensors(base) if base else given, files)


def _decoded(source: ModelSource | Tensors) -> Tensors:
    if isinstance(source, Tensors):
        return Decoded(source)
    if not is_gguf(folder := find_folder(source)):
        return Decoded(Checkpoint(folder))
    from blockforge.formats.gguf.model import GGUFModel  # imports gguf and NumPy

    return GGUFModel(folder)
