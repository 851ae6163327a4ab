"""The table of families, and which of them a config belongs to."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from blockforge.config.syntax import yaml_documents
from blockforge.errors import BlockforgeError, shown

Family = Mapping[str, Any]

# The key under which `find_family` keeps a multimodal model's outer config in its `text_config`.
# It is not a string, so no config has it.
WRAPPER: Any = object()


class UnknownFamily(BlockforgeError):
    """The table has no entry for a config, as opposed to one that refuses it."""


@cache
def all_families() -> dict[str, Family]:
    """Each entry of table/, with what it inherits through `like`. table/README.md has the keys."""
    entries: dict[str, Family] = {}
    for file in sorted(Path(__file__).with_name("table").glob("*.yaml")):
        (found,) = yaml_documents(file.read_text("utf-8"))  # half the work of yaml.load
        entries |= {name: entry | {"kind": file.stem} for name, entry in found.items()}

    @cache
    def complete(name: str) -> Family:
        entry = entries[name]
        parent = complete(entry["like"]) if "like" in entry else {}
        own = {"name": name, **{key: entry.get(key, []) for key in ("recognise", "classes")}}
        return merged(parent, entry) | own

    return {name: complete(name) for name in entries}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` applied. Nested mappings are merged key by key."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both else value
    return result


def find_model(config: Mapping[str, Any]) -> Family:
    """The entry that a config names, which may only say where its towers are."""
    config = _unwrapped(config)
    family = _by_class(_named(_name_in(config)), config)
    if "without_text_config" in family and not config.get("text_config"):
        return _named(family["without_text_config"])
    return family


def find_family(config: Mapping[str, Any]) -> tuple[Family, Mapping[str, Any]]:
    """The family of a config, and the part of the config that describes its FFNs.

    For a multimodal model these are the language model's family and the `text_config`.
    """
    family, config = find_model(config), _unwrapped(config)
    if "wraps" not in family:
        return family, config
    inner = config.get("text_config") or (config if family.get("may_be_flat") else None)
    if not isinstance(inner, Mapping):
        raise BlockforgeError(f"this {family['name']} config has no `text_config`")
    name = inner.get("model_type", family["name"])
    text = _named(family["wraps"] if name == family["name"] else name)
    if "wraps" in text or "towers" in text:
        raise BlockforgeError(f"the `text_config` names no text model, but {shown(name)}")
    from_outer = {key: config[key] for key in ["transformers_version"] if key in config}
    from_outer[WRAPPER] = {**config, "model_type": family["name"]}
    return merged(text, family.get("changes", {})), {**inner, **from_outer}


def _unwrapped(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(config, Mapping):
        raise BlockforgeError(f"a model's config is a mapping, not {shown(config)}")
    inner = config.get("transformer")  # Lightricks keeps it here, beside the VAE's config
    return inner if isinstance(inner, Mapping) and "model_type" not in config else config


def _name_in(config: Mapping[str, Any]) -> object:
    if str(config.get("_class_name")) in all_families():
        return config["_class_name"]  # Wan's config also has a `model_type`, which is its task
    if name := config.get("model_type") or config.get("_class_name"):
        return name
    for name, family in all_families().items():
        if any(all(key in config for key in keys) for keys in family["recognise"]):
            return name
    raise BlockforgeError(
        "the config has no `model_type` or `_class_name`, and is not Meta's params.json; "
        "write the spec by hand, and use load_weights"
    )


def _by_class(family: Family, config: Mapping[str, Any]) -> Family:
    """The family itself, or another that was released under its `model_type`."""
    for class_name, other in (family.get("family_by_class") or {}).items():
        if config.get("architectures") == [class_name]:
            return _named(other)
    return family


def _named(name: object) -> Family:
    families = all_families()
    if isinstance(name, str) and name in families:
        return families[name]
    near = next((one for one in families if _is_misspelling(str(name)[:80], one)), None)
    raise UnknownFamily(
        f"the model family {shown(name)} is not supported by the table"
        + (f" (did you mean {near!r}?)" if near else "")
    )


def letters_and_digits(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _is_misspelling(name: str, known: str) -> bool:
    """Whether one slip of the hand, or case and punctuation, is all that sets two names apart.

    Another number or first letter makes another model: `sam2` and `sam`, `blip` and `clip`.
    """
    words = [letters_and_digits(name), letters_and_digits(known)]
    if len({(word[:1], re.sub("[a-z]", "", word)) for word in words}) > 1:
        return False
    if len(words[1]) < 5:  # so are most words that are one letter from `vit` or `bert`
        return words[0] == words[1]
    ours, theirs = ({w[:at] + w[at + 1 :] for at in range(len(w) + 1)} for w in words)
    return not ours.isdisjoint(theirs)
