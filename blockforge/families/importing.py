"""From a model's config to the spec of one layer's FFN, and to where its weights lie."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from blockforge.config.parse import parse_spec
from blockforge.errors import BlockforgeError, SpecError, dotted, shown, suggestion
from blockforge.families.catalog import Family, find_family, merged
from blockforge.families.expressions import Fields
from blockforge.families.layouts import forms_of, joined
from blockforge.families.quantization import stored_packings
from blockforge.families.sites import Site, best_sites, nothing_at
from blockforge.spec import ResidualSpec, Spec

MAX_LAYERS = 10_000

# What a head, a multimodal wrapper or a single-file export puts before a base model's names.
ROOTS = (
    "",
    "model",
    "transformer",
    "language_model",
    "language_model.model",
    "model.language_model",
    "model.text_model",
    "model.diffusion_model",
)
# transformers' own spellings, which mean something else or nothing in other libraries.
_ACTIVATIONS = {"gelu_fast": "gelu_tanh", "gelu_accurate": "gelu_tanh"}


class Layer(NamedTuple):
    """A family's entry as it applies to one layer of one config."""

    entry: Family
    fields: Fields
    number: int

    def sites(self, root: str) -> Iterator[Site]:
        """The places where the FFN may lie, in a checkpoint whose names start with `root`."""
        entry = merged(self.entry, self.entry.get("roots", {}).get(root, {}))
        block = joined(root, entry["block"].format(layer=self.number))
        norms = tuple(joined(block, name) for name in entry["norms"])
        for module in _listed(entry["module"]):
            for name in _listed(entry["layout"]):
                yield from (Site(joined(block, module), one, norms) for one in forms_of(name))

    def roots(self) -> list[str]:
        return [*ROOTS, *_listed(self.entry.get("base", []))]

    def spec(self, residual: bool) -> Spec:
        for key in ("refuse", "no_residual") if residual else ("refuse",):
            if reason := self.entry.get(key):
                what = "its residual block" if key == "no_residual" else "this config"
                advice = "; leave residual off to get the FFN alone" if key == "no_residual" else ""
                name = self.entry["name"]
                raise BlockforgeError(f"{name}: a spec cannot express {what}: {reason}{advice}")
        formulas = self._formulas()
        if residual:
            formulas = {"type": "residual", **self.entry["residual"], "ffn": formulas}
        formulas["dim"] = self.entry["dim"]
        try:
            return parse_spec(_respelt(self.fields.required(formulas)))
        except SpecError as error:
            causes = [
                f"{dotted(problem.path)}: {problem.message}"
                + self.fields.inputs(_at(formulas, problem.path))
                for problem in error.problems
            ]
            raise BlockforgeError(f"{self.entry['name']}: " + "; ".join(causes)) from None

    def _formulas(self) -> dict[str, Any]:
        ffn = self.entry["ffn"]
        if not self.entry.get("is_sparse"):
            return dict(ffn)
        moe = {"type": "moe", **self.entry["moe"]}
        for part in ("expert", "shared"):
            moe[part] = None if moe.get(part) is None else merged(ffn, moe[part])
        if moe["shared"] and not self.fields.required(moe["shared"]["inner_dim"]):
            moe["shared"] = None
        groups = moe.get("groups")
        if groups and self.fields.resolve(groups["count"]) == self.fields.resolve(groups["top_k"]):
            moe["groups"] = None  # every group is open
        return moe


class Imported(NamedTuple):
    """One layer's block, as a config describes it."""

    spec: Spec
    layers: int
    config: Mapping[str, Any]
    layer: Layer

    @property
    def family(self) -> str:
        return str(self.layer.entry["name"])

    def locate(self, names: Collection[str]) -> tuple[Spec, Site]:
        """Where the block lies among a checkpoint's names, and its spec as it is stored there."""
        roots = {
            site.prefix: root for root in self.layer.roots() for site in self.layer.sites(root)
        }
        candidates = [site for root in self.layer.roots() for site in self.layer.sites(root)]
        found = best_sites(self.spec, candidates, names)
        if not found:
            raise nothing_at(self.spec, candidates[0].prefix, names)
        site, spec = found[0], self.spec
        if len(prefixes := {one.prefix for one in found}) > 1:
            raise BlockforgeError(
                f"the layer is stored more than once ({', '.join(sorted(prefixes))}); "
                "choose one with load_weights and prefix="
            )
        if isinstance(spec, ResidualSpec) and self._offset_is_stored(roots[site.prefix], site):
            spec = spec.replace(norm={"offset": 0})
        return spec.with_packings(stored_packings(spec, site, names, self.config)), site

    def _offset_is_stored(self, root: str, site: Site) -> bool:
        return bool({root, site.layout.name} & set(self.layer.entry.get("offset_stored_in", ())))

    def in_dtype(self, spec: Spec, dtype: str) -> Spec:
        """The spec for weights of this dtype: in float16, T5 needs its last projection wider."""
        if dtype != "float16" or not self.layer.entry.get("overflows_float16"):
            return spec
        wide = {"out_dtype": "float32"}
        return spec.replace(ffn=wide) if isinstance(spec, ResidualSpec) else spec.replace(**wide)


