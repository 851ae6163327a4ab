"""Where a block lies in a checkpoint: a prefix, a layout, its norms, and any other names."""

import re
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from blockforge.errors import BlockforgeError
from blockforge.layouts.catalog import OWN_LAYOUT, Layout, all_layouts, float_ffn
from blockforge.layouts.names import TensorNames, joined, parent_of, start_of
from blockforge.layouts.stored_tensor import EXPERT, StoredTensor, numbered
from blockforge.spec import ResidualSpec, Spec

_ATTENTION = re.compile(r"\w*(attn|attention)\w*")
# Only the usual norms of a layer. One inside the FFN, such as `ffn_layernorm`, must be noticed.
_LAYERS_NORM = re.compile(
    r"(ln|norm|layer_?norm)_?(\d|before|after)|(input|final)_layer_?norm|mlp_ln"
    r"|(lambda|gamma|ls|layer_scale)_?\d"  # and its layer scales
)
LAYER_SCALE = "layer_scale.weight"


def is_norm(key: str) -> bool:
    return key.partition(".")[0] in ("norm", "out_norm")


def is_vector(key: str) -> bool:
    """Whether a key is that of a norm or the layer scale, as opposed to a projection's."""
    return is_norm(key) or is_inner_norm(key) or key.partition(".")[0] == "layer_scale"


def is_inner_norm(key: str) -> bool:
    return "inner_norm" in key.split(".")


class Location(NamedTuple):
    prefix: str  # of the FFN, with no final dot
    layout: Layout
    norms: tuple[str, ...] = ()  # full paths of `norm` and, in a sandwich, `out_norm`
    # From the block's layers or weight keys to full names that replace the layout's. A renamed
    # tensor keeps the layout's fusing and transposition.
    renamed: Mapping[str, str] = MappingProxyType({})
    passed_over: tuple[str, ...] = ()  # full paths beside the block's tensors that are not its own
    layer_scale: str = ""  # the full name of that tensor

    def stored_tensors(self, spec: Spec) -> dict[str, StoredTensor]:
        """The stored form of each of the block's tensors, by weight key."""
        found = {}
        for key in spec.tensors():
            if (stored := self.stored_tensor(spec, key)) is None:
                what = f"quantized weights ({key})" if key.endswith(".scales") else key
                raise BlockforgeError(f"layout {self.layout.name!r} has no place for {what}")
            found[key] = stored
        return found

    def checked_tensors(self, spec: Spec) -> dict[str, StoredTensor]:
        """`stored_tensors`, provided that the layout can hold the spec's quantization."""
        found, packings = self.stored_tensors(spec), spec.packings()
        for key, stored in found.items():
            packing = packings.get(key.removesuffix(".weight"))
            if stored.byte_blocks and (packing is None or packing.mode != "mxfp4"):
                raise BlockforgeError(
                    f"layout {self.layout.name!r} has no place for {key} as {packing or 'float'}; "
                    "it holds mxfp4 weights with their scales"
                )
        return found

    def stored_names(self, spec: Spec) -> list[str]:
        return [name for one in self.stored_tensors(spec).values() for name in one.names]

    def packed_layers(self, spec: Spec, names: Collection[str]) -> dict[str, str]:
        """The projections that are stored with scales, each with its path in the checkpoint."""
        return {
            path: scales.names[0].removesuffix(".scales")
            for path in spec.projections()
            if (scales := self.stored_tensor(spec, f"{path}.scales")) and scales.names[0] in names
        }

    def is_complete(self, spec: Spec, names: TensorNames) -> bool:
        """Whether all of the FFN's tensors are here."""
        wanted = self.stored_names(float_ffn(spec))
        return names.count(wanted) == len(wanted)

    def claimed_names(self, spec: Spec, names: TensorNames) -> list[str]:
        """The names that belong to the block, whether or not its spec has a place for them."""
        found = [name for norm in self._norm_paths(spec) for name in names.under(norm)]
        for module in self._modules(spec):
            here, start = names.under(module), len(start_of(module))
            children = {name[start:].partition(".")[0] for name in here}
            others = [child for child in children if _ATTENTION.fullmatch(child)]
            if others:  # this is a whole layer, in which the FFN has no module of its own
                others += filter(_LAYERS_NORM.fullmatch, children)
            paths = [joined(module, other) for other in others]
            paths += [joined(self.prefix, sibling) for sibling in self.layout.siblings]
            starts = tuple(map(start_of, [*paths, *self.passed_over]))
            found += [name for name in here if not f"{name}.".startswith(starts)]
        return list(dict.fromkeys(found))

    def layer_paths(self, spec: Spec) -> set[str]:
        """The paths that may be that of the layer which holds the block."""
        modules = self._modules(spec)
        around = [one for one in modules if not one.rpartition(".")[2].isdecimal()]
        return {*modules, *map(parent_of, [*around, *self._norm_paths(spec)])}

    def stored_tensor(self, spec: Spec, key: str) -> StoredTensor | None:
        layer, _, tensor = key.rpartition(".")
        stored = self._in_layout(spec, key)
        if key in self.renamed:
            name = self.renamed[key]
        elif layer in self.renamed:
            name = f"{self.renamed[layer]}.{tensor}"
        else:
            return stored
        projection = spec.projections().get(layer)
        experts = projection.stack[0] if projection and projection.stack and EXPERT in name else 0
        names = numbered(name, experts) or (name,)
        return (stored or StoredTensor(names))._replace(names=names, per_expert=bool(experts))

    def _in_layout(self, spec: Spec, key: str) -> StoredTensor | None:
        if key == LAYER_SCALE:
            return StoredTensor((self.layer_scale,)) if self.layer_scale else None
        if is_norm(key):
            norm, _, tensor = key.partition(".")
            path = dict(zip(spec.norm_names, self.norms, strict=False)).get(norm)
            return StoredTensor((f"{path}.{tensor}",)) if path else None
        stored = self.layout.stored_tensor(spec.ffn_spec, key.removeprefix("ffn."))
        start = start_of(self.prefix)
        return stored and stored._replace(names=tuple([start + name for name in stored.names]))

    def _norm_paths(self, spec: Spec) -> Iterable[str]:
        paths = dict(zip(spec.norm_names, self.norms, strict=False))
        for key, name in self.renamed.items():
            if is_norm(key):
                paths[key.partition(".")[0]] = re.sub(r"\.(weight|bias|gamma|beta)$", "", name)
        return paths.values()

    def _modules(self, spec: Spec) -> set[str]:
        """The paths that hold the projections. All else under them belongs to the FFN too."""
        if all(map(is_vector, self.renamed)):
            return {self.prefix}
        weights = (self.stored_tensor(spec, f"{path}.weight") for path in spec.projections())
        return {parent_of(one.names[0].removesuffix(".weight")) for one in weights if one}


