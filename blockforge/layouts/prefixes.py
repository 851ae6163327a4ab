"""Which prefixes of a checkpoint hold an FFN, judged by the names alone."""

from collections.abc import Collection
from functools import cache

from blockforge.layouts.catalog import all_layouts
from blockforge.layouts.names import joined, start_of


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
