"""A family's entry as it applies to one layer of one config: its spec, and where it may lie."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from blockforge.config.parse import parse_spec
from blockforge.errors import BlockforgeError, KeyPath, SpecError, dotted, shown, suggestion
from blockforge.families.catalog import Family, find_family, find_model, merged
from blockforge.families.expressions import ConfigValues, as_list
from blockforge.families.model_classes import ForeignClass, foreign_classes
from blockforge.families.towers import find_tower, tower_names
from blockforge.families.unread_fields import MAX_LAYERS, UnreadField, contradicting, unread_fields
from blockforge.layouts.catalog import Layout, forms_of
from blockforge.layouts.location import Location
from blockforge.layouts.names import joined
from blockforge.spec import Spec

# Prefixes that a head or a multimodal wrapper adds to a model's tensor names.
_ROOTS = (
    "model",
    "",
    "transformer",
    "language_model",
    "language_model.model",
    "model.language_model",
)
# transformers' names for the tanh GELU. Specs don't accept them: MLX's "fast" GELU is another one.
_TANH_GELUS = ("gelu_fast", "gelu_accurate")
_MLX_LM_ROOT = "language_model.model."  # the prefix that mlx-lm writes; so does transformers' LLaVA
_WAY_ON = (
    "If that has no effect on the block, remove it from the config; otherwise write the spec by "
    "hand, load it with load_weights, and check it with verify"
)

ShapeOf = Callable[[str], tuple[int, ...]]


@dataclass
class _Stack:
    """What the layers of one stack share. The config is searched once, when a spec is asked for."""

    family: Family
    config: Mapping[str, Any]
    name: str | None

    @cached_property
    def unread_fields(self) -> list[UnreadField]:
        return unread_fields(self.family, self.config)

    @cached_property
    def foreign_classes(self) -> list[ForeignClass]:
        return foreign_classes(self.family, self.config)


class ModelLayer(NamedTuple):
    """One layer of a model, with its family's entry as it applies to that layer."""

    entry: Family
    values: ConfigValues
    number: int
    is_moe: bool
    stack: _Stack

    @property
    def has_ffn(self) -> bool:
        return self.entry.get("has_ffn") is not False

    def locations(self, wrappers: Sequence[str] = ("",)) -> Iterator[Location]:
        """Every place where a checkpoint of this family may keep the block, below any wrapper."""
        for wrapper, (root, entry) in product(wrappers, self._entries_by_root()):
            start = joined(wrapper, root)
            blocks = [
                joined(start, one.format(layer=self.number)) for one in as_list(entry["block"])
            ]
            modules, layouts = as_list(entry["module"]), layouts_in(entry)
            norms = [entry.get("norms") or [], *filter(None, [entry.get("old_norms")])]
            for block, module, layout, names in product(blocks, modules, layouts, norms):
                yield Location(
                    joined(block, module),
                    layout,
                    tuple(joined(block, name) for name in names),
                    layer_scale=joined(block, scale) if (scale := entry.get("layer_scale")) else "",
                )

    def _entries_by_root(self) -> Iterator[tuple[str, Family]]:
        own = self.entry.get("roots") or {}
        roots = {root: own.get(root) for root in [*_ROOTS, *own]}
        if paths := self.entry.get("under"):  # a tower: the usual roots hold the other layers
            roots = {
                joined(joined(head, path), root): own.get(root)
                for head, path, root in product(("", "model"), paths, ["", *own])
            }
        for root, changes in roots.items():
            yield from ((root, one) for one in namings_of(merged(self.entry, changes or {})))

    def usual_location(self) -> Location:
        """The first of `locations`, without what a checkpoint may put before the base model."""
        block = as_list(self.entry["block"])[0].format(layer=self.number)
        block = joined(self.entry.get("under", [""])[0], block)
        return Location(joined(block, as_list(self.entry["module"])[0]), layouts_in(self.entry)[0])

    def has_offset_stored(self, names: Collection[str], shape_of: ShapeOf) -> bool | None:
        """Whether mlx-lm has added the norm's offset to its weight. None if nothing shows it."""
        mark = self.entry.get("offset_stored_with")
        if mark and any(mark in name for name in names):
            return True
        if not (ending := self.entry.get("offset_stored_with_conv")):
            return False
        # When mlx-lm adds the offset, it also transposes each convolution's weight from
        # (channels, 1, size) to (channels, size, 1).
        if kernel := next((name for name in names if name.endswith(ending)), None):
            shape = shape_of(kernel)
            if len(shape) == 3 and shape[1] != shape[2]:
                return shape[2] == 1
        return None if any(name.startswith(_MLX_LM_ROOT) for name in names) else False

    def spec(self, residual: bool) -> Spec:
        """The layer's block, unless something in the config says that it may be another."""
        spec, name = self._entry_spec(residual), self.entry["name"]
        has_mixtures = bool(self.entry.get("sparse"))
        if fields := contradicting(self.stack.unread_fields, spec, self.number, has_mixtures):
            is_around = all(field.bears_on == "residual" for field in fields)
            part = "the norm or the skip connection" if is_around else "the FFN"
            advice = "; or leave residual off to get the FFN alone" if is_around else ""
            raise BlockforgeError(
                f"{name}: the config has {', '.join(map(str, fields[:5]))}, which may change "
                f"{part} but which this family does not read. {_WAY_ON}{advice}"
            )
        for foreign in self.stack.foreign_classes:
            if self._spec_as(foreign.family, residual) != spec:
                raise BlockforgeError(
                    f"{name}: the config's {foreign}, which is another model, and its block may "
                    f"differ. {_WAY_ON}"
                )
        return spec

    def _spec_as(self, family: Family | None, residual: bool) -> Spec | None:
        """This layer's spec if the config is read as another family's; None if it can't be."""
        if family is not None:
            with suppress(BlockforgeError):
                other = _Stack(_in_stack(family, self.stack.name), self.stack.config, None)
                return _layer(other, self.number)._entry_spec(residual)
        return None

    def _entry_spec(self, residual: bool) -> Spec:
        """The spec that the entry's formulas give, whatever else the config holds."""
        name = self.entry["name"]
        if not self.has_ffn:
            raise BlockforgeError(f"{name}: this layer has no FFN")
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
            return parse_spec(_with_our_activations(self.values.required(formulas)))
        except SpecError as error:
            causes = [
                f"{dotted(problem.path)}: {problem.message}"
                + self.values.inputs(_formula_at(formulas, problem.path))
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
            moe["groups"] = None  # choosing all the groups is the same as having none
        return moe


def layers_of(config: Mapping[str, Any], stack: str | None) -> list[ModelLayer]:
    """Each layer of a stack. The config's refusals come later, from `ModelLayer.spec`."""
    shared = _find_stack(config, stack)
    if layers := _layers_if_any(shared, may_be_empty=len(stack_names(config)) > 1):
        return layers
    read = ConfigValues(shared.config, shared.family).inputs(shared.family["layers"])
    raise BlockforgeError(f"this model's {shared.name} stack has no layers{read}")


def stacks_of(config: Mapping[str, Any]) -> dict[str | None, list[ModelLayer]]:
    """The layers of each stack that has any. An entry without `stacks` has one, with no name."""
    names: list[str | None] = [*stack_names(config)] or [None]
    is_multimodal, stacks = "wraps" in find_model(config), {}
    for name in names:
        try:
            stacks[name] = _layers_if_any(_find_stack(config, name), may_be_empty=len(names) > 1)
        except BlockforgeError:
            if not is_multimodal or name == "text":  # a language model is of use without its towers
                raise
    stacks = {name: layers for name, layers in stacks.items() if layers}
    return stacks or {names[0]: layers_of(config, names[0])}  # raises the cause


def stack_names(config: Mapping[str, Any]) -> list[str]:
    model = find_model(config)
    return tower_names(model, config) or list(stacks_in(model))


def stacks_to_offer(config: Mapping[str, Any]) -> list[str]:
    """The stacks' names, without those to which this config gives no layers."""

    def is_empty(name: str) -> bool:
        with suppress(BlockforgeError):  # the cause is given to a user who chooses this stack
            stack = _find_stack(config, name)
            return not ConfigValues(stack.config, stack.family).required(stack.family["layers"])
        return False

    return [name for name in stack_names(config) if not is_empty(name)]


def _find_stack(config: Mapping[str, Any], stack: str | None) -> _Stack:
    model = find_model(config)
    towers = list(model.get("towers") or ())
    if stack not in towers:  # if the config lacks a tower, `find_tower` says why
        offered = stacks_to_offer(config) if stack is None else []
        stack = _chosen_stack(model, offered or stack_names(config), stack)
    if stack and stack in towers:
        family, config = find_tower(model, stack, config)
    else:
        family, config = find_family(config)
    return _Stack(_in_stack(family, stack), config, stack)


def _layers_if_any(stack: _Stack, may_be_empty: bool) -> list[ModelLayer]:
    values, formula = ConfigValues(stack.config, stack.family), stack.family["layers"]
    count = values.required(formula)
    if isinstance(count, bool) or count not in range(0 if may_be_empty else 1, MAX_LAYERS + 1):
        read = values.inputs(formula)
        raise BlockforgeError(f"the layer count must be a number from 1 to {MAX_LAYERS}{read}")
    return [_layer(stack, number) for number in range(int(count))]


def stacks_in(family: Family) -> dict[str, Family]:
    """The changes for each stack of an entry, without the stacks that a null has removed."""
    return {name: one for name, one in (family.get("stacks") or {}).items() if one is not None}


def layouts_in(entry: Family) -> list[Layout]:
    return [form for name in as_list(entry["layout"]) for form in forms_of(name)]


def namings_of(entry: Family) -> list[Family]:
    """The entry under its usual names, and under each of its `other_names`."""
    return [entry, *(merged(entry, names) for names in entry.get("other_names") or ())]


def entries_of(family: Family) -> Iterator[Family]:
    """The entry of a family under each of its stacks and conditions, whatever the config."""
    for stack in stacks_in(family).values() or [{}]:
        entry = merged(family, stack)
        changes = [entry.get("sparse"), *(entry.get("when") or {}).values()]
        yield from (entry, *(merged(entry, one) for one in changes if one is not None))


def _chosen_stack(family: Family, names: list[str], stack: str | None) -> str | None:
    aliases: Mapping[str, str | None] = family.get("stack_aliases", {})
    stack = aliases.get(str(stack), stack)
    if stack is None:
        default: str | None = "text" if "wraps" in family else family.get("default_stack")
        if len(names) > 1 and not default:
            raise BlockforgeError(
                "this model has several stacks; with --stack or stack=, choose from "
                + ", ".join(names)
            )
        return default or next(iter(names), None)
    if not names:
        raise BlockforgeError(f"{family['name']} has a single stack of layers; leave stack out")
    if stack not in names:
        raise BlockforgeError(f"no stack {shown(stack)}; {suggestion(stack, names)}")
    return stack


def _in_stack(family: Family, stack: str | None) -> Family:
    """The entry for its stack of this name or, if it has none such, for its default one."""
    if stack not in (names := list(stacks_in(family))):
        stack = _chosen_stack(family, names, None)
    if stack is None:
        return family
    # A field that only another stack reads is not an unread one, so the formulas that this stack
    # replaces stay in the entry.
    changes = family["stacks"][stack]
    return merged(family, changes) | {"replaced": {key: family.get(key) for key in changes}}


def _layer(stack: _Stack, number: int) -> ModelLayer:
    entry, values = stack.family, ConfigValues(stack.config, stack.family, number)
    is_moe = bool(entry.get("sparse")) and values.holds(entry["sparse"]["if"])
    if is_moe:
        entry = merged(entry, entry["sparse"])
    for condition, changes in (entry.get("when") or {}).items():
        if changes and values.holds(condition):
            cause = values.inputs(condition)
            reasons = {k: changes[k] + cause for k in ("refuse", "no_residual") if k in changes}
            entry = merged(entry, changes | reasons)
    return ModelLayer(entry, values, number, is_moe, stack)


def _with_our_activations(data: dict[str, Any]) -> dict[str, Any]:
    data = {
        key: _with_our_activations(item) if isinstance(item, dict) else item
        for key, item in data.items()
    }
    if data.get("activation") in _TANH_GELUS:
        data["activation"] = "gelu_tanh"
    return data


def _formula_at(formulas: Any, path: KeyPath) -> Any:
    for key in path:
        if isinstance(formulas, Mapping):
            formulas = formulas.get(key, formulas)
    return formulas