def import_block(
    config: Mapping[str, Any],
    layer: int | None = None,
    stack: str | None = None,
    residual: bool = False,
) -> Imported:
    """The block of one layer. `layer` may be left out where all layers are alike."""
    family, text_config = find_family(config)
    layers = layers_of(in_stack(family, stack), text_config)
    if layer is None:
        _require_alike(layers, residual)
    elif isinstance(layer, bool) or not isinstance(layer, int) or not 0 <= layer < len(layers):
        raise BlockforgeError(
            f"no layer {shown(layer)}: this model has {len(layers)}, numbered 0 to {len(layers) - 1}"
        )
    chosen = layers[layer or 0]
    return Imported(chosen.spec(residual), len(layers), config, chosen)


def in_stack(family: Family, stack: str | None) -> Family:
    stacks = family.get("stacks") or {}
    if stack is None:
        return merged(family, next(iter(stacks.values()), {}))
    if not stacks:
        raise BlockforgeError(f"{family['name']} has a single stack of layers; leave stack out")
    if stack not in list(stacks):
        raise BlockforgeError(f"no stack {shown(stack)}; {suggestion(stack, stacks)}")
    return merged(family, stacks[stack])


def layers_of(family: Family, config: Mapping[str, Any]) -> list[Layer]:
    fields = Fields(config, family)
    count = fields.required(family["layers"])
    if type(count) is not int or not 1 <= count <= MAX_LAYERS:
        read = fields.inputs(family["layers"])
        raise BlockforgeError(f"the number of layers must be from 1 to {MAX_LAYERS:,}{read}")
    return [_layer(family, Fields(config, family, number), number) for number in range(count)]


def _layer(entry: Family, fields: Fields, number: int) -> Layer:
    if "moe" in entry and fields.resolve(entry["sparse"]["when"]):
        entry = merged(entry, entry["sparse"]) | {"is_sparse": True}
    for case in entry.get("cases") or ():
        if fields.resolve(case["when"]):
            cause = fields.inputs(case["when"])
            reasons = {key: case[key] + cause for key in ("refuse", "no_residual") if key in case}
            entry = merged(entry, case | reasons)
    return Layer(entry, fields, number)


def _require_alike(layers: list[Layer], residual: bool) -> None:
    kinds: dict[Spec | str, list[int]] = {}
    for layer in layers:
        try:
            kinds.setdefault(layer.spec(residual), []).append(layer.number)
        except BlockforgeError as error:
            kinds.setdefault(str(error), []).append(layer.number)
    if len(kinds) > 1:
        parts = [f"{shown(numbers)}: {_summary(kind)}" for kind, numbers in kinds.items()]
        raise BlockforgeError(f"the layers differ ({'; '.join(parts[:4])}); choose a layer")


def _summary(kind: Spec | str) -> str:
    if isinstance(kind, str):
        return "not supported"
    ffn = kind.ffn if isinstance(kind, ResidualSpec) else kind
    return "moe" if ffn.type == "moe" else f"{ffn.type}, {ffn.inner_dim} wide"


def _respelt(data: dict[str, Any]) -> dict[str, Any]:
    data = {key: _respelt(item) if isinstance(item, dict) else item for key, item in data.items()}
    if isinstance(name := data.get("activation"), str):
        data["activation"] = _ACTIVATIONS.get(name, name)
    return data


def _at(data: Any, path: tuple[str | int, ...]) -> Any:
    for key in path:
        if isinstance(data, Mapping):
            data = data.get(key, data)
    return data


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
