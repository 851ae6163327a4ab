"""A family's entry as it applies to one layer of one config: its spec, and where it may lie."""

from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from blockforge.config.parse import parse_spec
from blockforge.errors import BlockforgeError, KeyPath, SpecError, dotted, shown, suggestion
from blockforge.families.catalog import Family, merged
from blockforge.families.expressions import ConfigValues, as_list
from blockforge.families.layouts import Layout, forms_of, joined
from blockforge.families.sites import Site
from blockforge.spec import Spec

MAX_LAYERS = 1000

# What a head, a multimodal wrapper or a single-file export puts before a base model's names.
_ROOTS = (
    "model",
    "",
    "transformer",
    "language_model",
    "language_model.model",
    "model.language_model",
    "model.diffusion_model",
)
# transformers' own spellings, which mean something else or nothing in other libraries.
_ACTIVATIONS = {"gelu_fast": "gelu_tanh", "gelu_accurate": "gelu_tanh"}


class ModelLayer(NamedTuple):
    """One layer of a model, with its family's entry as it applies to that layer."""

    entry: Family
    values: ConfigValues
    number: int
    is_moe: bool

    def sites(self) -> Iterator[Site]:
        """Every place where a checkpoint of this family may keep the block."""
        own_roots = self.entry.get("roots") or {}
        for root in dict.fromkeys([*_ROOTS, *own_roots]):
            entry = merged(self.entry, own_roots.get(root, {}))
            blocks = [
                joined(root, one.format(layer=self.number)) for one in as_list(entry["block"])
            ]
            modules, layouts = as_list(entry["module"]), layouts_in(entry)
            norms = [entry.get("norms", []), *filter(None, [entry.get("old_norms")])]
            for block, module, layout, names in product(blocks, modules, layouts, norms):
                yield Site(joined(block, module), layout, tuple(joined(block, n) for n in names))

    def has_offset_stored(self, names: Collection[str]) -> bool:
        """Whether mlx-lm wrote this checkpoint, and added the norm's offset to its weight."""
        mark = self.entry.get("offset_stored_with")
        return mark is not None and any(mark in name for name in names)

    def spec(self, residual: bool) -> Spec:
        name = self.entry["name"]
        if reason := self.entry.get("refuse"):
            raise BlockforgeError(f"{name}: this FFN cannot be imported: {reason}")
        formulas = self._moe() if self.is_moe else self.entry["ffn"]
        if residual:
            if reason := self.entry.get("no_residual"):
                raise BlockforgeError(
                    f"{name}: a residual spec cannot express this model's block: {reason}; "
                    "leave residual off to get the FFN alone"
                )
            formulas = {"type": "residual", **self.entry["residual"], "ffn": formulas}
        formulas = {**formulas, "dim": self.entry["dim"]}
        try:
            return parse_spec(_respelt(self.values.required(formulas)))
        except SpecError as error:
            causes = [
                f"{dotted(problem.path)}: {problem.message}"
                + self.values.inputs(_at(formulas, problem.path))
                for problem in error.problems
            ]
            raise BlockforgeError(f"{name}: " + "; ".join(causes)) from None

    def _moe(self) -> dict[str, Any]:
        moe = {"type": "moe", **self.entry["moe"]}
        for part in ("expert", "shared"):
            moe[part] = None if moe.get(part) is None else merged(self.entry["ffn"], moe[part])
        if moe["shared"] and self.values.required(moe["shared"]["inner_dim"]) == 0:
            moe |= {"shared": None, "shared_gate": None}
        groups = moe.get("groups")
        if groups and self.values.resolve(groups["count"]) == self.values.resolve(groups["top_k"]):
            moe["groups"] = None  # every group is open
        return moe


def layers_of(family: Family, config: Mapping[str, Any], stack: str | None) -> list[ModelLayer]:
    family = _in_stack(family, stack)
    values = ConfigValues(config, family)
    if changed := _set_per_layer(config) & set(family["defaults"]):
        raise BlockforgeError(
            f"`per_layer_config` is not supported for {', '.join(sorted(changed))}"
        )
    count = values.required(family["layers"])
    if isinstance(count, bool) or count not in range(1, MAX_LAYERS + 1):
        read = values.inputs(family["layers"])
        raise BlockforgeError(f"the layer count must be a number from 1 to {MAX_LAYERS}{read}")
    return [
        _layer(family, ConfigValues(config, family, number), number) for number in range(int(count))
    ]


def layouts_in(entry: Family) -> list[Layout]:
    return [form for name in as_list(entry["layout"]) for form in forms_of(name)]


def variants_of(family: Family) -> Iterator[Family]:
    """The entry of a family under each of its stacks and conditions, whatever the config."""
    changes: list[Family | None] = [{}, family.get("sparse"), *family.get("when", {}).values()]
    for stack in (family.get("stacks") or {"": {}}).values():
        yield from (merged(merged(family, stack), one) for one in changes if one is not None)


def _set_per_layer(config: Mapping[str, Any]) -> set[str]:
    """The fields that the config overrides for single layers."""
    by_layer = config.get("per_layer_config")
    changes = by_layer.values() if isinstance(by_layer, Mapping) else ()
    return {field for change in changes if isinstance(change, Mapping) for field in change}


def _in_stack(family: Family, stack: str | None) -> Family:
    stacks = family.get("stacks", {})
    if stack is None:
        return merged(family, next(iter(stacks.values()), {}))
    if not stacks:
        raise BlockforgeError(f"{family['name']} has a single stack of layers; leave stack out")
    if stack not in list(stacks):
        raise BlockforgeError(f"no stack {shown(stack)}; {suggestion(stack, stacks)}")
    return merged(family, stacks[stack])


def _layer(entry: Family, values: ConfigValues, number: int) -> ModelLayer:
    is_moe = "sparse" in entry and values.holds(entry["sparse"]["if"])
    if is_moe:
        entry = merged(entry, entry["sparse"])
    for condition, changes in entry.get("when", {}).items():
        if changes and values.holds(condition):
            cause = values.inputs(condition)
            reasons = {k: changes[k] + cause for k in ("refuse", "no_residual") if k in changes}
            entry = merged(entry, changes | reasons)
    return ModelLayer(entry, values, number, is_moe)


def _respelt(data: dict[str, Any]) -> dict[str, Any]:
    data = {key: _respelt(item) if isinstance(item, dict) else item for key, item in data.items()}
    if isinstance(name := data.get("activation"), str):
        data["activation"] = _ACTIVATIONS.get(name, name)
    return data


def _at(formulas: Any, path: KeyPath) -> Any:
    for key in path:
        if isinstance(formulas, Mapping):
            formulas = formulas.get(key, formulas)
    return formulas
