"""A dict of arrays, read in the way that a checkpoint's files are."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from blockforge.sources.headers import Entry

if TYPE_CHECKING:
    from blockforge.backend import mx


class InMemoryCheckpoint:
    label = "the weights"
    config = None

    def __init__(self, arrays: Mapping[str, "mx.array"]) -> None:
        self.names, self.tensor = arrays.keys(), arrays.__getitem__
        self.metadata: dict[str, str] = {}

    def entry(self, name: str) -> Entry:
        array = self.tensor(name)
        return Entry(array.shape, str(array.dtype).rpartition(".")[2], offset=0)

    def stack_if_small(self, names: Sequence[str]) -> "mx.array | None":
        return None  # nothing is read from a file, so there is no time to save

    def label_of(self, name: str) -> str:
        return self.label

    def unlisted(self) -> list[str]:
        return []
