"""The plan for one block: its final spec, and how each layer is read. It needs only headers."""

from collections.abc import Mapping
from typing import NamedTuple

from blockforge.checkpoint.locating import locate
from blockforge.checkpoint.mismatches import CheckpointError, errors_about, find_mismatches
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.packings import packings_of_codes, with_stored_packings
from blockforge.errors import BlockforgeError
from blockforge.formats.quantized.settings import (
    require_plain_floats,
    require_readable,
    settings_in,
)
from blockforge.layouts.key_map import KeyMap
from blockforge.layouts.location import Location
from blockforge.layouts.names import parent_of
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.sources.headers import loaded_dtype
from blockforge.spec import DenseSpec, Packing, ResidualSpec, Spec


class LayerPlan(NamedTuple):
    """How one projection or norm gets its arrays: read `tensors`, cast them, then quantize.

    It covers a whole layer, so that a step may combine tensors, or make several from one.
    """

    tensors: dict[str, StoredTensor]  # by their name in the layer: weight, bias, scales, ...
    dtypes: dict[str, str]  # what each is cast to
    packing: Packing | None = None  # set if float weights are quantized on the way in
    kept: Packing | None = None  # set if weight, scales and biases come from one encoded weight


class Plan(NamedTuple):
    model: OpenModel
    spec: Spec  # of the block once it is loaded
    location: Location
    layers: dict[str, LayerPlan]  # by path in the spec
    zero_biases: tuple[str, ...] = ()  # stored for layers that have none, and to be found zero

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """The stored tensors of all layers, by weight key."""
        layers = self.layers.items()
        return {f"{path}.{n}": one for path, layer in layers for n, one in layer.tensors.items()}


def plan_block(
    model: OpenModel,
    spec: Spec,
    prefix: str = "",
    layout: str | None = None,
    key_map: KeyMap | None = None,
    dtypes: Mapping[str, str] | None = None,
    from_headers: bool = False,
) -> Plan:
    """The plan for the block at a prefix. Raises CheckpointError if the tensors don't fit.

    `dtypes` gives a dtype for each layer, in place of the spec's single one. With
    `from_headers` no value is read, and the config alone says whether codes can stay packed.
    """
    stored_spec, location = find_stored_form(model, spec, prefix, layout, key_map)
    with errors_about(model.label):
        tensors = location.checked_tensors(stored_spec)
    tensors, zero_biases = _as_encoded(model, tensors)
    checked_at = location._replace(passed_over=(*location.passed_over, *zero_biases))
    if problems := find_mismatches(stored_spec, checked_at, tensors, model.checkpoint, model.names):
        _blame_unread_format(model)
        raise CheckpointError(*problems)
    if _overflows_float16(model, spec, location):
        stored_spec = stored_spec.replace_in_ffn(overflows_float16=True)

    asked = dtypes or {}
    cast_to = {
        key: asked.get(parent_of(key))
        or spec.dtype
        or loaded_dtype(model.checkpoint.entry(stored.names[0]).dtype)
        for key, stored in tensors.items()
    }
    if kept := packings_of_codes(model.checkpoint, spec, tensors, from_headers):
        stored_spec = stored_spec.with_packings(stored_spec.packings() | kept)
        for key in stored_spec.tensors():
            weight = f"{parent_of(key)}.weight"
            if key not in tensors:
                tensors[key], cast_to[key] = tensors[weight], cast_to[weight]
    as_cast = stored_spec.replace(dtype="float16") if "float16" in cast_to.values() else stored_spec
    cast_to |= {key: tensor.dtype for key, tensor in as_cast.tensors().items() if tensor.dtype}

    to_pack = {path: p for path, p in spec.packings().items() if path not in stored_spec.packings()}
    layers: dict[str, LayerPlan] = {}
    for key, stored in tensors.items():
        path, _, name = key.rpartition(".")
        layer = layers.setdefault(path, LayerPlan({}, {}, to_pack.get(path), kept.get(path)))
        layer.tensors[name], layer.dtypes[name] = stored, cast_to[key]
    final = (
        stored_spec.replace(quantization=spec.quantization) if spec.quantization else stored_spec
    )
    return Plan(model, final, location, layers, zero_biases)


def _as_encoded(
    model: OpenModel, tensors: dict[str, StoredTensor]
) -> tuple[dict[str, StoredTensor], tuple[str, ...]]:
    """GPTQ and AWQ replace whole layers. The tensors as they store them, and any spare biases."""
    changed: dict[str, StoredTensor] = {}
    spare: list[str] = []
    for key, stored in tensors.items():
        name = stored.names[0]
        if not (encoding := name in model.names and model.checkpoint.encoding_of(name)):
            continue
        if encoding.is_outputs_first:
            changed[key] = stored._replace(transposed=False)
        if encoding.may_have_zero_bias and f"{parent_of(key)}.bias" not in tensors:
            spare += filter(
                model.names.__contains__, (f"{parent_of(n)}.bias" for n in stored.names)
            )
    return tensors | changed, tuple(dict.fromkeys(spare))


def find_stored_form(
    model: OpenModel,
    spec: Spec,
    prefix: str = "",
    layout: str | None = None,
    key_map: KeyMap | None = None,
) -> tuple[Spec, Location]:
    """The spec with the checkpoint's own quantization, and where it lies. No value is read."""
    # Read first, so that a damaged file is not reported as a wrong layout.
    _ = model.names, model.known_layers
    try:
        with errors_about(model.label):
            require_plain_floats(model.config)
            if isinstance(spec, ResidualSpec) and spec.norm.offset and model.has_offset_stored:
                raise BlockforgeError(
                    "the converter (mlx-lm or llama.cpp) has added any offset to the norms; "
                    "remove `offset` from the spec"
                )
            location = locate(model, spec, prefix, layout, key_map)
    except CheckpointError:
        _blame_unread_format(model)
        raise
    return with_stored_packings(model, spec, location), location


def _blame_unread_format(model: OpenModel) -> None:
    """Where tensors don't fit, a format that we don't read is the likeliest cause."""
    with errors_about(model.label):
        require_readable(settings_in(model.config))


def _overflows_float16(model: OpenModel, spec: Spec, location: Location) -> bool:
    """Whether the weights are known to, whatever the spec says: T5's, and those saved as such."""
    if not isinstance(spec.ffn_spec, DenseSpec):
        return False
    if model.saved:
        return model.saved.spec.replace(dtype="float16").has_float32_result
    return location.layout.overflows_float16
