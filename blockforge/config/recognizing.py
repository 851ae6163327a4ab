"""Telling a spec, however it is misspelt, from what other programs write under the same keys."""

import re
from functools import cache
from typing import Any

from blockforge.config.advice import field_meant, near_spelling
from blockforge.config.one_line import is_one_line_spec, read_one_line_spec
from blockforge.errors import SpecError
from blockforge.presets import all_presets
from blockforge.spec import SPEC_TYPES
from blockforge.spec.scalars import lower_case

FIELDS = (*dict.fromkeys(key for one in SPEC_TYPES.values() for key in one.field_names()), "preset")

# A mapping with a type and that type's main field is a spec, whatever else it holds.
MAIN_FIELD = {"plain": "activation", "gated": "activation", "moe": "expert", "residual": "ffn"}

_KEY_AND_WORD = re.compile(r"""\b(\w++)["']?[ \t]*:(?=[ \t"']*+([\w./-]*))""")


def is_spec_key(key: Any) -> bool:
    return isinstance(key, str) and f"_{key.strip()}".endswith("_ffn")


@cache
def preset_families() -> tuple[str, ...]:
    """The first words of the presets' names, such as llama and t5."""
    return tuple(dict.fromkeys(name.partition("-")[0] for name in all_presets()))


def is_preset(name: Any) -> bool:
    return isinstance(name, str) and lower_case(name) in all_presets()


def resembles_preset(name: Any) -> bool:
    if not isinstance(name, str) or len(name) > 80:
        return False
    if re.search(rf"(?<![a-z0-9])({'|'.join(preset_families())})(?![a-z])", name.lower()):
        return True
    # Words such as `vit-base` are close to `t5-base`, so a name with no digit must be closer.
    return bool(near_spelling(name, all_presets(), 0.8 if re.search(r"\d", name) else 0.9))


def type_meant(word: Any) -> str | None:
    return near_spelling(word, SPEC_TYPES)


def resembles_spec(value: Any, is_under_spec_key: bool) -> bool:
    """Whether this was meant as a spec. Every valid spec is."""
    if isinstance(value, str):
        if not is_one_line_spec(value):
            return resembles_preset(value)
        try:
            value = read_one_line_spec(value)
        except SpecError:
            return mentions_spec(value)
    if not isinstance(value, dict) or len(value) > 2 * len(FIELDS):
        return False
    meant = {key: key if key in FIELDS else field_meant(key, FIELDS) for key in value}
    # A field's own name goes last, so that it wins over a key that resembles it.
    fields = {meant[key]: value[key] for key in sorted(value, key=FIELDS.__contains__)}
    kind, preset = type_meant(fields.get("type")), fields.get("preset")
    if is_preset(preset) or (kind and MAIN_FIELD[kind] in fields):
        return True
    has_preset = resembles_preset(preset)
    if not (kind or has_preset or _has_typical_fields(value, fields)):
        return False
    # With weaker evidence, two keys in three must be fields. An `ffn` key or a preset adds one.
    unknown = sum(field is None for field in meant.values())
    return 2 * unknown <= len(value) - unknown + (is_under_spec_key or has_preset)


def _has_typical_fields(value: dict[str, Any], fields: dict[Any, Any]) -> bool:
    """Whether there is a pair of fields that other programs rarely have."""
    has_width = any(near_spelling(key, ("inner_dim", "mult"), 0.9) for key in value)
    return (
        (has_width and bool(fields.keys() & {"type", "activation"}))
        or {"expert", "top_k"} <= fields.keys()
        or ("ffn" in fields and is_our_norm(fields.get("norm")))
    )


def is_our_norm(norm: Any) -> bool:
    return isinstance(norm, dict) and "eps" in norm


def mentions_spec(text: str) -> bool:
    """Whether text that does not parse, such as a template, has the keys and words of a spec."""
    pairs = {match.groups() for match in _KEY_AND_WORD.finditer(text)}
    keys = {key for key, _ in pairs}
    kinds = {type_meant(word) for key, word in pairs if key == "type"}
    return (
        any(kind and MAIN_FIELD[kind] in keys for kind in kinds)
        or {"inner_dim", "activation"} <= keys
        or any(resembles_preset(word) for key, word in pairs if key == "preset" or is_spec_key(key))
        or bool(re.search(r"ffn\W*\Z", text[-100:]))  # cut off just where a spec would start
    )
