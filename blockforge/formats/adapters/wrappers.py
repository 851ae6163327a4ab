"""A checkpoint that was saved with its LoRA layers still around the model's own."""

import re
from typing import TYPE_CHECKING

from blockforge.errors import BlockforgeError, listed
from blockforge.formats.adapters.lora import Lora, find_loras
from blockforge.formats.view import Changes, View
from blockforge.layouts.names import TensorNames
from blockforge.sources.headers import Entry
from blockforge.sources.tensors import Encoding, Tensors

if TYPE_CHECKING:
    from blockforge.backend import mx

_BASE_LAYER = re.compile(r"\.base_layer(?=\.)")  # one for each wrapper, and wrappers may nest
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.(?!(weight|bias)$)[^.]+)?(?=\.)")


def without_wrappers(name: str) -> str:
    """A tensor's name as it was before PEFT wrapped its module."""
    return _TRAINED_COPY.sub("", _BASE_LAYER.sub("", name))


def wrapped_loras(stored: Tensors) -> list[Lora]:
    """The updates that a checkpoint holds along with the weights that they are for."""
    if not (loras := find_loras(stored, stored.names)):
        return []
    names = TensorNames(stored.names)
    wrapped = [lora for lora in loras if _wrapped_names(lora, names)]
    if not wrapped and len(names) < 2 * sum(len(lora.names) for lora in loras):
        raise BlockforgeError(
            f"{stored.label} is an adapter, with no base weights; name the base model, and give "
            "this with adapter= or --adapter"
        )
    return wrapped


def _wrapped_names(lora: Lora, names: TensorNames) -> list[str]:
    if lora.is_mlx:
        return names.under(f"{lora.layer}.linear") or names.under(f"{lora.layer}.embedding")
    # Before 0.6, PEFT left the weight where it was.
    in_place = [f"{lora.layer}.weight"] if f"{lora.layer}.weight" in names else []
    return names.under(f"{lora.layer}.base_layer") or in_place


class Unwrapped(View):
    """The base model under its own names, with the trained copies of `modules_to_save`."""

    def __init__(self, stored: Tensors, loras: list[Lora]) -> None:
        super().__init__(stored)
        self._loras = loras

    def find_changes(self) -> Changes:
        names = TensorNames(self.stored.names)
        factors = {name for lora in self._loras for name in lora.names.values()}
        renamed = {name: without_wrappers(name) for name in names if ".modules_to_save." in name}
        for lora in self._loras:
            for name in set(_wrapped_names(lora, names)) - factors:
                own = f"{lora.layer}.{name.rpartition('.')[2]}"
                renamed[name] = own if lora.is_mlx else without_wrappers(name)
        shown: dict[str, str] = {}
        for name, own in sorted(renamed.items()):
            if shown.setdefault(own, name) != name or (own != name and own in names):
                raise BlockforgeError(f"{self.label} holds {listed([own])} more than once")
        untrained = {name for name in names if ".original_module." in name}
        return Changes(shown, {*factors, *renamed, *untrained})

    def computed_entry(self, name: str) -> Entry:
        return self.stored.entry(self.changes.computed[name])

    def computed_tensor(self, name: str, dtype: str) -> "mx.array":
        return self.stored.tensor(self.changes.computed[name], dtype)

    def encoding_of(self, name: str) -> Encoding | None:
        return self.stored.encoding_of(self.changes.computed.get(name, name))
