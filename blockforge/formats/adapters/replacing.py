"""The tensors that an adapter holds whole: `modules_to_save`, trained biases, a full fine-tune."""

import re
from typing import TYPE_CHECKING

from blockforge.errors import BlockforgeError, listed
from blockforge.formats.adapters.adapter import Adapter
from blockforge.formats.adapters.fitting import is_packed, packing_names
from blockforge.formats.adapters.names import BaseNames, is_in_a_layer
from blockforge.formats.adapters.wrappers import without_wrappers
from blockforge.formats.view import Changes, View
from blockforge.sources.headers import FLOATS, Entry, loaded_dtype
from blockforge.sources.tensors import Encoding, Tensors

if TYPE_CHECKING:
    from blockforge.backend import mx

_IN_EXPERTS = re.compile(r"(.*)\.((?:experts|switch_mlp|input_linear|output_linear)\..*)")
_NEW_HEAD = re.compile(r"(?:base_model\.model\.)?((?:lm_head|score|classifier)\..*)")


class Replaced(View):
    def __init__(self, stored: Tensors, adapter: Adapter) -> None:
        super().__init__(stored)
        self._source = adapter.source
        self._origins: dict[str, str] = {}  # the adapter's name for each tensor that it gives
        self._dropped: set[str] = set()
        self.unmatched: list[str] = []
        base = BaseNames(stored.names if adapter.whole else ())
        for origin in adapter.whole:
            if not (name := self._name_for(without_wrappers(origin), base)):
                self.unmatched.append(origin)
            elif (other := self._origins.setdefault(name, origin)) != origin:
                raise BlockforgeError(f"{listed([other, origin])} are both for {listed([name])}")

    def _name_for(self, name: str, base: BaseNames) -> str | None:
        if same := base.same_as(name):
            if same.endswith(".weight"):
                self._dropped.update(packing_names(same))
            return same
        # Experts in another form take the place of all the base's. The layouts know both forms.
        experts = base.experts_beside(name) if (ours := _IN_EXPERTS.fullmatch(name)) else []
        if ours and experts and (theirs := _IN_EXPERTS.fullmatch(experts[0])):
            self._dropped.update(experts)
            return f"{theirs[1]}.{ours[2]}"
        return head[1] if (head := _NEW_HEAD.fullmatch(name)) else None

    def find_changes(self) -> Changes:
        return Changes(self._origins, self._dropped)

    def computed_entry(self, name: str) -> Entry:
        entry = self._source.entry(self._origins[name])
        if name not in self.stored.names or is_packed(self.stored, name):
            return entry
        base = self.stored.entry(name)
        if entry.shape != base.shape and is_in_a_layer(name):  # a vocabulary may have grown
            raise BlockforgeError(
                f"{self._source.label}: {listed([self._origins[name]])} has shape {entry.shape}, "
                f"but {listed([name])} in {self.label} has {base.shape}"
            )
        are_floats = entry.dtype in FLOATS and base.dtype in FLOATS
        return entry._replace(dtype=base.dtype) if are_floats else entry

    def computed_tensor(self, name: str, dtype: str) -> "mx.array":
        from blockforge.backend import mx

        array = self._source.tensor(self._origins[name])
        is_float = dtype in FLOATS and self.computed_entry(name).dtype in FLOATS
        return array.astype(getattr(mx, loaded_dtype(dtype))) if is_float else array

    def encoding_of(self, name: str) -> Encoding | None:
        encoding = super().encoding_of(name)
        if encoding and name in self._origins:  # the adapter's copy lies as the model's floats do
            return encoding._replace(is_outputs_first=False)
        return encoding

    def label_of(self, name: str) -> str:
        return self._source.label if name in self._origins else super().label_of(name)
