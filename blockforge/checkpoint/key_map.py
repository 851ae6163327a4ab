"""`key_map=`: the user's own names for a block's tensors, laid over a layout."""

from collections.abc import Collection, Iterable, Mapping

from blockforge.errors import BlockforgeError, shown, suggestion
from blockforge.families.layouts import (
    EXPERT,
    OWN_LAYOUT,
    Slot,
    all_layouts,
    bare,
    joined,
    numbered,
)
from blockforge.families.sites import Site
from blockforge.spec import BlockSpec


def checked_key_map(spec: BlockSpec, key_map: Mapping[str, str]) -> dict[str, str]:
    """From the block's keys or layers to stored names. The other way round is understood too."""
    if not isinstance(key_map, Mapping) or not all(
        isinstance(name, str) for pair in key_map.items() for name in pair
    ):
        raise BlockforgeError(f"key_map must map names to names, not be {shown(key_map)}")
    keys = list(spec.tensors())
    ours = dict.fromkeys([*(key.rpartition(".")[0] for key in keys), *keys])
    if not (unknown := [key for key in key_map if key not in ours]):
        return dict(key_map)
    inverse = {stored: key for key, stored in key_map.items()}
    if len(inverse) == len(key_map) and inverse.keys() <= ours.keys():
        return inverse
    raise BlockforgeError(
        f"key_map: the block has no {shown(unknown[0])}; {suggestion(unknown[0], ours)}"
    )


def is_norm(key: str) -> bool:
    return key.partition(".")[0] in ("norm", "out_norm")


class MappedSite(Site):
    """A site with some tensors renamed. They keep the layout's fusing and transposition."""

    _renamed: dict[str, str]
    _scopes: list[Site]

    @classmethod
    def over(
        cls,
        site: Site,
        spec: BlockSpec,
        key_map: Mapping[str, str],
        prefix: str,
        names: Collection[str],
    ) -> "MappedSite":
        """A mapped name lies below the prefix or, failing that, is a full name."""

        def exists(name: str) -> bool:
            name = name.replace(EXPERT, "0")
            return name in names or f"{name}.weight" in names

        mapped = cls(*site)
        mapped._renamed = {
            key: name if exists(name) and not exists(joined(prefix, name)) else joined(prefix, name)
            for key, name in key_map.items()
        }
        # What lies beside a projection belongs to the FFN; what lies beside a norm does not.
        layers = {
            key: slot.names[0].removesuffix(".weight").removesuffix(".bias")
            for key, slot in mapped.slots(spec).items()
            if key.endswith(".weight")
        }
        norms = tuple(layer for key, layer in layers.items() if is_norm(key))
        parents = {layer.rpartition(".")[0] for key, layer in layers.items() if not is_norm(key)}
        mapped._scopes = [Site(parent, site.layout, norms) for parent in parents]
        return mapped

    def slot(self, spec: BlockSpec, key: str) -> Slot | None:
        slot = super().slot(spec, key)
        layer, _, tensor = key.rpartition(".")
        if key in self._renamed:
            name = self._renamed[key]
        elif layer in self._renamed:
            name = f"{self._renamed[layer]}.{tensor}"
        else:
            return slot
        projection = spec.projections().get(layer)
        experts = projection.stack[0] if projection and projection.stack and EXPERT in name else 0
        names = numbered(name, experts) or (name,)
        return (slot or Slot(names))._replace(names=names, per_expert=bool(experts))

    def owned(self, names: Iterable[str]) -> list[str]:
        names, siblings = list(names), [joined(self.prefix, n) for n in self.layout.siblings]
        found = (name for scope in self._scopes for name in scope.owned(names))
        norms = self._scopes[0].norms
        others = tuple(f"{path}." for path in siblings if path not in norms)
        return [name for name in dict.fromkeys(found) if not name.startswith(others)]

    def has_usual_names(self, spec: BlockSpec, prefix: str) -> bool:
        """Whether the FFN's stored names are just those of some model's layout."""
        own = _names_in(slot for key, slot in self.slots(spec).items() if not is_norm(key))
        return any(
            _names_in(Site(prefix, layout).slots(bare(spec)).values()) == own
            for layout in all_layouts().values()
            if layout.name != OWN_LAYOUT and layout.holds(spec)
        )

    def require_distinct(self, spec: BlockSpec) -> None:
        keys: dict[object, str] = {}
        for key, slot in self.slots(spec).items():
            if (other := keys.setdefault((slot.names, slot.half), key)) != key:
                raise BlockforgeError(
                    f"key_map gives {shown(slot.names[0])} to both {other} and {key}; if it is "
                    "fused, say how with layout= (phi3 for gate first, up-first or interleaved)"
                )


def _names_in(slots: Iterable[Slot]) -> set[str]:
    return {name for slot in slots for name in slot.names}