def own_location(spec: Spec, prefix: str = "") -> Location:
    """The block under blockforge's own keys."""
    norms = tuple(joined(prefix, name) for name in spec.norm_names)
    scale = (
        joined(prefix, LAYER_SCALE) if isinstance(spec, ResidualSpec) and spec.layer_scale else ""
    )
    return Location(
        joined(prefix, "ffn") if norms else prefix,
        all_layouts()[OWN_LAYOUT],
        norms,
        layer_scale=scale,
    )


def best_locations(spec: Spec, choices: Iterable[Location], names: TensorNames) -> list[Location]:
    """The choices where the most of the FFN's tensors are. Of two that read alike, one is kept."""
    ffn = float_ffn(spec)
    ranked: dict[tuple[StoredTensor, ...], tuple[int, Location]] = {}
    for choice in sorted(choices, key=lambda choice: not has_norms(choice.norms, names)):
        if all(choice.stored_tensor(ffn, key) for key in ffn.tensors()):
            stored = tuple(choice.stored_tensors(ffn).values())
            ranked.setdefault(stored, (sum(names.count(one.names) for one in stored), choice))
    most = max((present for present, _ in ranked.values()), default=0)
    return [choice for present, choice in ranked.values() if present == most > 0]


def has_norms(norms: Iterable[str], names: Collection[str]) -> bool:
    return all(f"{norm}.weight" in names or f"{norm}.gamma" in names for norm in norms)
