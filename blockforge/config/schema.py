"""The JSON Schema of a config file, made from the spec models.

Each choice is an if/then on `type` or on the kind of value, so that an editor complains about the
branch that was meant. Rules that span fields are left to `validate`.
"""

import re
from collections.abc import Iterable
from typing import Any

from blockforge.activations import ACTIVATIONS, SPELLINGS
from blockforge.config.advice import PARTS
from blockforge.config.finding import FLAG_WORDS
from blockforge.config.normalizing import INNER_TYPES
from blockforge.config.one_line import ONE_LINE_PATTERN
from blockforge.config.recognizing import FIELDS, MAIN_FIELD, preset_families
from blockforge.presets import list_presets
from blockforge.spec import SPEC_TYPES
from blockforge.spec.modulation import MODULATIONS
from blockforge.spec.quantization import QuantizationSettings
from blockforge.spec.scalars import FRACTION_PATTERN, NUMBER_PATTERN
from blockforge.spec.strict_model import StrictModel

Schema = dict[str, Any]

_REFERENCE = r"^\$\{.*\}$"  # OmegaConf's, which may stand for any value
_PRESET_DESCRIPTION = "A released model's FFN. Other fields beside it override its own."


def file_schema() -> Schema:
    """A spec, or a host config with specs under `ffn` keys."""
    has_our_preset = _has("preset", {"type": "string", "pattern": _any_case(preset_families())})
    has_our_type = _has("type", _choice(SPEC_TYPES, refers=False)) | _only_our_fields()
    has_main_field = [
        _has("type", _choice([name], refers=False)) | {"required": ["type", field]}
        for name, field in MAIN_FIELD.items()
    ]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "blockforge",
        "description": "A feed-forward block's spec, or a model config that holds some.",
        "if": {"type": "object", "anyOf": [has_our_preset, has_our_type, *has_main_field]},
        "then": _ref("spec"),
        "else": _ref("host"),
        "definitions": _host_definitions() | _spec_definitions(),
    }


def inlined_spec_schema() -> Schema:
    """The schema of one spec with no references, so that it can sit in someone else's."""
    definitions = _spec_definitions()

    def inlined(part: Any) -> Any:
        if isinstance(part, list):
            return [inlined(item) for item in part]
        if not isinstance(part, dict):
            return part
        if "$ref" in part:
            return inlined(definitions[part["$ref"].rpartition("/")[2]])
        return {key: inlined(value) for key, value in part.items()}

    return dict(inlined(definitions["spec"]))


def _host_definitions() -> dict[str, Schema]:
    has_form_of_spec = {
        "anyOf": [_only_our_fields(), {"required": ["type"]}, {"required": ["preset"]}]
    }
    is_hosts_text = f"^\\s*({NUMBER_PATTERN}|{_any_case(FLAG_WORDS)}|\\?\\?\\?)\\s*$|\\$\\{{"
    hydra_defaults = {"if": {"type": "array"}, "else": _ref("host")}
    return {
        "host": {
            "patternProperties": {"(^|_)ffn$": _ref("ffn-value")},
            "properties": {"defaults": _described(hydra_defaults, "Hydra's list, or any value.")},
            "additionalProperties": _ref("host"),
            "items": _ref("host"),
        },
        "ffn-value": {
            "description": "A spec, a preset name, or a list of them.",
            "items": _ref("ffn-value"),
            "if": {
                "type": ["object", "string"],
                "not": {"type": "string", "pattern": is_hosts_text},
            },
            "then": {"if": has_form_of_spec, "then": _ref("spec")},
        },
    }


def _only_our_fields() -> Schema:
    return {"propertyNames": {"enum": [*FIELDS, "$schema"]}}


def _spec_definitions() -> dict[str, Schema]:
    return (
        {"spec": _spec_of(SPEC_TYPES)}
        | {name: _object(model) for name, model in SPEC_TYPES.items()}
        | {f"{name}-field": _spec_of(types) for name, types in INNER_TYPES.items()}
        | {name: _object(model) for name, model in PARTS.items()}
        | _override_definitions()
        | {"settings": _object(QuantizationSettings), "preset": _choice(list_presets())}
        | {"text": {"if": {"pattern": ONE_LINE_PATTERN}, "else": _ref("preset")}}
    )


def _spec_of(types: Iterable[str]) -> Schema:
    """A preset name, a one-line spec, a preset with overrides, or a spec of these types."""
    branches = [
        {"if": _has("type", _choice([name], refers=False)), "then": _ref(name)} for name in types
    ]
    by_type = {
        "required": ["type"],
        "properties": {"type": _described(_choice(types), "The kind of block.")},
        "allOf": branches,
    }
    return {
        "type": ["object", "string"],
        "if": {"type": "string"},
        "then": _ref("text"),
        "else": {
            "properties": {"preset": {"description": _PRESET_DESCRIPTION}},
            "if": _has("preset", {"type": "string"}),
            "then": _ref("overrides"),
            "else": by_type,
        },
    }


