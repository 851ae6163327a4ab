"""Which prefixes of a checkpoint hold an FFN, judged by the names alone."""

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
    last_found: tuple[str, ...] = ()
    for name in names:
        if name.startswith(last_found):  # true of most names in a large mixture of experts
            continue
        for prefix in _parents(name):
            partners = _partners().get(name.removeprefix(start_of(prefix)), ())
            if any(joined(prefix, partner) in names for partner in partners):
                found.add(prefix)
                last_found = (start_of(prefix),)
                break
    outermost = [prefix for prefix in found if not found.intersection(_parents(prefix))]
    return sorted(
        outermost, key=lambda prefix: [p.zfill(9 * p.isdigit()) for p in prefix.split(".")]
    )


@cache
def _partners() -> dict[str, set[str]]:
    """For the name of each first projection, the names that the last one may have."""
    partners: dict[str, set[str]] = {}
    for layout in all_layouts().values():
        for first, last in layout.landmarks():
            partners.setdefault(first, set()).add(last)
    return partners


def _parents(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts))]
