"""Where the specs are in a document: at its top, under `ffn` keys, or where a key says."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any
from unicodedata import normalize

from blockforge.config.tree import Node, entries
from blockforge.errors import KeyPath
from blockforge.presets import all_presets
from blockforge.spec import SPEC_TYPES
from blockforge.spec.activations import gated_advice
from blockforge.spec.scalars import is_number, lower_case

SPEC_KEY_PATTERN = "(^|_)ffn$"
FLAG_WORDS = ("true", "false", "yes", "no", "on", "off")

Found = Iterator[tuple[KeyPath, Any]]


def find_specs(document: Any) -> Found:
    if is_spec_file(document):
        yield (), document
    elif not _is_json_schema(document):
        yield from in_host(document, ())


def is_spec_file(document: Any) -> bool:
    """A near spelling counts, or a residual spec would pass as a host with a bare `ffn`."""
    if not isinstance(document, dict):
        return False
    if "preset" in document:
        return True
    word = document.get("type")
    if _is_type(word) or any(_is_near(word, name, 0.8) for name in SPEC_TYPES):
        return True
    is_likely = _lacks_only_its_type(document) if word is None else gated_advice(word) is not None
    # These are mistakes in a spec, unless the file reads well as a host and not as a residual.
    norm = document.get("norm")
    has_our_norm = isinstance(norm, dict) and "eps" in norm
    return is_likely and (has_our_norm or not any(in_host(document, ())))


def _lacks_only_its_type(document: dict[str, Any]) -> bool:
    """Whether `type` is misspelt, or is left out beside nothing but a spec's fields."""
    keys = (key for key, value in document.items() if _is_type(value))
    return any(key == "kind" or _is_near(key, "type", 0.75) for key in keys) or (
        bool(document.keys() & {"activation", "expert", "norm"})
        and len(document) > 1
        and any(document.keys() <= model.field_names().keys() for model in SPEC_TYPES.values())
    )


def in_host(node: Any, path: KeyPath) -> Found:
    for key, value in entries(node):
        if isinstance(key, str) and is_spec_key(key):
            yield from _at_spec_key(value, (*path, key))
        elif isinstance(value, Node):
            yield from in_host(value, (*path, key))


def is_spec_key(key: str) -> bool:
    return f"_{key.strip()}".endswith("_ffn")


def _at_spec_key(value: Any, path: KeyPath) -> Found:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _at_spec_key(item, (*path, index))
    elif isinstance(value, dict) and "_target_" in value and not value.keys() & {"type", "preset"}:
        yield from in_host(value, path)  # a call that Hydra makes
    elif not is_hosts_own(value):
        yield path, value


def is_hosts_own(value: Any) -> bool:
    """Whether a value under an `ffn` key is a flag, a number or unset, and so no spec."""
    if isinstance(value, str):
        return is_number(value) or value.lower() in FLAG_WORDS
    return value is None or isinstance(value, int | float)


def at_key(node: Any, key: str, path: KeyPath = ()) -> Found:
    """The specs at a dotted key, in which `*` stands for any one key or index."""
    head, _, tail = key.partition(".")
    for name, value in entries(node):
        if key in ("*", str(name)):
            yield from _at_spec_key(value, (*path, name))
        elif head == "*" or key.startswith(f"{name}."):
            rest = tail if head == "*" else key.removeprefix(f"{name}.")
            yield from at_key(value, rest, (*path, name))


def strays(node: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """Mappings that look like specs, wherever they are."""
    if isinstance(node, dict) and _looks_like_spec(node, is_top=not path):
        yield path
        return
    for key, value in entries(node):
        if isinstance(value, Node):
            yield from strays(value, (*path, key))


def _looks_like_spec(node: dict[str, Any], is_top: bool) -> bool:
    if isinstance(name := node.get("preset"), str):
        return lower_case(name) in all_presets()
    if _is_type(node.get("type")):
        return bool(node.keys() & {"activation", "expert"})
    return is_top and {"activation", "inner_dim"} <= node.keys()


def _is_type(word: Any) -> bool:
    return isinstance(word, str) and lower_case(word) in SPEC_TYPES


def _is_near(word: Any, name: str, cutoff: float) -> bool:
    """Stricter than a suggestion needs to be: `type: model` is a host's own, not `moe`."""
    if not isinstance(word, str) or abs(len(word.strip()) - len(name)) > 2:
        return False
    word = normalize("NFKC", lower_case(word))  # full-width letters look the same
    return SequenceMatcher(None, word, name).ratio() >= cutoff


def _is_json_schema(document: Any) -> bool:
    """A schema names `ffn` among its properties, as ours does."""
    return isinstance(document, dict) and "json-schema.org" in str(document.get("$schema"))[:40]
