"""What a plan is made from: named tensors, and the config that describes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from blockforge.sources.folders import Folder
from blockforge.sources.headers import Entry
from blockforge.sources.model_config import ModelConfig
from blockforge.spec import Packing

if TYPE_CHECKING:
    from blockforge.backend import mx


class Encoding(NamedTuple):
    """What else a plan should know of a weight that is stored as codes and shown as floats."""

    packing: Packing | None  # the form in which MLX can hold the same codes, if it has one
    # MLX's `weight`, `scales` and any `biases` in that form, lazily. Float scales are float32.
    packed: Callable[[], dict[str, "mx.array"]]
    is_exact: Callable[[], bool] = lambda: True  # whether the stored values allow that form
    is_likely_exact: bool = True  # the answer from the config, for when no value may be read
    is_outputs_first: bool = False  # even where the model's float layer has its inputs first
    may_have_zero_bias: bool = False  # even where the model's float layer has no bias
    sources: tuple[str, ...] = ()  # the stored tensors, where they have other names

    def allows(self, wanted: Packing) -> bool:
        """Whether each stored group is one or more of the wanted ones, which repeat its scale."""
        if not (stored := self.packing) or stored.group_size % wanted.group_size:
            return False
        return (stored.bits, stored.mode) == (wanted.bits, wanted.mode)


class Tensors(ABC):
    """Files, a dict of arrays, or a view of either. Only reading an array imports MLX."""

    label: str  # how the user named it, for messages
    folder: Folder | None = None  # None for arrays in memory

    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def entry(self, name: str) -> Entry:
        """A tensor's shape and dtype, without reading it."""

    @abstractmethod
    def tensor(self, name: str, dtype: str | None = None) -> "mx.array":
        """The array, which is read when it is evaluated and is not kept here.

        `dtype` is the float type that the caller will cast it to. A tensor that is computed from
        others comes in that type, so that it is rounded only once. A stored one comes as it is.
        """

    @property
    def config(self) -> ModelConfig | None:
        return None

    @property
    def metadata(self) -> Mapping[str, str]:
        return {}

    @property
    def has_weights(self) -> bool:
        """False if there is a config alone."""
        return True

    def encoding_of(self, name: str) -> Encoding | None:
        """None unless this weight is decoded from another library's codes."""
        return None

    def as_stored(self, name: str) -> dict[str, "mx.array"] | None:
        """The tensors from which a weight is decoded, where MLX can hold them as they are."""
        return None

    def unused_scales(self, names: Collection[str]) -> dict[str, "mx.array"]:
        """Those of these tensors that are stored, but hidden as scales for activations."""
        return {}

    def stack_if_small(self, names: Sequence[str]) -> "mx.array | None":
        """These tensors, read now and stacked, if that is quicker than reading them lazily."""
        return None

    def label_of(self, name: str) -> str:
        """The file that holds this tensor, for messages."""
        return self.label

    def unlisted(self) -> list[str]:
        """Tensors that the files opened so far hold, but that an index leaves out."""
        return []
