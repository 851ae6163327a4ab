"""From a block's stored tensors to the prefix, layout and key map that say the same."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from blockforge.checkpoint.locating import locate
from blockforge.checkpoint.model import OpenModel
from blockforge.errors import BlockforgeError, listed
from blockforge.layouts.catalog import OWN_LAYOUT, Layout, all_layouts
from blockforge.layouts.key_map import key_map_of
from blockforge.layouts.location import Location
from blockforge.layouts.names import paths_to
from blockforge.layouts.stored_tensor import EXPERT, StoredTensor
from blockforge.spec import Spec

StoredTensors = Mapping[str, StoredTensor]


def location_of(
    model: OpenModel, spec: Spec, tensors: StoredTensors, prefix: str, upstreams: Collection[str]
) -> Location:
    """The location with the shortest key map. It is the one that `load_weights` then finds.

    `upstreams` are the names that upstream has a use for. Those that lie beside the block's
    tensors are passed over, and any others stay an error.
    """
    own = {name for one in tensors.values() for name in one.names}
    choices = [
        choice._replace(passed_over=_neighbours(model, spec, choice, own, upstreams))
        for layout in all_layouts().values()
        if _reads(spec, choice := _with_names(spec, tensors, prefix, layout), tensors)
        # A layout for T5 would change the spec, so it serves only for T5's own names.
        and not (layout.overflows_float16 and choice.renamed)
    ]
    for choice in sorted(choices, key=lambda choice: _length(spec, choice)):
        with suppress(BlockforgeError):
            found = locate(model, spec, prefix, choice.layout.name, key_map_of(choice))
            if _reads(spec, found, tensors):
                return choice
    raise BlockforgeError(f"no layout describes how {listed(sorted(own))} are arranged")


def _length(spec: Spec, location: Location) -> tuple[bool, int, bool]:
    """Of layouts that are as short, a model's is best with no key map, and our own with one."""
    layout, count = location.layout, len(key_map_of(location))
    return not layout.holds(spec), count, (layout.name == OWN_LAYOUT) != bool(count)


def _reads(spec: Spec, location: Location, tensors: StoredTensors) -> bool:
    return all(_plain(location.stored_tensor(spec, k)) == _plain(tensors[k]) for k in tensors)


def _plain(tensor: StoredTensor | None) -> StoredTensor | None:
    return tensor._replace(axis=-2) if tensor and tensor.half is None else tensor


def _with_names(spec: Spec, tensors: StoredTensors, prefix: str, layout: Layout) -> Location:
    """A layout, renamed where need be: by whole layers, so that any scales are found too."""
    location = Location(prefix, layout)
    renamed: dict[str, str] = {}
    for key, tensor in tensors.items():
        usual = location._replace(renamed=renamed).stored_tensor(spec, key)
        if usual is None or usual.names != tensor.names:
            (layer, _, kind), name = key.rpartition("."), _pattern(tensor)
            is_whole = kind == "weight" and name.endswith(".weight")
            renamed |= {layer: name.removesuffix(".weight")} if is_whole else {key: name}
    return location._replace(renamed=renamed)


def _pattern(tensor: StoredTensor) -> str:
    """The name, with `{expert}` where it differs between the experts."""
    first, last = tensor.names[0], tensor.names[-1]
    at = next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), None)
    return first if at is None else first[:at] + EXPERT + first[at + 1 :]


def _neighbours(
    model: OpenModel, spec: Spec, location: Location, own: set[str], upstreams: Collection[str]
) -> tuple[str, ...]:
    """The modules of upstream's that the block would otherwise take for parts of itself."""
    holders = {path for name in own for path in paths_to(name)} | {*paths_to(location.prefix)}
    others = (
        n for n in location.claimed_names(spec, model.names) if n in upstreams and n not in own
    )
    found = (next(path for path in paths_to(name) if path not in holders) for name in others)
    return tuple(dict.fromkeys(found))
