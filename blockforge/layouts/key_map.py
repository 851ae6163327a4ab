"""`key_map=`: the user's own names for a block's tensors."""

from collections.abc import Callable, Collection, Mapping

from blockforge.errors import BlockforgeError, shown, suggestion
from blockforge.layouts.catalog import OWN_LAYOUT, all_layouts, float_ffn, without_inner_norm
from blockforge.layouts.location import Location, is_vector
from blockforge.layouts.names import joined, parent_of, start_of
from blockforge.spec import Spec

# A stored name that is mapped to None is no part of the block, though it lies beside its tensors.
KeyMap = Mapping[str, str | None]


def mappable_keys(spec: Spec) -> list[str]:
    """What a key map may rename: the block's layers, and its weight keys."""
    keys = list(spec.tensors())
    return list(dict.fromkeys([*(parent_of(key) for key in keys), *keys]))


def checked_key_map(key_map: KeyMap, ours: Collection[str]) -> dict[str, str]:
    """From our keys to stored names. A map that is written the other way round is turned."""
    if not isinstance(key_map, Mapping) or not all(
        isinstance(key, str) and isinstance(name, str | None) for key, name in key_map.items()
    ):
        raise BlockforgeError(f"key_map must map names to names, not be {shown(key_map)}")
    names = {key: name for key, name in key_map.items() if name is not None}
    if not (unknown := [key for key in names if key not in ours]):
        return names
    inverse = {stored: key for key, stored in names.items()}
    if len(inverse) == len(names) and all(key in ours for key in inverse):
        return inverse
    raise BlockforgeError(
        f"key_map: the block has no {shown(unknown[0])}; {suggestion(unknown[0], ours)}"
    )


def passed_over(key_map: KeyMap) -> dict[str, None]:
    return {name: None for name, key in key_map.items() if key is None}


def key_map_of(location: Location) -> dict[str, str | None]:
    """What a user writes to get this location's names."""
    start = start_of(location.prefix)
    renamed = {key: name.removeprefix(start) for key, name in location.renamed.items()}
    return {**renamed, **{path.removeprefix(start): None for path in location.passed_over}}


def in_full(
    key_map: Mapping[str, str], prefix: str, is_full: Callable[[str], bool]
) -> dict[str, str]:
    """The map with the prefix put before each name that is not full already."""
    return {key: name if is_full(name) else joined(prefix, name) for key, name in key_map.items()}


def ffn_names(location: Location, spec: Spec) -> set[str]:
    """The stored names of the FFN's float tensors, but for any inner norm."""
    stored = location.stored_tensors(spec.replace(quantization=None))
    keys = [key for key in stored if not is_vector(key)]
    return {name for key in keys for name in stored[key].names}


def is_known_layout(names: set[str], spec: Spec, prefix: str) -> bool:
    """Whether these names of an FFN are just those of some model's layout."""
    ffn = without_inner_norm(float_ffn(spec))
    return any(
        names == set(Location(prefix, layout).stored_names(ffn))
        for layout in all_layouts().values()
        if layout.name != OWN_LAYOUT and layout.holds(ffn)
    )


def require_distinct(location: Location, spec: Spec) -> None:
    keys: dict[object, str] = {}
    for key, stored in location.stored_tensors(spec).items():
        if (other := keys.setdefault((stored.names, stored.half), key)) != key:
            raise BlockforgeError(
                f"key_map gives {shown(stored.names[0])} to both {other} and {key}; if it is "
                "fused, say how with layout= (phi3 for gate first, up-first or interleaved)"
            )
