"""Keys that are written twice, where that decides what a spec is."""

from collections.abc import Iterator
from typing import Any

from blockforge.config.finding import find_candidates, is_spec, under_spec_keys
from blockforge.config.tree import Duplicate, MapNode, Node, entries
from blockforge.errors import KeyPath

DuplicateAt = tuple[KeyPath, MapNode, Duplicate]


def duplicates_within(spec: Any, path: KeyPath, seen: set[int]) -> Iterator[DuplicateAt]:
    if isinstance(spec, MapNode) and id(spec) not in seen:
        seen.add(id(spec))
        yield from ((path, spec, duplicate) for duplicate in spec.duplicates)
        for key, value in spec.items():
            if isinstance(value, MapNode):
                yield from duplicates_within(value, (*path, key), seen)


def duplicates_around(
    node: Any, path: KeyPath, spec_paths: set[KeyPath], counts_lost_specs: bool
) -> Iterator[DuplicateAt]:
    """Duplicates in a host on the path to a spec, and optionally those that replaced a spec."""
    for duplicate in getattr(node, "duplicates", ()):
        replaced = {duplicate.key: duplicate.value}
        lost = under_spec_keys(replaced, path) if path else find_candidates(replaced)
        if (*path, duplicate.key) in spec_paths or (
            counts_lost_specs and any(is_spec(one, at) for at, one in lost)
        ):
            yield path, node, duplicate
    for key, value in entries(node):
        if isinstance(value, Node):
            yield from duplicates_around(value, (*path, key), spec_paths, counts_lost_specs)
