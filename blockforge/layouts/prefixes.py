"""Which prefixes of a checkpoint hold an FFN, judged by the names alone."""

import re
from collections.abc import Collection
from functools import cache

from blockforge.layouts.catalog import all_layouts
from blockforge.layouts.names import TensorNames, joined, start_of

# What torch.compile, DataParallel, PEFT and single-file exports put before a whole model's names.
_WRAPPERS = (
    "_orig_mod",
    "model._orig_mod",
    "module",
    "base_model.model",
    "diffusion_model",
    "model.diffusion_model",
)
_MOST_WRAPPERS = 4  # one inside the other


def wrapper_prefixes(names: TensorNames) -> list[str]:
    """The prefixes below which the model's own names may start. The empty one is the first."""
    found, deepest = [""], [""]
    for _ in range(_MOST_WRAPPERS):
        inner = (joined(outer, wrapper) for outer in deepest for wrapper in _WRAPPERS)
        deepest = list(filter(names.under, inner))
        found += deepest
    return found


def ffn_prefixes(names: Collection[str]) -> list[str]:
    """The prefixes that hold an FFN in any layout, with layers in the order of their numbers."""
    found: set[str] = set()
    last_mixture: tuple[str, ...] = ()
    mixtures: set[str] = set()
    for name in names:
        if name.startswith(last_mixture):  # true of most names in a large mixture of experts
            continue
        for prefix in _parents(name):
            for last, at, is_mixture in _partners().get(name.removeprefix(start_of(prefix)), ()):
                if joined(prefix, last) in names and re.search(at, prefix):
                    found.add(prefix)
                    if is_mixture:
                        mixtures.add(prefix)
                        last_mixture = (start_of(prefix),)
    found = {prefix for prefix in found if mixtures.isdisjoint(_parents(prefix))}
    # What has numbered layers inside is a model, such as LTX with its `proj_in` and `proj_out`.
    models = {
        parent
        for prefix in found
        for parent in _parents(prefix)
        if any(map(str.isdecimal, prefix.removeprefix(start_of(parent)).split(".")))
    }
    found -= models
    outermost = [prefix for prefix in found if found.isdisjoint(_parents(prefix))]
    return sorted(
        outermost, key=lambda prefix: [p.zfill(9 * p.isdigit()) for p in prefix.split(".")]
    )


@cache
def _partners() -> dict[str, set[tuple[str, str, bool]]]:
    """By a first projection's name: the last one's, `found_under`, and whether it is a mixture."""
    partners: dict[str, set[tuple[str, str, bool]]] = {}
    for layout in all_layouts().values():
        for first, last, is_mixture in layout.landmarks():
            at = layout.dense.get("found_under", "")
            partners.setdefault(first, set()).add((last, at, is_mixture))
    return partners


def _parents(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts))]
