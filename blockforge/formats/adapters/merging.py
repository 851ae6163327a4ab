"""A checkpoint in which each adapted layer's weight has its LoRA added."""

from typing import TYPE_CHECKING

from blockforge.errors import listed
from blockforge.formats.adapters.fitting import (
    BaseWeight,
    LoraFit,
    describe_weight,
    fit,
    is_packed,
    packing_names,
)
from blockforge.formats.adapters.lora import Lora
from blockforge.formats.adapters.names import BaseNames, place_of
from blockforge.formats.view import Changes, View
from blockforge.layouts.names import parent_of
from blockforge.sources.headers import Entry, loaded_dtype
from blockforge.sources.tensors import Tensors

if TYPE_CHECKING:
    from blockforge.backend import mx
    from blockforge.formats.adapters.arithmetic import Factors


class Merged(View):
    """An adapted layer that was quantized becomes floats: packing it again would lose the LoRA."""

    def __init__(self, stored: Tensors, loras: list[Lora]) -> None:
        super().__init__(stored)
        self._base = BaseNames(stored.names)
        self._loras: dict[str, list[Lora]] = {}  # by the stored weight that they change
        self._biases: dict[str, Lora] = {}
        self._fits: dict[str, tuple[BaseWeight, list[LoraFit]]] = {}
        self._experts: dict[tuple[str, str], int] = {}
        self._last_factors: dict[int, Factors] = {}
        self.unmatched: list[str] = []
        for lora in loras:
            if not (names := self._base.overlapping(lora.target)):
                self.unmatched.append(lora.name)
            for name in names:
                self._loras.setdefault(name, []).append(lora)
                if "bias" in lora.names:
                    self._biases[f"{parent_of(name)}.bias"] = lora
        self._unpacked = self._packed_with_adapted()

    def _packed_with_adapted(self) -> dict[str, Lora]:
        """Weights that no LoRA changes, but that can be packed only if an adapted one is."""
        found: dict[str, Lora] = {}
        seen = set()
        for name, (lora, *_) in self._loras.items():
            place = place_of(name)
            if place.is_experts and is_packed(self.stored, name) and _experts_key(name) not in seen:
                seen.add(_experts_key(name))
                for other, where in self._base.projections_beside(lora.target).items():
                    if where.role == place.role or other.endswith("_blocks"):
                        found[other] = lora
        others = (name for name in found if name not in self._loras)
        return {name: found[name] for name in others if is_packed(self.stored, name)}

    def find_changes(self) -> Changes:
        weights = [*self._loras, *self._unpacked]
        packed = [name for name in weights if is_packed(self.stored, name)]
        computed = {name.removesuffix("_blocks"): name for name in weights}
        computed |= {name: name for name in self._biases if name in self.stored.names}
        return Changes(computed, {one for name in packed for one in (name, *packing_names(name))})

    def computed_entry(self, name: str) -> Entry:
        if name not in self._biases:
            weight, _ = self._fitted(self.changes.computed[name])
            return Entry(weight.shape, weight.dtype, offset=0)
        lora, entry = self._biases[name], self.stored.entry(name)
        self._fitted(f"{parent_of(name)}.weight")
        if entry.shape != lora.shape("bias"):
            raise lora.error(f"does not have the shape of {listed([name])}, {entry.shape}", "bias")
        return entry

    def computed_tensor(self, name: str, dtype: str) -> "mx.array":
        from blockforge.formats.adapters import arithmetic  # imports MLX

        dtype = loaded_dtype(dtype)
        if name in self._biases:
            return arithmetic.merged_bias(self.stored, name, self._biases[name], dtype)
        weight, fits = self._fitted(self.changes.computed[name])
        # One LoRA may serve hundreds of experts that are stored one by one.
        last = self._last_factors
        self._last_factors = factors = {
            id(one.lora): last.get(id(one.lora))
            or arithmetic.Factors(one.lora, one.experts, one.is_flipped)
            for one in fits
        }
        updates = [(one, factors[id(one.lora)]) for one in fits]
        return arithmetic.merged_weight(self.stored, weight, updates, dtype)

    def _fitted(self, name: str) -> tuple[BaseWeight, list[LoraFit]]:
        if name not in self._fits:
            loras = self._loras.get(name, [])
            weight = describe_weight(self.stored, name, loras[0] if loras else self._unpacked[name])
            fits = [
                fit(self.stored, weight, one, self._count_experts(weight, one)) for one in loras
            ]
            for lora in loras:
                if "bias" in lora.names and f"{parent_of(name)}.bias" not in self.stored.names:
                    raise lora.error(f"adds a bias to {listed([name])}, which has none", "bias")
            if len({place_of(lora.target) for lora in loras}) < len(loras):
                raise loras[0].error(f"and {listed([loras[1].name])} are for the same weight")
            self._fits[name] = weight, fits
        return self._fits[name]

    def _count_experts(self, weight: BaseWeight, lora: Lora) -> int:
        if weight.stack or place_of(weight.name).expert is None:
            return weight.stack[0] if weight.stack else 0
        if (key := _experts_key(weight.name)) not in self._experts:
            places = self._base.projections_beside(lora.target).values()
            self._experts[key] = 1 + max(place.expert or 0 for place in places)
        return self._experts[key]


def _experts_key(name: str) -> tuple[str, str]:
    """What is the same in the names of one projection's experts."""
    start, _, end = name.rpartition("experts.")
    return start, end.lstrip("0123456789")
