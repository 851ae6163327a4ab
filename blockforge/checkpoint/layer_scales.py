"""Which tensor is the layer scale of a residual block."""

import re

from blockforge.checkpoint.norms import layers_like
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.layouts.location import LAYER_SCALE, Location
from blockforge.layouts.names import TensorNames, joined, parent_of, start_of
from blockforge.spec import ResidualSpec, Spec

# Its names in a layer: `layer_scale2.lambda1`, `lambda_2`, `ls2.gamma`, `gamma_2` and the like.
# The one with the number 1 is attention's.
_IN_LAYER = re.compile(
    r"((mlp_|ffn_)?layer_?scale(_?[2-9]|_parameter)?|(ls|lambda|gamma)_?[2-9]|gamma)"
    r"(\.(weight|gamma|lambda1|scale))?"
)


def with_layer_scale(spec: Spec, location: Location, names: TensorNames) -> Location:
    """The location with the layer's scale. The spec must have one just if the layer has."""
    if not isinstance(spec, ResidualSpec):
        return location
    stated = location.stored_tensor(spec, LAYER_SCALE)
    is_mapped = not location.renamed.keys().isdisjoint([LAYER_SCALE, "layer_scale"])
    if stated and (is_mapped or stated.names[0] in names):
        found = list(stated.names)
    else:
        found = _stored_scales(spec, location, names)
    ignored = tuple(map(start_of, location.passed_over))
    found = [name for name in found if not f"{name}.".startswith(ignored)]
    if not spec.layer_scale:
        if found:
            raise BlockforgeError(
                f"the layer scales its FFN's branch by {listed(found)}, and the spec does not; "
                "set `layer_scale: true` or, if that is something else, map it to None in key_map="
            )
        return location
    if len(found) == 1:
        return location._replace(layer_scale=found[0])
    raise BlockforgeError(
        f"cannot tell which tensor is the layer scale around {shown(location.prefix)}, whose "
        f"layer has {listed(found) or 'none of a known name'}; check `layer_scale`, or name it "
        f'with key_map={{"{LAYER_SCALE}": ...}}'
    )


def _stored_scales(spec: Spec, location: Location, names: TensorNames) -> list[str]:
    return [
        name
        for path in sorted(location.layer_paths(spec))
        for name in names.under(path)
        if _IN_LAYER.fullmatch(name, len(start_of(path))) and name not in location.renamed.values()
    ]


def layer_scale_to_write(spec: Spec, location: Location) -> str:
    """The name that most such models use, or else our own, beside the norm."""
    if location.layer_scale or not (isinstance(spec, ResidualSpec) and spec.layer_scale):
        return location.layer_scale
    for path, layer in layers_like(spec, location):
        if layer.layer_scale:
            return joined(path, layer.layer_scale)
    return joined(parent_of(next(iter(location.norms), location.prefix)), LAYER_SCALE)
