"""A written spec, made ready for its pydantic model: presets expanded, names checked.

A wrong name is reported and replaced by our best guess, so that the rest is checked in the same
run. The error stays, so a guess never ends up in a block.
"""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from blockforge.config import advice
from blockforge.config.advice import PARTS
from blockforge.config.one_line import is_one_line_spec, read_one_line_spec
from blockforge.config.tree import Unresolved, entries
from blockforge.errors import KeyPath, Problem, SpecError, closest, shown
from blockforge.presets import all_presets, find_preset
from blockforge.spec import SPEC_TYPES, BlockSpec
from blockforge.spec.activations import gated_advice
from blockforge.spec.overrides import overridden
from blockforge.spec.quantization import QuantizationSettings
from blockforge.spec.scalars import lower_case, number_in
from blockforge.spec.strict_model import INNER_FIELDS, StrictModel

Data = dict[Any, Any]

INNER_TYPES = {
    "ffn": ("plain", "gated", "moe"),
    "expert": ("plain", "gated"),
    "shared": ("plain", "gated"),
}


class NormalizedSpec:
    """`data` for the model, and the `problems` met on the way to it."""

    def __init__(self, written: Any) -> None:
        self.problems: list[Problem] = []
        self._written_as: dict[KeyPath, Any] = {}
        self._reported: set[KeyPath] = set()  # paths that already have an error
        self.data = self._block(written, (), tuple(SPEC_TYPES))

    def add(self, problems: Sequence[Problem]) -> None:
        """Note the problems that the model finds in `data`, except those already reported."""
        for problem in problems:
            if problem.rule != "missing-field":
                self._note(problem)
        self._reported.update(problem.path for problem in problems)

    def _note(self, problem: Problem) -> None:
        path = problem.path
        if path not in self._reported:
            written = (self._written_as.get(path[: at + 1], key) for at, key in enumerate(path))
            self.problems.append(problem._replace(path=tuple(written)))

    def _note_unresolved(self, data: Data, path: KeyPath) -> None:
        for key, value in data.items():
            if isinstance(value, Unresolved):
                self._note(Problem((*path, key), "unresolved", value.reason))
                self._reported.add((*path, key))

    def _block(self, written: Any, path: KeyPath, allowed: tuple[str, ...]) -> Data | None:
        if isinstance(written, Unresolved):
            self._note(Problem(path, "unresolved", written.reason))
            return None
        if not isinstance(written, dict):
            message = f"expected a spec's fields or a preset name, not {shown(written)}"
            self._note(Problem(path, "wrong-type", message))
            return None
        data = dict(written)
        self._note_unresolved(data, path)
        if data.get("type") is None and data.get("preset") is None:
            self._fix_type_or_preset_key(data, path)
        knows_type = True
        if (name := data.pop("preset", None)) is not None:
            data, knows_type = self._expand(name, data, path)
        word = lower_case(data.get("type"))
        if not (isinstance(word, str) and word in allowed):
            if word is not None:
                message = advice.unknown_type(word, allowed)
                self._note(Problem((*path, "type"), "unknown-type", message))
            elif knows_type:
                message = f"'type' or 'preset' is required; choose a type from {', '.join(allowed)}"
                if "ffn" in data and not path:
                    message += "; or, if this is a host, name its spec with --key ffn or key="
                self._note(Problem(path, "missing-field", message))
            if isinstance(word, str) and word in SPEC_TYPES:
                return None
            near = closest(word, allowed)
            word, knows_type = near or _likeliest_type(data, allowed), knows_type and bool(near)
        data["type"] = word
        self._fields(data, path, SPEC_TYPES[word], knows_type)
        return data

    def _fix_type_or_preset_key(self, data: Data, path: KeyPath) -> None:
        for key in list(data):
            meant = advice.field_meant(key, ("type", "preset", "dtype"))
            if meant in ("type", "preset") and key != meant:
                message = f"no field {shown(key)}; did you mean {meant!r}?"
                self._rename(data, path, key, meant, message)

    def _expand(self, name: Any, changes: Data, path: KeyPath) -> tuple[Data, bool]:
        """The preset with its overrides, and whether there was such a preset."""
        try:
            preset = find_preset(name)
        except SpecError as error:
            problem = error.problems[0].under(*path, "preset")
            if gated := gated_advice(name):
                problem = problem._replace(message=f"no preset {shown(name)}; {gated}")
            self._note(problem)
            near = closest(name, all_presets())
            return self._expand(near, changes, path) if near else (changes, False)
        base = preset.spec
        data = overridden(base, changes)
        if _is_another_dim(changes.get("dim"), base) and (
            asked := _widths_left_unchanged(base, changes)
        ):
            message = (
                f"is {shown(changes['dim'])}, but the width of preset {shown(name)} is for dim "
                f"{base['dim']}; also set {' and '.join(asked)}"
            )
            self._note(Problem((*path, "dim"), "missing-field", message))
        return data, True

    def _fields(
        self, data: Data, path: KeyPath, model: type[StrictModel], knows_type: bool = True
    ) -> None:
        fields = model.field_names()
        for key in [key for key in data if key not in fields]:
            message, meant = advice.unknown_field(key, data[key], model)
            self._rename(data, path, key, meant, message)
        for name, is_required in fields.items():
            value = data.get(name)
            if value is None:
                if is_required and knows_type:
                    self._note(Problem(path, "missing-field", advice.missing_field(name)))
            elif name in INNER_FIELDS:
                data[name] = self._block(as_plain_data(value), (*path, name), INNER_TYPES[name])
            elif name in PARTS and isinstance(value, dict):
                data[name] = dict(value)
                self._note_unresolved(value, (*path, name))
                self._fields(data[name], (*path, name), PARTS[name])
            elif name == "overrides" and isinstance(value, Mapping):
                data[name] = {
                    key: self._settings(settings, (*path, name, key))
                    for key, settings in entries(value)
                    if settings is not None
                }
            elif name in ("mult", "multiple_of") and data.get("inner_dim") is not None:
                message = f"has no effect, as inner_dim sets the width; remove {name} or inner_dim"
                self._note(Problem((*path, name), "no-effect", message, "warning"))

    def _settings(self, settings: Any, path: KeyPath) -> Any:
        if isinstance(settings, Mapping):
            settings = dict(entries(settings))
            self._fields(settings, path, QuantizationSettings)
        return settings

    def _rename(self, data: Data, path: KeyPath, key: Any, meant: str | None, message: str) -> None:
        self._note(Problem(path, "unknown-field", message, key=str(key)))
        value = data.pop(key)
        if meant and data.get(meant) is None:
            data[meant] = value
            self._written_as[(*path, meant)] = key


