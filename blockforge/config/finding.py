"""Where the specs are in a document: at its top, under `ffn` keys, or at a given key."""

from collections.abc import Iterator
from typing import Any

from blockforge.config.advice import field_meant, near_spelling
from blockforge.config.builder import MAX_DEPTH
from blockforge.config.recognizing import (
    FIELDS,
    is_our_norm,
    is_preset,
    is_spec_key,
    resembles_preset,
    resembles_spec,
    type_meant,
)
from blockforge.config.tree import Node, Unresolved, entries, is_list
from blockforge.errors import KeyPath
from blockforge.spec import SPEC_TYPES
from blockforge.spec.activations import gated_advice
from blockforge.spec.scalars import is_number, lower_case

FLAG_WORDS = ("true", "false", "yes", "no", "on", "off")

Found = Iterator[tuple[KeyPath, Any]]


def find_candidates(document: Any) -> Found:
    """The values in the usual places for a spec. Some of them may be the host's own."""
    if not isinstance(document, dict):
        yield from under_spec_keys(document, ())
    elif "json-schema.org" not in str(document.get("$schema"))[:40]:  # ours has `ffn` properties
        found = list(under_spec_keys(document, ()))
        is_one_spec = _is_spec_with_inner_ffn(document) if found else _may_be_spec(document)
        yield from [((), document)] if is_one_spec else found


def _may_be_spec(document: dict[str, Any]) -> bool:
    return (
        "preset" in document
        or bool(type_meant(document.get("type")) or gated_advice(document.get("type")))
        or ("activation" in document and document.keys() <= set(FIELDS))
        or resembles_spec(document, is_under_spec_key=False)
    )


def _is_spec_with_inner_ffn(document: dict[str, Any]) -> bool:
    """A host has an `ffn` key too, and a misspelt residual spec must not load as its bare FFN."""
    word = document.get("type")
    if type_meant(word) or resembles_preset(document.get("preset")):
        return resembles_spec(document, is_under_spec_key=False)
    if not any(is_our_norm(document[key]) for key in document if near_spelling(key, ["norm"])):
        return False
    if word is not None:
        return gated_advice(word) is not None
    return document.keys() <= SPEC_TYPES["residual"].field_names().keys() or any(
        field_meant(key, ["type"]) and type_meant(value) for key, value in document.items()
    )


def under_spec_keys(node: Any, path: KeyPath) -> Found:
    for key, value in entries(node):
        if is_spec_key(key):
            yield from _candidates_in(value, (*path, key))
        elif isinstance(value, Node) and not (key == "defaults" and _is_hydra_defaults(value)):
            yield from under_spec_keys(value, (*path, key))


def _is_hydra_defaults(value: Node) -> bool:
    """In Hydra's `defaults: [{ffn: wide}]`, `wide` names a file, unless it is a preset."""
    found = [one for _, one in under_spec_keys(value, ())] if isinstance(value, list) else [None]
    return all(isinstance(one, str) and not is_preset(one) for one in found)


def _candidates_in(value: Any, path: KeyPath) -> Found:
    """The value in a spec's place, or each item of a list there."""
    if isinstance(value, dict) and "_target_" in value and not value.keys() & {"type", "preset"}:
        yield from under_spec_keys(value, path)  # a call that Hydra makes
    elif is_list(value) and len(path) <= MAX_DEPTH:  # a caller's list may contain itself
        for index, item in entries(value):
            yield from _candidates_in(item, (*path, index))
    elif not is_flag_or_number(value):
        yield path, value


def is_flag_or_number(value: Any) -> bool:
    """Such a value under an `ffn` key is the host's own, as is an unset one."""
    if isinstance(value, str):
        return is_number(value) or value.lower() in FLAG_WORDS
    return value is None or isinstance(value, int | float)


def is_spec(candidate: Any, path: KeyPath) -> bool:
    """Whether a candidate is a spec, valid or not, or holds one a level too deep."""
    return resembles_spec(candidate, is_under_spec_key=bool(path)) or (
        bool(path) and any(find_misplaced(candidate, path, set()))
    )


def has_form_of_spec(candidate: Any) -> bool:
    """Whether a candidate that `is_spec` rejects could still be a badly mistaken spec."""
    if isinstance(candidate, dict):
        return bool(candidate.keys() & {"type", "preset"}) or candidate.keys() <= set(FIELDS)
    return isinstance(candidate, str | Unresolved)


def at_key(node: Any, key: str, path: KeyPath = ()) -> Found:
    """The candidates at a dotted key, in which `*` stands for any one key or index."""
    head, _, tail = key.partition(".")
    for name, value in entries(node):
        from_end = str(name - len(node)) if is_list(node) else None
        if key in ("*", str(name), from_end):
            yield from _candidates_in(value, (*path, name))
        elif tail and head in ("*", from_end):
            yield from at_key(value, tail, (*path, name))
        elif key.startswith(f"{name}."):
            yield from at_key(value, key.removeprefix(f"{name}."), (*path, name))


def find_misplaced(node: Any, path: KeyPath, seen: set[int]) -> Iterator[KeyPath]:
    """The paths of what are clearly specs, under any key."""
    seen.add(id(node))  # aliases and references can lead to one node very many times
    for key, value in entries(node):
        if _is_clearly_spec(key, value):
            yield (*path, key)
        elif isinstance(value, Node) and id(value) not in seen:
            yield from find_misplaced(value, (*path, key), seen)


def _is_clearly_spec(key: Any, value: Any) -> bool:
    if isinstance(value, dict):
        has_tag = is_preset(value.get("preset")) or (
            lower_case(value.get("type")) in tuple(SPEC_TYPES)
            and bool(value.keys() & {"activation", "expert", "inner_dim"})
        )
        return has_tag and 2 * len(value.keys() & FIELDS) >= len(value)
    # `name: t5-small` is common, so a preset's name counts only under a key such as `fnn`.
    return is_preset(value) and bool(near_spelling(str(key).rpartition("_")[2], ["ffn"], 0.65))
