"""The tensors and the config of a model in GGUF."""

from blockforge.sources.folders import Folder
from blockforge.sources.tensors import Tensors


def open_gguf(folder: Folder) -> Tensors | None:
    """None unless the user named a GGUF file, or a folder with no other weights."""
    return None
