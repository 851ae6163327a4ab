"""Sorting a model's FFNs into numbered stacks, and naming those, by their module paths."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from blockforge.layouts.names import joined

# The first that a stack's path shows is its name, provided that no other stack has it too.
_NAMES = {
    "vision": "vision|visual|vit|image_(encoder|tower|model)",
    "audio": "audio|speech",
    "text": "text|txt|language|llm|context",
    "image": "img|image",
    "encoder": "encoder",
    "decoder": "decoder",
}
_BETWEEN_TOWERS = re.compile("merger|projector|resampler|adapter")


class Stack(NamedTuple):
    path: str  # of the list of layers, and of the FFN in a layer if that has several
    ffns: dict[int, str]  # each FFN's path, by its layer's number
    is_numbered: bool  # False for an FFN outside any layer, such as a projector


def stacks_among(paths: Sequence[str]) -> dict[str, Stack]:
    """The stacks by name, in the model's order."""
    by_list: dict[str, dict[str, dict[int, str]]] = {}
    alike: dict[str, list[list[str]]] = {}
    for path in paths:
        alike.setdefault(_without_numbers(path), []).append(path.split("."))
    numbered_at = {pattern: _layer_position(some) for pattern, some in alike.items()}
    stacks = []
    for path in paths:
        parts, at = path.split("."), numbered_at[_without_numbers(path)]
        if at is None:
            stacks.append(Stack(path, {0: path}, False))
        else:
            inner = by_list.setdefault(".".join(parts[:at]), {})
            inner.setdefault(".".join(parts[at + 1 :]), {})[int(parts[at])] = path
    for layers, inner in by_list.items():
        merged = {number: path for ffns in inner.values() for number, path in ffns.items()}
        if len(merged) == sum(map(len, inner.values())):  # a layer has an MLP or else a mixture
            stacks.append(Stack(layers, dict(sorted(merged.items())), True))
        else:
            stacks += [Stack(joined(layers, name), ffns, True) for name, ffns in inner.items()]
    order = {path: index for index, path in enumerate(paths)}
    stacks.sort(key=lambda stack: min(map(order.__getitem__, stack.ffns.values())))
    names = _short_names([stack.path for stack in stacks if stack.is_numbered])
    return {names.get(stack.path, stack.path): stack for stack in stacks}


def _without_numbers(path: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in path.split("."))


def _layer_position(paths: list[list[str]]) -> int | None:
    """Which part of these paths is the layer's number. In `stages.1.blocks.3.mlp` it is the 3."""
    numbers = [at for at, part in enumerate(paths[0]) if part.isdecimal()]
    varying = [at for at in numbers if len({parts[at] for parts in paths}) > 1]
    return varying[-1] if varying else next(iter(numbers), None)


def _short_names(paths: Collection[str]) -> dict[str, str]:
    if len(paths) == 1:
        return dict.fromkeys(paths, "blocks")
    names: dict[str, str] = {}
    unnamed = [path for path in paths if not _BETWEEN_TOWERS.search(path)]
    for name, words in _NAMES.items():
        found = [path for path in unnamed if re.search(rf"(?<![a-z])({words})(?![a-z])", path)]
        unnamed = [path for path in unnamed if path not in found]
        if len(found) == 1:
            names[found[0]] = name
    # A diffusion transformer's layer has `ff` for the image beside `ff_context` for the text.
    for path, name in list(names.items()):
        other = path.removesuffix("_context")
        if (
            name == "text"
            and other in paths
            and other not in names
            and "image" not in names.values()
        ):
            names[other] = "image"
    return names
