"""A dict of arrays, read in the way that a checkpoint's files are."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from blockforge.sources.headers import Entry
from blockforge.sources.model_config import ModelConfig
from blockforge.sources.tensors import Tensors

if TYPE_CHECKING:
    from blockforge.backend import mx


class InMemoryCheckpoint(Tensors):
    label = "the weights"

    def __init__(self, arrays: Mapping[str, "mx.array"], config: ModelConfig | None = None) -> None:
        self._arrays, self._config = arrays, config

    @property
    def config(self) -> ModelConfig | None:
        return self._config

    @property
    def names(self) -> Collection[str]:
        return self._arrays.keys()

    def entry(self, name: str) -> Entry:
        array = self._arrays[name]
        return Entry(array.shape, str(array.dtype).rpartition(".")[2], offset=0)

    def tensor(self, name: str, dtype: str | None = None) -> "mx.array":
        return self._arrays[name]
