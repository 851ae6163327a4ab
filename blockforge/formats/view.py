"""A checkpoint in which some tensors are computed from those that are stored."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from blockforge.sources.headers import Entry
from blockforge.sources.model_config import ModelConfig
from blockforge.sources.tensors import Encoding, Tensors

if TYPE_CHECKING:
    from blockforge.backend import mx


class Changes(NamedTuple):
    computed: Mapping[str, str]  # each new or changed tensor, with a stored one that it comes from
    used_up: Collection[str]  # the stored tensors that are no longer shown


class View(Tensors):
    """A subclass says which tensors it computes, and how. All others are the stored ones."""

    def __init__(self, stored: Tensors) -> None:
        self.stored, self.label, self.folder = stored, stored.label, stored.folder

    @abstractmethod
    def find_changes(self) -> Changes:
        """Called once, when a name is first asked for. It should open no shard."""

    @abstractmethod
    def computed_entry(self, name: str) -> Entry:
        """Raises BlockforgeError if the stored tensors don't fit together."""

    @abstractmethod
    def computed_tensor(self, name: str, dtype: str) -> "mx.array": ...

    @cached_property
    def changes(self) -> Changes:
        return self.find_changes()

    @cached_property
    def names(self) -> Collection[str]:
        computed, used_up = self.changes
        if not computed and not used_up:
            return self.stored.names
        kept = (name for name in self.stored.names if name not in used_up)
        return dict.fromkeys([*kept, *computed]).keys()

    def is_computed(self, name: str) -> bool:
        return name in self.changes.computed

    def entry(self, name: str) -> Entry:
        return self.computed_entry(name) if self.is_computed(name) else self.stored.entry(name)

    def tensor(self, name: str, dtype: str | None = None) -> "mx.array":
        if not self.is_computed(name):
            return self.stored.tensor(name, dtype)
        entry = self.computed_entry(name)
        return self.computed_tensor(name, dtype or entry.dtype)

    @property
    def config(self) -> ModelConfig | None:
        return self.stored.config

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.stored.metadata

    @property
    def has_weights(self) -> bool:
        return self.stored.has_weights

    def encoding_of(self, name: str) -> Encoding | None:
        encoding = self.stored.encoding_of(name) if name in self.stored.names else None
        is_changed = name in self.changes.computed
        return encoding._replace(packing=None) if encoding and is_changed else encoding

    def as_stored(self, name: str) -> dict[str, "mx.array"] | None:
        return None if name in self.changes.computed else self.stored.as_stored(name)

    def unused_scales(self, names: Collection[str]) -> dict[str, "mx.array"]:
        return self.stored.unused_scales(names)

    def stack_if_small(self, names: Sequence[str]) -> "mx.array | None":
        is_any_computed = any(map(self.changes.computed.__contains__, names))
        return None if is_any_computed else self.stored.stack_if_small(names)

    def label_of(self, name: str) -> str:
        return self.stored.label_of(self.changes.computed.get(name, name))

    def unlisted(self) -> list[str]:
        return self.stored.unlisted()