def _override_definitions() -> dict[str, Schema]:
    """Beside a preset any field may be left out, also within `expert`, `shared` and `groups`."""

    def partial(model: type[StrictModel], **changed: Schema) -> Schema:
        schema = _object(model, is_partial=True)
        for name, field in changed.items():
            description = schema["properties"].get(name, {}).get("description", _PRESET_DESCRIPTION)
            schema["properties"][name] = _described(_nullable(field), description)
        return schema

    dense = partial(SPEC_TYPES["gated"], type=_choice(INNER_TYPES["expert"]), preset=_ref("preset"))
    inner = {"if": {"type": "string"}, "then": _ref("text"), "else": _ref("dense-overrides")}
    either = partial(
        SPEC_TYPES["moe"],
        type=_choice(INNER_TYPES["ffn"]),
        expert=inner,
        shared=inner,
        groups=_or_reference(partial(PARTS["groups"])),
    )
    either["properties"] = dense["properties"] | either["properties"]
    either["properties"]["preset"] = dense["properties"]["preset"]
    either["properties"]["type"]["description"] = "The kind of block. Default: the preset's."
    either["description"] = dense["description"] = _PRESET_DESCRIPTION
    return {"overrides": either, "dense-overrides": dense}


def _object(model: type[StrictModel], is_partial: bool = False) -> Schema:
    generated = model.model_json_schema()["properties"]
    required = [] if is_partial else [name for name, must in model.field_names().items() if must]
    properties = {}
    for name, field in generated.items():
        schema = _field(name, field.get("anyOf", [field])[0])
        schema = schema if name in required else _nullable(schema)
        has_default = field.get("default") is not None and not is_partial
        default = {"default": field["default"]} if has_default else {}
        properties[name] = _described(schema, field["description"]) | default
    if model in SPEC_TYPES.values():
        properties["$schema"] = {"description": "Where an editor finds this schema."}
        properties["preset"] = {"description": _PRESET_DESCRIPTION, "type": "null"}
    return {
        "description": model.__doc__,
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _field(name: str, generated: Schema) -> Schema:
    """One field, in all the ways that it may be written."""
    if name in INNER_TYPES:
        return _ref(f"{name}-field")
    if name in PARTS:
        return _or_reference(_ref(name))
    if name == "overrides":
        settings = {"if": {"type": ["boolean", "null"]}, "else": _or_reference(_ref("settings"))}
        return _or_reference({"type": "object", "additionalProperties": settings})
    if name == "activation":
        return _choice(ACTIVATIONS, also=SPELLINGS)
    if name == "modulation":
        names = {"type": "array", "items": _choice(MODULATIONS), "minItems": 1, "uniqueItems": True}
        return _or_reference(names)
    if "enum" in generated or "const" in generated:
        return _choice(generated.get("enum") or [generated["const"]])
    if generated["type"] == "boolean":
        words = _any_case([*FLAG_WORDS, "y", "n", "t", "f", "0", "1"])
        return {"anyOf": [{"type": "boolean"}, {"enum": [0, 1]}, _text(words)]}
    # PyYAML hands 1e-5 to a checker as text, and people quote numbers.
    pattern = f"{NUMBER_PATTERN}|{FRACTION_PATTERN}" if name == "mult" else NUMBER_PATTERN
    bounds = {key: value for key, value in generated.items() if key.lower().endswith("imum")}
    return bounds | _text(pattern) | {"type": [generated["type"], "string"]}


def _choice(names: Iterable[str], also: Iterable[str] = (), refers: bool = True) -> Schema:
    """An editor offers the `enum`; the pattern lets other spellings of those names through."""
    names = list(names)
    pattern = _any_case(dict.fromkeys([*names, *also]))
    pattern = pattern.replace("_", "[-_]")
    return {"if": _text(pattern, refers), "else": {"enum": names}}


def _any_case(words: Iterable[str]) -> str:
    # JSON Schema's patterns have no flag for this.
    either = "|".join(words).replace(".", r"\.")
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", either)


def _text(pattern: str, refers: bool = True) -> Schema:
    return {"type": "string", "pattern": f"^\\s*({pattern})\\s*$" + f"|{_REFERENCE}" * refers}


def _or_reference(schema: Schema) -> Schema:
    return {"if": {"type": "string", "pattern": _REFERENCE}, "else": schema}


def _nullable(schema: Schema) -> Schema:
    if "type" in schema:
        return schema | {"type": [*schema["type"], "null"]}
    return {"if": {"type": "null"}, "else": schema}


def _described(schema: Schema, description: str) -> Schema:
    # In draft 7, whatever stands beside a $ref is ignored.
    return {"description": description} | ({"allOf": [schema]} if "$ref" in schema else schema)


def _has(name: str, schema: Schema) -> Schema:
    return {"type": "object", "required": [name], "properties": {name: schema}}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}
