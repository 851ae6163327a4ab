"""How checkpoints name, fuse, transpose and stack the tensors of an FFN."""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from blockforge.errors import BlockforgeError, shown, suggestion
from blockforge.spec import BlockSpec, MoESpec, ResidualSpec
from blockforge.spec.base import Shape

OWN_LAYOUT = "blockforge"
EXPERT = "{expert}"
_ROLES = {
    "proj_in": "in",
    "proj_out": "out",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
}


class Slot(NamedTuple):
    """Where one of a block's tensors lies in a checkpoint.

    To read it, undo `is_row`, `flat`, `byte_blocks` and `transposed`, take the `half`, and stack
    the experts. To write it, go the other way.
    """

    names: tuple[str, ...]  # one, or with `per_expert` one for each expert
    per_expert: bool = False
    transposed: bool = False  # the last two axes are swapped
    half: int | None = None  # which half of a fused tensor, along `axis`
    interleaved: bool = False  # the halves alternate, rather than follow one another
    axis: int = -2  # the axis of the outputs, once any transposition is undone
    is_row: bool = False  # stored with a leading axis of 1
    flat: int = 0  # the number of experts, if their axis is merged with the next
    byte_blocks: bool = False  # each 4 uint32 are stored as a last axis of 16 uint8

    def stored_shape(self, shape: Shape) -> Shape:
        """The shape of each named tensor, for the block's tensor of this shape."""
        sizes = list(shape[1:] if self.per_expert else shape)
        if self.half is not None:
            sizes[self.axis] *= 2
        if self.transposed:
            sizes[-2:] = sizes[-1], sizes[-2]
        if self.byte_blocks:
            sizes[-1:] = sizes[-1] // 4, 16
        if self.flat:
            sizes[:2] = [sizes[0] * sizes[1]]
        return (1, *sizes) if self.is_row else tuple(sizes)


class Layout(NamedTuple):
    """One entry of layouts.yaml, with a part for dense blocks, for mixtures, or for both."""

    name: str
    dense: Mapping[str, Any]
    moe: Mapping[str, Any]

    @property
    def siblings(self) -> list[str]:
        return list((self.dense or self.moe).get("siblings", ()))

    @property
    def overflows_float16(self) -> bool:
        return "overflows_float16" in self.dense

    @property
    def on_request(self) -> bool:
        return "on_request" in self.dense

    def holds(self, spec: BlockSpec) -> bool:
        """Whether it has a place for every tensor of the spec's FFN."""
        return all(self.slot(bare(spec), key) for key in bare(spec).tensors())

    def settled_by_names(self, spec: BlockSpec) -> bool:
        """False where the same names may hold another order or transposition elsewhere."""
        return all(
            dense.get("distinctive") or not (slot.transposed or slot.half is not None)
            for key in bare(spec).tensors()
            if (slot := self.slot(bare(spec), key))
            for dense in [self._part(bare(spec), key)]
        )

    def slot(self, spec: BlockSpec, key: str) -> Slot | None:
        """The place of one tensor of a bare FFN below its prefix, if the layout has one."""
        path, _, tensor = key.rpartition(".")
        if key == "router.selection_bias":
            name, is_row = self.moe.get(tensor), self.moe.get("selection_bias_is_row", False)
            return Slot((name,), is_row=is_row) if name else None
        if path in ("router", "shared_gate"):
            return Slot((f"{self.moe[path]}.{tensor}",)) if path in self.moe else None
        experts = spec.num_experts if isinstance(spec, MoESpec) else 0
        return _dense_slot(self._part(spec, key), _ROLES[path.rpartition(".")[2]], tensor, experts)

    def _part(self, spec: BlockSpec, key: str) -> Mapping[str, Any]:
        """The dense layout that governs a key."""
        if not isinstance(spec, MoESpec):
            return self.dense
        part = key.partition(".")[0]
        return self.moe.get(part, {}) if part in ("experts", "shared") else {}

    def landmarks(self) -> Iterator[tuple[str, ...]]:
        """Pairs of names, any of which shows that a prefix holds an FFN in this layout."""
        experts = self.moe.get("experts", {})
        partner = self.moe["shared"] if self.moe.get("experts_under") else experts
        for parts in ((self.dense, self.dense), (experts, partner)):
            for roles in (("in", "out"), ("up", "down")):
                pairs = zip(parts, roles, strict=True)
                slots = [_dense_slot(dense, role, "weight", experts=1) for dense, role in pairs]
                if all(slots):
                    yield tuple(slot.names[0] for slot in slots if slot)


def _dense_slot(dense: Mapping[str, Any], role: str, tensor: str, experts: int) -> Slot | None:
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
    return Slot(
        names=numbered(name, experts),
        per_expert=per_expert,
        transposed=transposed and tensor == "weight",
        half=half,
        interleaved=half is not None and dense.get("interleaved", False),
        axis=-1 if tensor == "bias" else -2,
        flat=experts if dense.get("flat") else 0,
        byte_blocks=tensor == "weight" and dense.get("byte_blocks", False),
    )


@lru_cache(1024)
def numbered(name: str, experts: int) -> tuple[str, ...]:
    """A name for each expert, if it has a place for their number."""
    if EXPERT not in name:
        return (name,)
    return tuple(name.replace(EXPERT, str(number)) for number in range(experts))


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def bare(spec: BlockSpec) -> BlockSpec:
    """The FFN of a spec, without its norms and its quantization."""
    ffn = spec.ffn if isinstance(spec, ResidualSpec) else spec
    return _unquantized(ffn) if ffn.quantization else ffn


@cache
def _unquantized(spec: BlockSpec) -> BlockSpec:
    return spec.replace(quantization=None)


@cache
def all_layouts() -> dict[str, Layout]:
    data = yaml.load(Path(__file__).with_name("layouts.yaml").read_bytes(), yaml.CSafeLoader)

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
