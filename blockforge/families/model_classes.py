"""What the class names in a config's `architectures` and `auto_map` say about its family."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from blockforge.errors import shown
from blockforge.families.catalog import WRAPPER, Family, all_families, letters_and_digits

# What a head or a framework adds to a model's name: `FSDPLlamaForCausalLM` is a Llama.
_AROUND_NAME = re.compile(
    r"^(FSDP|TF|Flax)"
    r"|(Text)?(For[A-Z]|WithLMHead|(LMHead|DoubleHeads|Encoder|Decoder)?Model|Config|Backbone$).*"
)
_ANY_FAMILY = "JevForDecision"  # transformers puts this head on models of several families


class ForeignClass(NamedTuple):
    field: str
    name: object
    family: Family | None  # the one that has this class, if any does

    def __str__(self) -> str:
        return f"`{self.field}` names {shown(self.name)}"


def foreign_classes(family: Family, config: Mapping[str, Any]) -> list[ForeignClass]:
    """The classes that a config names and that are not its family's, one for each other model."""
    wrapper = config.get(WRAPPER, {})
    own = _stems_of(family)
    if wrapper:
        own |= _stems_of(all_families()[wrapper["model_type"]])
    found: dict[str, ForeignClass] = {}
    for field, name in (*_classes_in(wrapper), *_classes_in(config)):
        stem = stem_of(str(name))
        if stem in own or name == _ANY_FAMILY:
            continue
        other = _families_by_stem().get(stem)
        if other is None or "wraps" not in other:  # a wrapper has no FFN of its own
            comparable = None if other is None or "towers" in other else other
            found.setdefault(stem, ForeignClass(field, name, comparable))
    return list(found.values())


def stem_of(class_name: str) -> str:
    """The model's own name in that of a class: `llama` for `LlamaForCausalLM` or `LlamaConfig`."""
    return letters_and_digits(_AROUND_NAME.sub("", class_name))


def _classes_in(config: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    names = config.get("architectures") or []
    for name in names if isinstance(names, list) else [names]:
        yield "architectures", name
    if isinstance(auto_map := config.get("auto_map"), Mapping):
        for loader, path in auto_map.items():
            if path and str(loader).startswith(("AutoModel", "AutoConfig")):
                yield "auto_map", str(path).rpartition(".")[2]


def _stems_of(family: Family) -> set[str]:
    return set(map(letters_and_digits, (family["name"].removesuffix("_text"), *family["classes"])))


@cache
def _families_by_stem() -> dict[str, Family]:
    # Wrappers come first, so that `Gemma3` ends up as the language model, whose name it shares.
    families = sorted(all_families().values(), key=lambda one: not {"wraps", "towers"} & one.keys())
    return {stem: family for family in families for stem in _stems_of(family)}
