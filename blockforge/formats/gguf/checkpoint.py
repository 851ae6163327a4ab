"""Opening a model in GGUF, if that is what the user named."""

from blockforge.formats.gguf.files import is_gguf
from blockforge.sources.folders import Folder
from blockforge.sources.tensors import Tensors


def open_gguf(folder: Folder) -> Tensors | None:
    """None unless the user named a GGUF file, or a folder with no other weights."""
    if not is_gguf(folder):
        return None
    from blockforge.formats.gguf.model import GGUFModel  # imports gguf and NumPy

    return GGUFModel(folder)
