"""A checkpoint with its adapter merged."""

from blockforge.errors import BlockforgeError
from blockforge.sources.folders import ModelSource
from blockforge.sources.tensors import Tensors


def with_adapter(base: Tensors, adapter: ModelSource | None) -> Tensors:
    if adapter is not None:
        raise BlockforgeError("adapters are not applied; merge it and save the model")
    return base
