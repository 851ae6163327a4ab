"""The layouts of table/: how models name, fuse, transpose and stack an FFN's tensors."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from blockforge.errors import BlockforgeError, shown, suggestion
from blockforge.layouts.names import joined
from blockforge.layouts.stored_tensor import EXPERT, StoredTensor, numbered
from blockforge.spec import MoESpec, Spec

OWN_LAYOUT = "blockforge"
# What the table calls each role.
_TABLE_KEYS = {
    "proj_in": "in",
    "proj_out": "out",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
}


class Layout(NamedTuple):
    """One entry of the table, with a part for dense blocks, for mixtures, or for both."""

    name: str
    dense: Mapping[str, Any]
    moe: Mapping[str, Any]

    @property
    def siblings(self) -> list[str]:
        return list((self.dense or self.moe).get("siblings", ()))

    @property
    def overflows_float16(self) -> bool:
        return "overflows_float16" in self.dense

    def is_chosen_by_names(self, spec: Spec) -> bool:
        names_its_norm = (
            "inner_norm" in self.dense and "inner_norm.weight" in spec.ffn_spec.vectors()
        )
        return names_its_norm or "on_request" not in self.dense

    def holds(self, spec: Spec) -> bool:
        """Whether it has a place for every tensor of the spec's FFN."""
        ffn = float_ffn(spec)
        return all(self.stored_tensor(ffn, key) for key in ffn.tensors())

    def is_certain_from_names(self, spec: Spec) -> bool:
        """False if some other model may use the same names with another order or transposition."""
        ffn = float_ffn(spec)
        return all(
            self._part(ffn, key).get("distinctive") or not (one.transposed or one.half is not None)
            for key in ffn.tensors()
            if (one := self.stored_tensor(ffn, key))
        )

    def stored_tensor(self, spec: Spec, key: str) -> StoredTensor | None:
        """One tensor of an FFN, named from the FFN's prefix on. None if it has no place here."""
        path, _, tensor = key.rpartition(".")
        if key == "router.selection_bias":
            name, is_row = self.moe.get(tensor), self.moe.get("selection_bias_is_row", False)
            return StoredTensor((name,), leading_axes=int(is_row)) if name else None
        if path in ("router", "shared_gate"):
            return StoredTensor((f"{self.moe[path]}.{tensor}",)) if path in self.moe else None
        dense, layer = self._part(spec, key), path.rpartition(".")[2]
        if layer == "inner_norm":
            name = joined(dense.get("at", ""), dense.get(layer, layer))
            return StoredTensor((f"{name}.{tensor}",)) if dense else None
        experts = spec.num_experts if isinstance(spec, MoESpec) else 0
        return _in_dense(dense, _TABLE_KEYS[layer], tensor, experts)

    def _part(self, spec: Spec, key: str) -> Mapping[str, Any]:
        """The dense layout that governs a key."""
        if not isinstance(spec, MoESpec):
            return self.dense
        part = key.partition(".")[0]
        return self.moe.get(part, {}) if part in ("experts", "shared") else {}

    def landmarks(self) -> Iterator[tuple[str, str, bool]]:
        """Pairs of names that show an FFN in this layout, and whether it is a mixture."""
        if "on_request" in self.dense:  # it has another layout's names
            return
        experts = self.moe.get("experts", {})
        partner = self.moe["shared"] if self.moe.get("experts_under") else experts
        for parts in ((self.dense, self.dense), (experts, partner)):
            for roles in (("in", "out"), ("up", "down")):
                pairs = zip(parts, roles, strict=True)
                first, last = (_in_dense(dense, role, "weight", experts=1) for dense, role in pairs)
                if first and last:
                    yield first.names[0], last.names[0], parts[0] is experts


def _in_dense(
    dense: Mapping[str, Any], role: str, tensor: str, experts: int
) -> StoredTensor | None:
    half = None
    if role in ("gate", "up") and "fused" in dense:
        name, half = dense["fused"], dense.get("order", ["gate", "up"]).index(role)
    else:
        name = dense.get(role, dense.get("down") if role == "out" else None)
    suffix = dense["suffixes"].get(tensor) if "suffixes" in dense else f".{tensor}"
    transposed = dense.get("transposed", False)
    if isinstance(transposed, list):
        transposed = role in transposed
    if name is None or suffix is None or (transposed and tensor not in ("weight", "bias")):
        return None
    name = joined(dense.get("at", ""), name) + suffix
    per_expert = EXPERT in name
    return StoredTensor(
        names=numbered(name, experts),
        per_expert=per_expert,
        transposed=transposed and tensor == "weight",
        half=half,
        interleaved=half is not None and dense.get("interleaved", False),
        axis=-1 if tensor == "bias" else -2,
        flat=experts if dense.get("flat") else 0,
        byte_blocks=tensor == "weight" and dense.get("byte_blocks", False),
    )


def float_ffn(spec: Spec) -> Spec:
    """The FFN of a spec, without the norms around it and its quantization."""
    ffn = spec.ffn_spec
    return _unquantized(ffn) if ffn.quantization else ffn


def without_inner_norm(ffn: Spec) -> Spec:
    if isinstance(ffn, MoESpec):
        return ffn.replace(shared={"inner_norm": None}) if ffn.shared else ffn
    return ffn.replace(inner_norm=None)


@cache
def _unquantized(spec: Spec) -> Spec:
    return spec.replace(quantization=None)


@cache
def all_layouts() -> dict[str, Layout]:
    data: dict[str, dict[str, Any]] = {"dense": {}, "experts": {}, "moe": {}}
    files = Path(__file__).with_name("table").glob("*.yaml")
    # Of two layouts that read alike, the first is reported, so the best-known names come first.
    for file in sorted(files, key=lambda file: (file.stem != "text", file)):
        for section, entries in yaml.load(file.read_bytes(), yaml.CSafeLoader).items():
            data[section] |= entries

    def placed(part: Mapping[str, Any]) -> dict[str, Any]:
        return {"at": "", **data["dense"][part["like"]], **part}

    mixtures = {}
    for name, entry in data["moe"].items():
        for form, changes in entry["forms"].items():
            moe = entry | changes | {"experts": placed(data["experts"][changes["experts"]])}
            moe["experts"]["at"] = joined(moe.get("experts_under", ""), moe["experts"]["at"])
            if "shared" in moe:
                moe["shared"] = placed(moe["shared"])
            mixtures[f"{name}-{form}" if form else name] = moe | {"form_of": name}
    return {
        name: Layout(name, data["dense"].get(name, {}), mixtures.get(name, {}))
        for name in data["dense"] | mixtures
    }


def find_layout(name: object) -> Layout:
    layouts = all_layouts()
    if isinstance(name, str) and (found := layouts.get(name.lower().replace("_", "-"))):
        return found
    raise BlockforgeError(f"no layout {shown(name)}; {suggestion(name, layouts)}")


def forms_of(name: str) -> list[Layout]:
    """A layout, and the other forms in which its experts may be stored."""
    return [one for one in all_layouts().values() if name in (one.name, one.moe.get("form_of"))]