def as_plain_data(source: Any, depth: int = 0) -> Any:
    """A preset name, a one-line spec, a spec or a mapping, as dicts. Anything else is unchanged."""
    if isinstance(source, str):
        if not is_one_line_spec(source):
            return {"preset": source}
        source = read_one_line_spec(source)
    if isinstance(source, BlockSpec):
        return source.to_dict()
    if not isinstance(source, Mapping):
        return source
    if depth > len(SPEC_TYPES):
        message = "specs nest past the limit of 3 (residual, moe, expert); does one contain itself?"
        raise SpecError(Problem((), "limit", message))
    data = dict(entries(source))
    for key, value in data.items():
        if key in INNER_FIELDS:
            try:
                data[key] = as_plain_data(value, depth + 1)
            except SpecError as error:
                raise SpecError(*(problem.under(key) for problem in error.problems)) from None
        elif key in PARTS and isinstance(value, Mapping):
            data[key] = dict(entries(value))
    return data


def _likeliest_type(data: Data, allowed: tuple[str, ...]) -> str:
    # Gated goes first, as it has every field of plain.
    names = sorted(allowed, key=lambda name: name != "gated")
    return max(names, key=lambda name: len(data.keys() & SPEC_TYPES[name].field_names().keys()))


def _is_another_dim(dim: Any, base: Data) -> bool:
    number = number_in(dim.strip()) if isinstance(dim, str) else dim
    return isinstance(number, Real) and bool(number != base["dim"])


def _widths_left_unchanged(base: Data, changes: Any, prefix: str = "") -> list[str]:
    """The hidden widths of a preset for which `changes` gives no new value."""
    changes = changes if isinstance(changes, dict) else {}
    if base["type"] == "moe":
        return [
            asked
            for name in ("expert", "shared")
            if name in base and (name == "expert" or changes.get(name, {}) is not None)
            for asked in _widths_left_unchanged(base[name], changes.get(name), f"{name}.")
        ]
    if any(changes.get(key) is not None for key in ("inner_dim", "mult", "preset")):
        return []
    return [f"{prefix}inner_dim (or mult)"]
